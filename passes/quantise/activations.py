"""Chooses the activations that become integers, and calibrates their ranges.

An engine runs an operator on integers when it finds its inputs and its result rounded, so the places are
those that ONNX Runtime's QDQ fusions and OpenVINO's low-precision transformations look for.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from qplan.data.weights import QuantParams
from qplan.errors import QplanError
from qplan.passes.interpret import Inputs, walk
from qplan.passes.ops import aten
from qplan.passes.program import Program, is_call, is_constant

_CLIPS = (aten.relu.default, aten.hardtanh.default, aten.clamp.default)  # rounding does their work too
_AVERAGES = (aten.avg_pool2d.default, aten.adaptive_avg_pool2d.default)
_KEEP_VALUES = (aten.max_pool2d.default, aten.reshape.default)
_BINS = 2048
_SHRINKS = torch.linspace(1, 0.25, 16)  # of the range that was seen


def calibrate_activations(
    program: Program, matmuls: Collection[Node], cases: Sequence[Inputs]
) -> dict[Node, QuantParams]:
    """`matmuls` are the convolutions and linear layers that have integer weights."""
    places = _places(program, matmuls)
    grids: dict[Node, QuantParams] = {}
    for node, results in walk(program, cases):
        if node in places:
            source: Any = node.args[0] if is_call(node, *_KEEP_VALUES) else None
            grids[node] = grids.get(source) or _best_grid(program, node, results)
    return grids


def _places(program: Program, matmuls: Collection[Node]) -> set[Node]:
    inputs: set[Any] = {node.args[0] for node in matmuls if not is_constant(node.args[0])}
    places = set(inputs)
    for node in program.graph.nodes:
        fed = all(operand in places for operand in node.all_input_nodes)
        convolves = node in matmuls and is_call(node, aten.convolution.default)
        joins = is_call(node, aten.add.Tensor) and len(node.all_input_nodes) == 2
        if convolves or (fed and (joins or is_call(node, *_AVERAGES, aten.max_pool2d.default))):
            users = list(node.users)
            result = users[0] if len(users) == 1 and is_call(users[0], *_CLIPS) else node
            if result not in program.outputs:
                places.add(result)
    return places


def _best_grid(program: Program, node: Node, results: list[Tensor]) -> QuantParams:
    """The range with the least squared error. It holds 0 exactly, for padding and ReLU."""
    if not all(x.isfinite().all() for x in results):
        raise QplanError(
            f"{program.where(node)} gives NaN or infinity on the samples, which integers cannot hold;"
            " check the samples, or drop --activations"
        )
    low, high = min(0.0, *(float(x.min()) for x in results)), max(0.0, *(float(x.max()) for x in results))
    if high - low < 1e-20:
        return QuantParams(1.0, 0)
    counts = sum(torch.histc(x, _BINS, low, high) for x in results)
    centres = low + (torch.arange(_BINS) + 0.5) * ((high - low) / _BINS)
    scales, zero = _SHRINKS[:, None] * ((high - low) / 255), round(-low / (high - low) * 255)
    clipped = centres - centres.clamp(-zero * scales, (255 - zero) * scales)
    # Zeros are exact; other values are rounded by a twelfth of a step squared, on average.
    rounded = sum(int(x.count_nonzero()) for x in results)
    errors = (counts * clipped.square()).sum(1) + rounded * scales[:, 0].square() / 12
    return QuantParams(float(scales[errors.argmin(), 0]), zero)
