"""The whole compiler, top to bottom.

    trace ─ plan ─ time the engines ─ plan ─ quantise ─ emit ─ verify ─ write ─ publish

`plan_model` stops after the first plan. A draft model takes the steps from quantising to writing again.
PyTorch takes seconds to import, and a cached bundle does not need it, so each function imports its own steps.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from qplan.build import capabilities, publish
from qplan.build.autotune import lock
from qplan.build.cache.job import CompileJob
from qplan.data.plan import Search
from qplan.data.request import Options, Source
from qplan.data.saved import DRAFT_FOLDER
from qplan.data.summary import Summary
from qplan.data.target import Target
from qplan.errors import EngineError, MismatchError

if TYPE_CHECKING:
    from qplan.build.planning import Planned
    from qplan.build.quantisation import Prepared
    from qplan.passes.hook import Hook


def plan_model(
    source: Source,
    target: Target,
    search: Search = Search(),
    options: Options = Options(),
    weights: bool = False,
) -> Planned:
    """Decides as a compile would from what has been measured already. It reads `weights` only if asked."""
    options.progress("starting PyTorch")
    from qplan.build import cures, frontend
    from qplan.build.autotune.selection import select_plan
    from qplan.build.autotune.tuner import Autotuner
    from qplan.passes.hook import Hook

    traced, target = frontend.trace_model(source, target, search, options, weights, Hook(options.dump_dir))
    with cures.suggesting(traced, target, options):
        return select_plan(Autotuner(traced, target, options.lock))


def compile_model(
    source: Source, target: Target, output: Path, search: Search = Search(), options: Options = Options()
) -> Summary:
    """Puts a verified bundle in `output`, which changes only if everything succeeds."""
    publish.check_destination(output, options.dump_dir)
    # The system's temporary folder is often in memory.
    scratch = next(folder for folder in output.resolve().parents if folder.is_dir())
    target = capabilities.for_compiling(target, search, options.samples)
    job = CompileJob(source, target, search, options, scratch)
    summary, measured = job.restore(output) or _compile(job, output)
    notes = *(summary.assumptions or ()), *job.notes, *lock.keep(options.lock, measured)
    return replace(summary, assumptions=notes, reused=tuple(job.reused))


def _compile(job: CompileJob, output: Path) -> tuple[Summary, lock.Lock]:
    """Also returns the measurements that the bundle rests on."""
    options = job.options
    options.progress("starting PyTorch")
    from qplan.build import budget, cures, evidence, frontend, quantisation
    from qplan.build.autotune.selection import pass_over, pass_over_outgrown, select_plan
    from qplan.build.autotune.tuner import Autotuner
    from qplan.build.planning import OutgrownError
    from qplan.passes import rollback, threads
    from qplan.passes.hook import Hook

    hook = Hook(options.dump_dir)
    with threads.reproducibly(), job.watching():
        # Load, trace, canonicalise, and cut into layers.
        traced, target = frontend.trace_model(job.source, job.target, job.search, options, True, hook)
        with cures.suggesting(traced, target, options):
            # Plan before any slow work, so that a refusal is quick.
            tuner = Autotuner(traced, target, options.lock, options.remeasure)
            planned = select_plan(tuner, provisional=True)
            evidence.check_devices(planned)
            budget.check(planned, job.scratch, job.store.folder if job.store.enabled else None)
            prepared = quantisation.prepare(planned, options.samples)

            # Time the engines of `auto` devices, each in the weight format that it prefers.
            if tuner.candidates:
                tuner.measure(planned, prepared, options.progress)
            if tuner.candidates or prepared:  # which may have widened the cache
                planned = select_plan(tuner)

            # Build for the best engines, and for the next best if one fails or the real weights do not fit.
            while True:
                try:
                    programs = (part for each in planned.with_draft for part in each.program.parts)
                    with rollback.undone_on_error(*programs), publish.publishing(output) as folder:
                        summary, sha256 = _build(
                            job, planned, prepared, tuner.measured, folder, options, hook
                        )
                        job.keep(folder, summary, tuner.measured, sha256)
                    return summary, tuner.measured
                except (EngineError, MismatchError) as error:
                    planned = pass_over(tuner, planned, error)
                except OutgrownError as error:
                    planned = pass_over_outgrown(tuner, planned, error.refusal)


def _build(
    job: CompileJob,
    planned: Planned,
    prepared: Prepared | None,
    measured: lock.Lock,
    folder: Path,
    options: Options,
    hook: Hook,
) -> tuple[Summary, dict[str, str]]:
    """Makes one model's bundle in `folder`. Also returns the SHA-256 of each of its files."""
    from qplan.build import evidence, native, provenance, quantisation
    from qplan.build.cache import quantised_weights, tensors
    from qplan.build.cache.stages import StageCache
    from qplan.build.emit import draft as drafting
    from qplan.build.emit import write
    from qplan.build.verify.runner import Runner
    from qplan.passes import threads
    from qplan.runtime.format.manifest import File

    # Quantise for the chosen engines. Only now is it known which matrices keep more bits, so place again.
    weights, quantised = tensors.Weights(), None
    if prepared:
        quantise = functools.partial(hook.run, "quantise", quantised_weights.reusing, job, weights)
        quantised = quantisation.quantise_model(planned, prepared, options.progress, quantise)
        planned = planned.with_program(quantised.program)
    evidence.check_devices(planned)

    task, program, cache = planned.model, planned.program, StageCache(job, weights, planned, folder)
    with Runner(task.place) as runner:
        # Emit the stages, the draft's bundle and the runner.
        stages = [x for stage in planned.decision.stages for x in cache.emit(stage, options.progress, hook)]
        contents = write.describe(task, program, planned.decision, planned.target, stages, folder)
        drafted = None
        if draft := planned.draft:
            (home := folder / DRAFT_FOLDER).mkdir()
            own = replace(options, progress=lambda step: options.progress(f"draft: {step}"))
            unjudged = quantisation.prepare(draft, options.samples, judged=False)  # it changes no answer
            drafted = _build(job, draft, unjudged, measured, home, own, hook)[0].as_draft()
            contents = drafting.named_in(contents)
        write.add_runner(task, contents, stages, planned.summary, folder, native.suits(contents, folder))

        # Verify, through that runner. This leaves a core idle, which hashes the files and weights meanwhile.
        runner.start(folder, stages)
        listed = functools.cache(File.of)
        with (
            threads.warming(listed, write.files_in(folder)),
            threads.warming(weights.of, [x for part in program.parts for x in part.tensors.values()]),
        ):
            summary = evidence.verified(planned, quantised, contents, stages, runner, folder, options)

        # Add the C library and program where they can run the stages, and hold them to that runner.
        notes = native.add(contents, stages, runner, folder, listed, task.place)
        summary = replace(summary, notes=(*summary.notes, *notes))

        # Write the reports and the manifest, and have the runner open the finished bundle.
        options.progress("writing the bundle")
        build = provenance.record(job, program, weights, stages, measured)
        summary = replace(summary, draft=drafted, build=build)
        sha256 = write.finish(contents, summary.for_bundle(), folder, listed)
        runner.confirm()
    cache.keep(sha256)
    return summary, sha256
