"""From a plan to a bundle: quantise, emit each stage, add the runner, verify, and put it in place."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from pathlib import Path

from torch.fx import Node

from qplan.backends import backend_for
from qplan.build import capabilities, provenance, publish, quantisation
from qplan.build.autotune.lock import Lock
from qplan.build.cache import quantised_weights
from qplan.build.cache.job import CompileJob
from qplan.build.cache.stages import StageCache
from qplan.build.cache.tensors import Weights
from qplan.build.emit import deployment, write
from qplan.build.emit import draft as drafting
from qplan.build.emit.stage import Emitted, write_stage
from qplan.build.planning import Planned, decide
from qplan.build.verify import items
from qplan.build.verify.plans import verify
from qplan.build.verify.reference import reference_for
from qplan.build.verify.runner import Runner
from qplan.build.verify.tables import suspect_sizes
from qplan.data.plan import PlannedStage
from qplan.data.saved import DRAFT_FOLDER
from qplan.data.summary import StandbyVerification, Summary, Verification
from qplan.passes import heap, threads
from qplan.passes.hook import Hook
from qplan.runtime.format.manifest import File, Manifest


def check_devices(planned: Planned) -> None:
    """Raises, before any slow work, if this machine cannot build or verify the plan."""
    for each in filter(None, (planned, planned.draft)):
        devices = [stage.device_in(each.target) for stage in each.decision.stages]
        for device in devices:
            capabilities.check_device(device, dynamic=bool(each.program.axis_names))
            backend_for(device).check(device)
        if static := next((device for device in devices if device.static_shapes), None):
            items.check_independent(each.model, each.program, static)


@dataclasses.dataclass(frozen=True)
class Assembly:
    job: CompileJob
    hook: Hook
    progress: Callable[[str], None]
    weights: Weights = dataclasses.field(default_factory=Weights)

    def quantise(self, planned: Planned, rotating: Collection[Node]) -> quantisation.QuantisedModel | None:
        """None if nothing lossy is asked for."""
        quantise = functools.partial(
            self.hook.run, "quantise", quantised_weights.reusing, self.job, self.weights
        )
        samples, seed = self.job.options.samples, planned.search.seed
        return quantisation.quantise_model(
            planned.model, planned.program, planned.target, samples, seed, self.progress, quantise, rotating
        )

    def publish(
        self,
        planned: Planned,
        quantised_model: quantisation.QuantisedModel | None,
        measured: Lock,
        output: Path,
    ) -> Summary:
        """Returns the plan's summary, with its verification."""
        with publish.publishing(output) as folder:
            result, sha256 = self._build(planned, quantised_model, measured, folder)
            self.job.keep(folder, result, measured, sha256)
        return result

    def _build(
        self,
        planned: Planned,
        quantised_model: quantisation.QuantisedModel | None,
        measured: Lock,
        folder: Path,
    ) -> tuple[Summary, dict[str, str]]:
        """Also returns the SHA-256 of each file."""
        check_devices(planned)
        cached = StageCache(self.job, self.weights, planned.program, planned.layers, folder)
        with Runner(planned.model.place) as runner:
            stages = [self._emit(planned, stage, cached) for stage in planned.decision.stages]
            contents = write.describe(
                planned.model, planned.program, planned.decision, planned.target, stages, folder
            )
            drafted = None
            if planned.draft:
                built = self._build_draft(planned.draft, measured, folder / DRAFT_FOLDER)
                drafted, contents = built.as_draft(), drafting.named_in(contents)
            write.add_runner(planned.model, contents, stages, planned.summary, folder)
            runner.start(folder, stages)
            # Verification leaves a core idle for much of its time, and changes no file that exists by now.
            listed = functools.cache(File.of)
            with (
                threads.warming(listed, write.files_in(folder)),
                threads.warming(self.weights.of, planned.program.tensors.values()),
            ):
                verified = self._verify(planned, contents, stages, quantised_model, folder, runner)
            record = provenance.record(self.job, planned.program, self.weights, stages, measured)
            result = dataclasses.replace(verified, build=record, draft=drafted)
            self.progress("writing the bundle")
            sha256 = write.finish(contents, result.for_bundle(), folder, listed)
            runner.confirm()
        cached.keep(sha256)
        return result, sha256

    def _emit(self, planned: Planned, stage: PlannedStage, cached: StageCache) -> Emitted:
        program, layers, workload = planned.program, planned.layers, planned.target.workload
        device = stage.device_in(planned.target)
        phases = {
            name for plan in planned.decision.plans for name, run in plan.phases.items() if stage in run
        }

        def emit(folder: Path) -> Emitted:
            self.progress(
                f"emitting layers {stage.start} to {stage.stop - 1} for {device.name} ({device.backend})"
            )
            return write_stage(program, layers, stage, device, workload, folder, phases, self.hook)

        return cached.reusing(stage, device, workload, phases, emit)

    def _verify(
        self,
        planned: Planned,
        contents: Manifest,
        stages: list[Emitted],
        quantised_model: quantisation.QuantisedModel | None,
        folder: Path,
        runner: Runner,
    ) -> Summary:
        """The plan's summary, with what was measured."""
        model, program, layers, target = planned.model, planned.program, planned.layers, planned.target
        progress, standbys = self.progress, []
        samples = quantised_model.samples if quantised_model else None
        own = model.real_cases(program, self.job.options, samples)
        devices = [stage.device_in(target) for stage in planned.decision.stages]
        suspects = suspect_sizes(program, devices, target.workload)
        # These go first: the last plan to be verified leaves its known answer in the bundle.
        for standby, record in zip(planned.decision.standbys, planned.summary.standby, strict=True):
            progress(f"verifying the standby {standby.name}")
            other = dataclasses.replace(contents, phases=deployment.phases_of(standby.plan))
            with runner.running(other, stages) as pipeline:
                reference = reference_for(model, program, layers, standby.plan, target)
                done = verify(reference, other, pipeline, folder, own=own, suspects=suspects)
            standbys.append(
                dataclasses.replace(
                    record, verification=StandbyVerification(error=done.error, tolerance=done.tolerance)
                )
            )
        progress("verifying against PyTorch")
        heap.trim()
        with runner.running(contents, stages) as pipeline:
            reference = reference_for(model, program, layers, planned.decision.plan, target)
            done = verify(reference, contents, pipeline, folder, stages, own, suspects)
            pipeline.check()
        gained = dataclasses.replace(
            planned.summary, standby=tuple(standbys), verification=Verification(**vars(done))
        )
        if quantised_model:
            progress(f"measuring quality on {quantised_model.samples.origin}")
            with runner.running(contents, [each.steady for each in stages]) as pipeline:
                quality = quantisation.measure_quality(model, quantised_model, pipeline, target)
            gained = dataclasses.replace(gained, quality=quality, quantisation=quantised_model.storage)
        return gained

    def _build_draft(self, draft: Planned, measured: Lock, folder: Path) -> Summary:
        folder.mkdir()
        own = dataclasses.replace(self, progress=lambda step: self.progress(f"draft: {step}"))
        if quantised_model := own.quantise(draft, draft.rotating()):
            draft = decide(dataclasses.replace(draft, program=quantised_model.program), draft.target)
            quantised_model = dataclasses.replace(
                quantised_model, kl_limit=None
            )  # a poor draft changes no answer
        return own._build(draft, quantised_model, measured, folder)[0]
