"""Emits ONNX for ONNX Runtime: with its own operators where the provider has them, else standard ones."""

from collections.abc import Sequence
from pathlib import Path

import onnxruntime

from qplan.backends.common import plain_onnx, weights
from qplan.backends.common.expansion import Expansion, Rule
from qplan.backends.onnx import (
    CPU,
    CUDA,
    by_sequence,
    experts,
    fused,
    kernels,
    providers,
    recurrent_state,
    sigmoid,
    standard,
)
from qplan.backends.onnx.providers import check
from qplan.data.stage import DOMAIN, Artifact, StageGraph, StandIn
from qplan.data.target import Device

__all__ = ["attends", "check", "emit", "emit_graphs", "with_checks"]

_SHARED_BYTES = 1 << 10  # the graphs of a stage each keep their own copy of a smaller tensor


def with_checks(stage: StageGraph) -> StageGraph:
    return stage


def attends(stage: StageGraph, device: Device) -> bool:
    """CUDA's GroupQueryAttention takes no fp32."""
    provider = providers.name_of(device)
    return provider == CPU or (provider == CUDA and stage.cache_precision == "fp16")


def emit(
    stage: StageGraph, device: Device, folder: Path, inline_bytes: int = weights.INLINE_BYTES
) -> Artifact:
    provider = providers.name_of(device)
    if device.static_shapes or provider not in (CPU, CUDA):
        rules = standard.RULES | ({} if provider == CUDA else standard.INTEGER_RULES)
    else:
        rules = fused.CPU_RULES if provider == CPU else fused.CUDA_RULES
    exact: dict[str, Rule] = {}
    if provider == CPU:
        kernels.check(stage.graph)
        exact = {"ReduceSum": standard.integer_sum, **sigmoid.rules(stage.graph, rules["Activation"])}
        exact |= recurrent_state.RULES | experts.rules(folder)
    expansion = Expansion(stage, rules | exact)
    if stage.caches:
        by_sequence.regroup(expansion, fused.last_positions(expansion))
    plain_onnx.expand(expansion)
    del stage.graph.opset_imports[DOMAIN]
    if rules is not fused.CPU_RULES:
        providers.fit(stage.graph, provider)
    plain_onnx.save(stage.graph, folder / f"{stage.name}.onnx", inline_bytes)
    options = {
        "stored_head_sizes": [fused.stored_size(cache) for cache in stage.caches],
        "cache": stage.cache_precision,
        "integer_activations": any(node.op_type == "QuantizeLinear" for node in stage.graph),
    }
    stand_in = None if providers.runs_here(device.runs_on) else StandIn("same file on the CPU", CPU)
    tools = {"onnxruntime": onnxruntime.__version__}
    return Artifact(f"{stage.name}.onnx", providers.requirements(provider), options, stand_in, tools=tools)


def emit_graphs(name: str, graphs: Sequence[StageGraph], device: Device, folder: Path) -> list[Artifact]:
    return [emit(graph, device, folder, _SHARED_BYTES) for graph in graphs]
