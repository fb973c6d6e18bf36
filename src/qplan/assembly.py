"""From a plan to a whole bundle in a folder: quantise, emit each stage, verify, and add the runner."""

import dataclasses
from pathlib import Path
from typing import Any

from qplan import capabilities, summary
from qplan.backends import backend_for
from qplan.bundle import deployment, items, lossy, write
from qplan.bundle import draft as drafting
from qplan.bundle.reference import reference_for
from qplan.bundle.verify import running, verify
from qplan.data.request import Options
from qplan.passes.hook import Hook
from qplan.planning import Planned, decide
from qplan.runtime.manifest import Manifest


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
    options: Options
    hook: Hook

    def narrow(self, planned: Planned) -> lossy.Narrowed | None:
        """None if nothing lossy is asked for."""
        model, program, options = planned.model, planned.program, self.options
        return lossy.narrow_model(
            model, program, planned.target, options.samples, planned.search.seed, options.progress, self.hook
        )

    def build(self, planned: Planned, narrowed: lossy.Narrowed | None, folder: Path) -> dict[str, Any]:
        """Returns the plan's summary, with its verification."""
        check_devices(planned)
        stages = self._emit(planned, folder)
        contents = write.describe(
            planned.model, planned.program, planned.decision, planned.target, stages, folder
        )
        result = {**planned.summary, **self._verify(planned, narrowed, contents, stages, folder)}
        if planned.draft:
            built = self._build_draft(planned.draft, folder / drafting.FOLDER)
            result["draft"], contents = summary.of_draft(built), drafting.named_in(contents)
        self.options.progress("writing the bundle")
        write.finish(contents, stages, summary.for_bundle(result), folder)
        return result

    def _emit(self, planned: Planned, folder: Path) -> list[write.Emitted]:
        decision, target, emitted = planned.decision, planned.target, []
        for stage in decision.stages:
            device = stage.device_in(target)
            what = f"layers {stage.start} to {stage.stop - 1} for {device.name} ({device.backend})"
            phases = {name for plan in decision.plans for name, run in plan.phases.items() if stage in run}
            self.options.progress(f"emitting {what}")
            emitted.append(
                write.write_stage(
                    planned.program, planned.layers, stage, device, target.workload, folder, phases, self.hook
                )
            )
        return emitted

    def _verify(
        self,
        planned: Planned,
        narrowed: lossy.Narrowed | None,
        contents: Manifest,
        stages: list[write.Emitted],
        folder: Path,
    ) -> dict[str, Any]:
        """What the summary gains."""
        model, program, layers, target = planned.model, planned.program, planned.layers, planned.target
        progress, standbys = self.options.progress, []
        # These go first: the last plan to be verified leaves its known answer in the bundle.
        for standby, record in zip(planned.decision.standbys, planned.summary["standby"], strict=True):
            progress(f"verifying the standby {standby.name}")
            other = dataclasses.replace(contents, phases=deployment.phases_of(standby.plan))
            with running(model, other, stages, folder) as pipeline:
                reference = reference_for(model, program, layers, standby.plan, target)
                done = verify(reference, other, pipeline, folder)
            standbys.append({**record, "verification": {"error": done.error, "tolerance": done.tolerance}})
            del pipeline
        progress("verifying against PyTorch")
        with running(model, contents, stages, folder) as pipeline:
            reference = reference_for(model, program, layers, planned.decision.plan, target)
            done = verify(reference, contents, pipeline, folder, stages)
            gained = {"standby": standbys, "verification": dataclasses.asdict(done)}
            if narrowed:
                progress(f"measuring quality on {narrowed.samples.origin}")
                gained |= lossy.report(model, narrowed, pipeline, target)
        return gained

    def _build_draft(self, draft: Planned, folder: Path) -> dict[str, Any]:
        folder.mkdir()
        options = dataclasses.replace(self.options, progress=lambda s: self.options.progress(f"draft: {s}"))
        own = dataclasses.replace(self, options=options)
        if narrowed := own.narrow(draft):
            draft = decide(dataclasses.replace(draft, program=narrowed.program), draft.target)
            narrowed = dataclasses.replace(narrowed, kl_limit=None)  # a poor draft changes no answer
        return own.build(draft, narrowed, folder)
