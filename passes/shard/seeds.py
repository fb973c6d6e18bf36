"""Where division starts: operators that sum over an axis, of which each member can take a part.

Each member's result is then a partial sum. A matmul sums over its input's columns, a mixture over its
experts, and a lookup over its table's rows, all but one of which add zero.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node

from qplan.data import rotation
from qplan.data.grain import Grain
from qplan.data.groups import apportion
from qplan.passes import ops
from qplan.passes.ops import aten
from qplan.passes.program import arguments, is_call, is_constant, shape, value
from qplan.passes.shard import rules
from qplan.passes.shard.sharding import ByRank, Portion, Renumbered, ShardedCall, Sharding

ScaleGroup = Callable[[Node], int | None]  # how many of a matrix's columns share a scale; None for floats
_ENOUGH_UNITS = 8  # to follow the shares well. With fewer, finer cuts are worth their slower kernels
_FLOAT_STEPS = (64, 32, 16, 8, 4, 2, 1)


class Seed(NamedTuple):
    call: ShardedCall
    grain: Grain
    reached: frozenset[Node] = frozenset()  # between it and the operators that are worth dividing


def seed_at(node: Node, shares: Sequence[float], scale_group: ScaleGroup) -> Seed | None:
    if is_call(node, aten.linear.default):
        return _by_columns(node, shares, scale_group)
    if is_call(node, ops.expert_sum):
        return _by_experts(node, shares)
    table: Any = node.args[0] if is_call(node, aten.embedding.default) else None
    if is_constant(table) and value(table).dtype == torch.float32 and (rows := by_rows(table, 0, shares)):
        args = Portion(table, rows), Renumbered(node.all_input_nodes[1], rows)
        return Seed(ShardedCall(node.target, args, None), Grain(rows.length, 1, 1))
    return None


def by_rows(node: Node, dim: int, shares: Sequence[float]) -> Sharding | None:
    """Of a vocabulary: alike for a lookup and for the logits, so that tied weights stay tied.

    Every member gets a row, so that none has an empty result.
    """
    if not isinstance(length := shape(node)[dim], int) or length < len(shares):
        return None
    edges = accumulate((1 + count for count in apportion(length - len(shares), shares)), initial=0)
    return Sharding.of(dim, length, [range(*pair) for pair in pairwise(edges)])


def norm_in_parts(node: Any, wanted: Sharding) -> ShardedCall | None:
    """An RMS norm along the axis that is divided. Its sum of squares takes an exchange of its own."""
    if not is_call(node, aten.rms_norm.default) or wanted.chosen or wanted.dim != len(shape(node)) - 1:
        return None
    x, sizes, weight, epsilon = arguments(node).values()
    if [*sizes] != [wanted.length]:
        return None
    args = Portion(x, wanted), sizes, weight and Portion(weight, wanted.on(0)), epsilon
    return ShardedCall(node.target, args, wanted)


def _by_experts(node: Node, shares: Sequence[float]) -> Seed:
    x, weight, bias, chosen, experts, routing = arguments(node).values()
    grain = Grain(experts, 1, 1)
    own = Sharding.of(len(shape(chosen)) - 1, experts, grain.spans(shares), chosen)
    rows = Sharding(0, own.held.repeat(int(shape(node)[-1]), 1))
    weights = (each and Portion(each, rows) for each in (weight, bias))
    args = Portion(x, own), *weights, Renumbered(chosen, own), ByRank(own.count), routing
    return Seed(ShardedCall(node.target, args, None), grain)


def _by_columns(node: Node, shares: Sequence[float], scale_group: ScaleGroup) -> Seed | None:
    x, weight, bias = arguments(node).values()
    length, last = int(shape(weight)[1]), len(shape(x)) - 1
    if length < 2:
        return None
    head, group, reached = _widths_behind(x, Sharding.of(last, length, [range(1)]))
    grain = _aligned(Grain(length, group, head), scale_group(weight))
    if grain.fine >= length:
        return None
    columns = Sharding.of(last, length, grain.spans(shares))
    adds_bias = int(columns.held[:, 0].argmax())
    once = ByRank(lambda rank: bias if rank == adds_bias else None)
    call = ShardedCall(node.target, (Portion(x, columns), Portion(weight, columns.on(1)), once), None)
    return Seed(call, grain, reached)


def _widths_behind(x: Node, column: Sharding) -> tuple[int, int, frozenset[Node]]:
    """How many columns must be computed together, and how many share their keys: a head, and its group.

    They show in what else must be computed when one column is wanted. Also returns the nodes on the way.
    """
    head = group = 1
    reached, pending = set[Node](), [(x, column)]
    while pending:
        node, wanted = pending.pop()
        if node in reached or node.op != "call_function" or is_constant(node):
            continue
        reached.add(node)
        if not (call := rules.call_for(node, wanted) or norm_in_parts(node, wanted)):
            continue
        assert call.result is not None
        head = max(head, column.length * call.result.count(0) // call.result.length)
        group = max(group, column.length // (call.kv_heads or column.length))
        if not is_call(node, *rules.WORTH_DIVIDING):
            pending += [(source, need) for source, need in call.reads() if need and np.any(need.held)]
    return head, math.lcm(head, group), frozenset(reached)


def _aligned(grain: Grain, scale_group: int | None) -> Grain:
    """With cuts between whole groups of quantised values, or else whole vectors, if that leaves enough units.

    A rotated run may be cut between its blocks. Each piece keeps the run's scale.
    """
    steps: Sequence[int] = _FLOAT_STEPS
    if scale_group:
        least = min(scale_group, rotation.BLOCK)
        steps = [step for step in range(scale_group, 0, -least) if scale_group % step == 0]
    grains = [Grain(grain.length, math.lcm(grain.unit, n), math.lcm(grain.fine, n)) for n in steps]

    def counts(each: Grain) -> tuple[int, int]:
        return min(each.units, _ENOUGH_UNITS), min(-(-each.length // each.fine), _ENOUGH_UNITS)

    return next(each for each in grains if counts(each) == counts(grains[-1]))
