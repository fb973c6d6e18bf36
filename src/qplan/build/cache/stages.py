"""Keeps emitted stages, by the content of the graph and of the weights that each one reads."""

import dataclasses
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from qplan.build.cache import digests
from qplan.build.cache.job import CompileJob
from qplan.build.cache.store import CacheMiss
from qplan.build.cache.tensors import Weights
from qplan.build.emit.stage import Emitted
from qplan.data.plan import PlannedStage
from qplan.data.target import Device, Workload
from qplan.passes.effective_precision import effective_precisions
from qplan.passes.layers import LayerNodes
from qplan.passes.program import Program, ancestors
from qplan.passes.text import program_text
from qplan.runtime.format.records import build

# Only the planner reads these. Any other field of a device is part of its stages' keys.
_FIGURES = (
    *("peak_flops", "bandwidth_bytes_s", "memory_bytes", "tdp_w", "idle_power_w", "pool", "preset", "place"),
    *("temperature_c", "max_temperature_c", "ambient_c", "thermal_resistance_c_w", "time_constant_s"),
    *("sensor", "engines", "prefill", "handover_s", "digest", "calibrations", "condition"),
)


class StageCache:
    """Those of one bundle, in `folder`."""

    def __init__(
        self,
        job: CompileJob,
        weights: Weights,
        program: Program,
        layers: tuple[LayerNodes, ...],
        folder: Path,
    ) -> None:
        self._job, self._weights, self._folder = job, weights, folder
        self._program, self._layers = program, layers
        self._graph = digests.of_values(program_text(program, layers))
        self._new: list[tuple[str, Emitted, list[str]]] = []

    def reusing(
        self,
        stage: PlannedStage,
        device: Device,
        workload: Workload,
        phases: Collection[str],
        emit: Callable[[Path], Emitted],
    ) -> Emitted:
        """`emit` writes the stage below the folder that it is given."""
        job = self._job
        if not job.store.enabled:
            return emit(self._folder)
        key, own = self._key(stage, device, workload, phases), self._folder / ".stage"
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
        """Only once they are verified: on a full disk, an engine may cut a file short and say nothing."""
        for key, emitted, names in self._new if self._job.may_keep else ():
            files = {name: self._folder / name for name in names}
            self._job.store.put("stage", key, dataclasses.asdict(emitted), files, sha256)

    def _key(self, stage: PlannedStage, device: Device, workload: Workload, phases: Collection[str]) -> str:
        program, layers = self._program, self._layers[stage.start : stage.stop]
        own = [node for layer in layers for node in layer.nodes]
        others = {node for layer in self._layers for node in layer.nodes}.difference(own)
        weights = self._weights.digest(
            program, ancestors([*own, *layers[-1].live_after], others.__contains__)
        )
        engine = {name: item for name, item in vars(device).items() if name not in _FIGURES}
        holds = effective_precisions(program, device, workload)
        forms = holds.cache, holds.arithmetic, sorted(phases) if device.static_shapes else None
        return digests.of_values(self._job.environment, self._graph, weights, stage, engine, forms)

    def _merge(self, own: Path) -> list[str]:
        names = sorted(path.relative_to(own).as_posix() for path in own.rglob("*") if path.is_file())
        for name in names:
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            (own / name).replace(self._folder / name)
        shutil.rmtree(own)
        return names
