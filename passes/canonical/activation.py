"""Recognises spelled-out activations by their values, so that every spelling is found."""

from typing import Any

import torch
from torch.fx import Node

from qplan.passes.canonical.rewrite import Rewrite
from qplan.passes.ops import aten
from qplan.passes.program import Program, is_call, size_arguments, value

# Smooth operators only: two such functions that agree on the probe agree between its points too.
_SMOOTH = (
    *(aten.add.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.pow.Tensor_Scalar),
    *(aten.tanh.default, aten.erf.default, aten.sigmoid.default),
)
_KNOWN: list[tuple[Any, dict[str, str]]] = [
    (aten.silu.default, {}),
    (aten.gelu.default, {}),
    (aten.gelu.default, {"approximate": "tanh"}),
]


def recognise_activations(program: Program) -> None:
    probe = torch.cat([torch.linspace(-8, 8, 257), torch.tensor([-1e3, -30, 30, 1e3])]).double()
    argument: dict[Node, Node] = {}  # the one tensor that a node is a pointwise function of
    for node in list(program.graph.nodes):
        if not is_call(node, *_SMOOTH) or size_arguments(node):
            continue
        sources = {argument.get(operand, operand) for operand in node.all_input_nodes}
        if len(sources) != 1:
            continue
        x = argument[node] = sources.pop()
        if node.target is aten.mul.Tensor and len(node.all_input_nodes) == 2 and value(x).is_floating_point():
            curve = program.evaluate(node, {x: probe})
            for target, options in _KNOWN:
                if torch.allclose(curve, target(probe, **options), rtol=1e-7, atol=1e-7):
                    Rewrite(program, node).replace(target, x, **options)
