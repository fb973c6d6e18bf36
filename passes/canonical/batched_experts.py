"""Finds a mixture that multiplies every token by every expert, with a factor of zero for those not chosen.

    sum(bmm(f(bmm(x * factors, up)), down), 0), where factors = g(scatter(full(c), top-k's places, values))

If `f` and `g` are pointwise, and f(0) = g(c) = 0, only the chosen experts add anything.
"""

import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from qplan.passes import ops
from qplan.passes.canonical.experts import slices_columns
from qplan.passes.canonical.rewrite import Rewrite, calls, either_order
from qplan.passes.ops import aten
from qplan.passes.program import (
    Program,
    ancestors,
    arguments,
    is_call,
    is_constant,
    shape,
    size_arguments,
    value,
)


def recognise_batched_experts(program: Program) -> None:
    for total in calls(program, aten.sum.dim_IntList):
        down: Any = total.args[0]
        if total.args[1:] != ([0],) or not _is_by_constant(down):
            continue
        up = _source(down.args[0], slices=True)
        if not _is_by_constant(up) or not is_call(up.args[0], aten.mul.Tensor):
            continue
        if program.evaluate(down.args[0], {up: torch.zeros(1, 1, int(shape(up)[2]))}).any():
            continue
        for x, by_expert in either_order(up.args[0]):
            if isinstance(x, Node) and len(shape(x)) == 2 and (factors := _factors(program, by_expert, up)):
                _rewrite(Rewrite(program, total), x, factors, up, down)


def _is_by_constant(node: Any) -> bool:
    return is_call(node, aten.bmm.default) and is_constant(node.args[1])


def _source(node: Node, slices: bool = False) -> Any:
    """The one tensor that it is a pointwise function of, or None. With `slices`, of parts of its rows."""
    steps = ancestors([node], stop=lambda step: not _is_pointwise(step))
    leaves = {x for step in steps for x in step.all_input_nodes if x not in steps} if steps else {node}
    if slices and all(map(slices_columns, leaves)):
        leaves = {leaf.all_input_nodes[0] for leaf in leaves}
    return leaves.pop() if len(leaves) == 1 else None


def _is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) and not size_arguments(node)


def _factors(program: Program, by_expert: Any, up: Node) -> Node | None:
    """[tokens, experts], if those are zero but where a top-k points."""
    if not is_call(by_expert, aten.reshape.default) or shape(by_expert) != (*shape(up)[:2], 1):
        return None
    turned = by_expert.args[0]
    if (
        not is_call(turned, aten.permute.default)
        or turned.args[1] != [1, 0]
        or shape(turned) != shape(up)[:2]
    ):
        return None
    if not is_call(scatter := _source(factors := turned.args[0]), aten.scatter.src):
        return None
    blank, dim, places, values = arguments(scatter).values()
    ranked = is_call(places, operator.getitem) and is_call(places.args[0], aten.topk.default)
    distinct = ranked and places.args[1] == 1 and {dim, arguments(places.args[0])["dim"]} <= {1, -1}
    if not distinct or not is_call(blank, aten.full.default) or not isinstance(blank.args[1], int | float):
        return None
    whole = shape(places) == shape(values) and shape(places)[0] == shape(scatter)[0]
    unchosen = program.evaluate(factors, {scatter: torch.full((1, 1), float(blank.args[1]))})
    return factors if whole and not unchosen.any() else None


def _rewrite(new: Rewrite, x: Node, factors: Node, up: Any, down: Any) -> None:
    scatter, experts = _source(factors), shape(up)[0]
    _, _, places, values = arguments(scatter).values()
    sizes = (1, *value(places).shape)
    chosen = new.reshape(places, sizes)
    factor = new.reshape(_replayed(new, factors, {scatter: values}), (*sizes, 1))

    def stacked(matrices: Node) -> Node:
        _, columns, rows = shape(matrices)
        return new.reshape(new.call(aten.permute.default, matrices, [0, 2, 1]), (experts * rows, columns))

    whole = new.call(
        ops.expert_linear, new.reshape(x, (1, *value(x).shape)), stacked(up.args[1]), None, chosen, experts
    )
    parts = {up: whole} | {
        part: new.call(aten.slice.Tensor, whole, -1, *[*arguments(part).values()][2:])
        for part in filter(slices_columns, up.users)
    }
    scaled = {old: new.call(aten.mul.Tensor, part, factor) for old, part in parts.items()}
    ones = new.call(aten.full.default, list(sizes), 1.0, dtype=torch.float32)
    hidden = _replayed(new, down.args[0], scaled)
    mixed = new.call(ops.expert_sum, hidden, stacked(down.args[1]), None, chosen, experts, ones)
    new.finish(new.reshape(mixed, value(down).shape[1:]))


def _replayed(new: Rewrite, node: Node, given: dict[Node, Node]) -> Node:
    """The same pointwise function, of other tensors."""
    made = dict(given)
    for step in ancestors([node], stop=given.__contains__):
        made[step] = new.call(step.target, *map_arg(step.args, made.__getitem__), **step.kwargs)
    return made[node]
