"""The whole compiler: model and target to a plan, and plan to a verified bundle.

PyTorch takes seconds to import, so the steps that need it are imported only when their turn comes.
"""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qplan import capabilities
from qplan.auto import lock
from qplan.bundle import publish
from qplan.cache.job import Job
from qplan.data.plan import Search
from qplan.data.request import Options, Source
from qplan.data.target import Target
from qplan.target import load_target

if TYPE_CHECKING:
    from qplan.planning import Planned


def open_target(file: Path | None, options: Options) -> Target:
    """What it needs of this machine's figures comes from the lock file, if they are there."""
    return load_target(file, lambda: lock.this_machine(options.lock, options.remeasure))


def plan_model(
    source: Source,
    target: Target,
    search: Search = Search(),
    options: Options = Options(),
    weights: bool = False,
) -> "Planned":
    options.progress("starting PyTorch")
    from qplan.auto.selection import Selection
    from qplan.frontend import trace_model
    from qplan.passes.hook import Hook

    traced, target = trace_model(source, target, search, options, weights, Hook(options.dump_dir))
    return Selection(traced, target, options.lock).settle(traced)


def compile_model(
    source: Source, target: Target, output: Path, search: Search = Search(), options: Options = Options()
) -> dict[str, Any]:
    """Returns the plan's summary, with its verification. `output` changes only if everything succeeds."""
    publish.check_destination(output)
    target = capabilities.for_compiling(target, search, options.samples)
    job = Job(source, target, search, options)
    if summary := job.restore(output):
        return summary
    options.progress("starting PyTorch")
    from qplan.assembly import Assembly, check_devices
    from qplan.auto.selection import Selection
    from qplan.frontend import trace_model
    from qplan.passes import hook, threads

    assembly = Assembly(job, hook.Hook(options.dump_dir), options.progress)
    with threads.reproducibly(), job.watching():
        traced, target = trace_model(source, target, search, options, True, assembly.hook, job)
        selection = Selection(traced, target, options.lock, options.remeasure)
        planned = selection.settle(traced)
        check_devices(planned)
        if narrowed := assembly.narrow(planned):  # the first plan assumed which matrices keep more bits
            planned = selection.settle(dataclasses.replace(traced, program=narrowed.program))
        planned = selection.measure(planned, options.progress)

        def attempt(planned: "Planned") -> dict[str, Any]:
            with publish.publishing(output) as folder:
                summary, sha256 = assembly.build(planned, narrowed, selection.measured, folder)
                job.keep(folder, summary, selection.measured, sha256)
            return summary

        return job.finish(selection.build(planned, attempt), selection.measured)
