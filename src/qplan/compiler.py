"""The whole compiler: model and target to a plan, and plan to a verified bundle.

PyTorch takes seconds to import, so the steps that need it are imported only when their turn comes.
"""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from qplan.build import capabilities, publish
from qplan.build.autotune import lock
from qplan.build.cache.job import CompileJob
from qplan.data.plan import Search
from qplan.data.request import Options, Source
from qplan.data.summary import Summary
from qplan.data.target import Target
from qplan.target import load_target

if TYPE_CHECKING:
    from qplan.build.planning import Planned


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
    from qplan.build import cures
    from qplan.build.autotune.tuner import Autotuner
    from qplan.build.frontend import trace_model
    from qplan.passes.hook import Hook

    traced, target = trace_model(source, target, search, options, weights, Hook(options.dump_dir))
    with cures.suggesting(traced, target, options):
        return Autotuner(traced, target, options.lock).settle(traced)


def compile_model(
    source: Source, target: Target, output: Path, search: Search = Search(), options: Options = Options()
) -> Summary:
    """Returns the plan's summary, with its verification. `output` changes only if everything succeeds."""
    publish.check_destination(output, options.dump_dir)
    # The system's temporary folder is often in memory.
    scratch = next(folder for folder in output.resolve().parents if folder.is_dir())
    job = CompileJob(
        source, capabilities.for_compiling(target, search, options.samples), search, options, scratch
    )
    summary, measured = job.restore(output) or _build(job, output)
    notes = *(summary.assumptions or ()), *job.notes, *lock.keep(options.lock, measured)
    return dataclasses.replace(summary, assumptions=notes, reused=tuple(job.reused))


def _build(job: CompileJob, output: Path) -> tuple[Summary, lock.Lock]:
    options = job.options
    options.progress("starting PyTorch")
    from qplan.build import budget, cures
    from qplan.build.assembly import Assembly, check_devices
    from qplan.build.autotune.tuner import Autotuner
    from qplan.build.frontend import trace_model
    from qplan.passes import hook, threads

    assembly = Assembly(job, hook.Hook(options.dump_dir), options.progress)
    with threads.reproducibly(), job.watching():
        # Load, trace, canonicalise, and cut into layers.
        traced, target = trace_model(job.source, job.target, job.search, options, True, assembly.hook, job)
        # Cost and plan, before any slow work, so that a refusal is quick.
        selection = Autotuner(traced, target, options.lock, options.remeasure)
        with cures.suggesting(traced, target, options):
            planned = selection.settle(traced)
        check_devices(planned)
        cache = job.store.folder if job.store.enabled else None
        budget.check(planned.program, planned.decision, planned.target, job.scratch, cache)
        # Quantise, and plan again: the first plan assumed which matrices keep more bits.
        if quantised_model := assembly.quantise(planned, selection.rotating(planned)):
            with cures.suggesting(traced, target, options):
                planned = selection.settle(dataclasses.replace(traced, program=quantised_model.program))
        # Time the engines of `auto` devices, and plan on the fastest.
        planned = selection.measure(planned, options.progress)
        # Emit, verify and write; with the next engine, if one of those fails.
        summary = selection.build(
            planned, lambda p: assembly.publish(p, quantised_model, selection.measured, output)
        )
    return summary, selection.measured
