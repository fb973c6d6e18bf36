"""Gives each part of the experts' fused projection, such as a gate, a matmul of its own."""

from torch.fx import Node

from qplan.passes import ops
from qplan.passes.canonical.rewrite import Rewrite, calls
from qplan.passes.ops import aten
from qplan.passes.program import Program, arguments, is_call, shape, value


def split_expert_projections(program: Program) -> None:
    """Slices of a result become slices of the weight, whether the parts lie end to end or alternate."""
    for node in calls(program, ops.expert_linear):
        if all(map(slices_columns, node.users)):
            for part in list(node.users):
                _split(Rewrite(program, part), node, part)


def slices_columns(node: Node) -> bool:
    return is_call(node, aten.slice.Tensor) and arguments(node)["dim"] in (-1, len(shape(node)) - 1)


def _split(new: Rewrite, whole: Node, part: Node) -> None:
    x, weight, bias, chosen, experts = arguments(whole).values()
    _, _, *span = arguments(part).values()

    def own(stacked: Node) -> Node:
        rest = value(stacked).shape[1:]
        by_expert = new.reshape(stacked, (experts, shape(whole)[-1], *rest))
        rows = new.call(aten.slice.Tensor, by_expert, 1, *span)
        return new.reshape(rows, (experts * shape(part)[-1], *rest))

    new.replace(ops.expert_linear, x, own(weight), bias and own(bias), chosen, experts)
