"""Keeps emitted stages, by the content of the graph and of the weights that each one reads."""

import dataclasses
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from qplan.build.cache import digests
from qplan.build.cache.job import CompileJob
from qplan.build.cache.store import CacheMiss
from qplan.build.cache.tensors import Weights
from qplan.build.emit.stage import Emitted, write_stage
from qplan.build.planning import Planned
from qplan.data.groups import round_alike
from qplan.data.plan import PlannedStage
from qplan.data.target import Device
from qplan.passes.effective_precision import effective_precisions
from qplan.passes.hook import Hook
from qplan.passes.program import ancestors
from qplan.passes.text import program_text
from qplan.passes.vision.parts import ProgramPart, part_at
from qplan.runtime.format.records import build

# Only the planner reads these. Any other field of a device is part of its stages' keys.
_FIGURES = (
    *("peak_flops", "bandwidth_bytes_s", "memory_bytes", "tdp_w", "idle_power_w", "pool", "preset", "place"),
    *("temperature_c", "max_temperature_c", "ambient_c", "thermal_resistance_c_w", "time_constant_s"),
    *("sensor", "engines", "prefill", "handover_s", "digest", "calibrations", "condition"),
)


class StageCache:
    """Emits the stages of one plan into `folder`, or copies those that an earlier build has emitted."""

    def __init__(self, job: CompileJob, weights: Weights, planned: Planned, folder: Path) -> None:
        self._job, self._weights, self._planned, self._folder = job, weights, planned, folder
        self._graph = digests.of_values(
            *(program_text(each, planned.layers) for each in planned.program.parts)
        )
        self._new: list[tuple[str, Emitted, list[str]]] = []

    def emit(self, stage: PlannedStage, progress: Callable[[str], None], hook: Hook) -> list[Emitted]:
        """One for each of its devices."""
        devices = stage.devices_in(self._planned.target)
        alike = not stage.members or round_alike(devices)
        return [self._emit(stage, device, alike, progress, hook) for device in devices]

    def _emit(
        self, stage: PlannedStage, device: Device, alike: bool, progress: Callable[[str], None], hook: Hook
    ) -> Emitted:
        job, planned = self._job, self._planned
        part = part_at(planned.program, planned.layers, planned.target.workload, stage.start)
        phases = {
            name for plan in planned.decision.plans for name, run in plan.phases.items() if stage in run
        }

        def emit(folder: Path) -> Emitted:
            progress(
                f"emitting layers {stage.start} to {stage.stop - 1} for {device.name} ({device.backend})"
            )
            return write_stage(
                part.program, part.layers, stage, device, part.workload, folder, phases, hook, alike
            )

        if not job.store.enabled:
            return emit(self._folder)
        key, own = self._key(stage, device, alike, part, phases), self._folder / ".stage"
        if entry := job.store.get("stage", key):
            try:
                job.store.copy(entry, own)
            except CacheMiss:
                shutil.rmtree(own)
            else:
                self._merge(own)
                emitted: Emitted = build(Emitted, entry.record)
                job.reused.append(f"stage {emitted.stage.name}")
                return emitted
        emitted = emit(own)  # apart, since stages that share a weight's file would hide whose it is
        self._new.append((key, emitted, self._merge(own)))
        return emitted

    def keep(self, sha256: Mapping[str, str]) -> None:
        """Caches the new stages, once verified: on a full disk, an engine may cut a file short unnoticed."""
        for key, emitted, names in self._new if self._job.may_keep else ():
            files = {name: self._folder / name for name in names}
            self._job.store.put("stage", key, dataclasses.asdict(emitted), files, sha256)

    def _key(
        self, stage: PlannedStage, device: Device, alike: bool, part: ProgramPart, phases: Collection[str]
    ) -> str:
        program, layers, workload = part.program, part.layers[stage.start : stage.stop], part.workload
        own = [node for layer in layers for node in layer.nodes]
        others = {node for layer in self._planned.layers for node in layer.nodes}.difference(own)
        weights = self._weights.digest(
            program, ancestors([*own, *layers[-1].live_after], others.__contains__)
        )
        engine = {name: item for name, item in vars(device).items() if name not in _FIGURES}
        effective = dataclasses.replace(effective_precisions(program, device, workload), notes=())
        forms = effective, program.max_context, sorted(phases) if device.static_shapes else None
        return digests.of_values(self._job.environment, self._graph, weights, stage, alike, engine, forms)

    def _merge(self, own: Path) -> list[str]:
        names = sorted(path.relative_to(own).as_posix() for path in own.rglob("*") if path.is_file())
        for name in names:
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            (own / name).replace(self._folder / name)
        shutil.rmtree(own)
        return names
