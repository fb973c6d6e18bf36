"""Has a device's emitter write a stage, after spelling out whatever its engine has no kernel for."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from qplan.backends import emitter_for
from qplan.backends.common import every_expert, graphs, rotation
from qplan.data.machine import family, is_native
from qplan.data.precisions import runs_every_expert
from qplan.data.stage import Artifact, StageGraph, StandIn, dims_of, dtype_of
from qplan.data.target import Device
from qplan.errors import EngineError, QplanError


def with_checks(stage: StageGraph, device: Device) -> StageGraph:
    """Adds the outputs by which it reports an input that this engine alone cannot answer."""
    emitter = emitter_for(device)
    try:
        return emitter.with_checks(stage)
    except QplanError as error:
        raise EngineError(f"{device.place}: {error}", device.name, device.backend) from error


def emit(stage: StageGraph, device: Device, folder: Path, widths: Sequence[int]) -> Artifact:
    """`widths`: the numbers of tokens that a decoder's stage gets graphs for, if its shapes are static.

    It may rewrite the stage's graph.
    """
    artifact, checks = _emit(stage, device, folder, widths), {"checks": dict(stage.checks)}
    return dataclasses.replace(artifact, options={**artifact.options, **checks}) if stage.checks else artifact


def _emit(stage: StageGraph, device: Device, folder: Path, widths: Sequence[int]) -> Artifact:
    emitter, stage = emitter_for(device), stage if device.capabilities.rotates else rotation.spell_out(stage)
    stage = every_expert.spell_out(stage) if runs_every_expert(device) else stage
    if device.static_shapes:
        parts = graphs.of_decoder(stage, widths) if stage.max_context else graphs.of_one_item(stage)
    elif (
        graphs.follows_an_encoder(stage)
        or (stage.caches and not emitter.attends(stage, device))
        or (graphs.looks_ahead(stage) and not device.capabilities.looks_ahead)
    ):
        parts = graphs.of_decoder(stage, ())
    else:
        return _on_this_machine(emitter.emit(stage, device, folder), device)
    sides = [_sides(part) for part in parts.values()]
    artifacts = emitter.emit_graphs(stage.name, [*parts.values()], device, folder)
    described = {
        role: {"file": artifact.file, **tensors, "options": artifact.options}
        for role, tensors, artifact in zip(parts, sides, artifacts, strict=True)
    }
    options = {"graphs": described, "groups": [cache.heads // cache.kv_heads for cache in stage.caches]}
    whole = dataclasses.replace(artifacts[0], options={**options, "cache": stage.cache_precision})
    return _on_this_machine(whole, device)


def _on_this_machine(artifact: Artifact, device: Device) -> Artifact:
    """An engine has other kernels on another architecture, so this machine's CPU only stands in for that."""
    if artifact.stand_in or is_native(device.arch):
        return artifact
    built_for, ran_on = (f"{device.runs_on} ({family(arch)})" for arch in (device.arch, None))
    stand_in = StandIn("same file on the CPU", device.runs_on, ran_on=ran_on)
    return dataclasses.replace(artifact, stand_in=stand_in, built_for=built_for)


def _sides(stage: StageGraph) -> dict[str, list[dict[str, object]]]:
    return {
        side: [{"name": value.name, "dtype": dtype_of(value), "shape": dims_of(value)} for value in values]
        for side, values in (("inputs", stage.graph.inputs), ("outputs", stage.graph.outputs))
    }
