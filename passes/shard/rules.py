"""For each operator: what the members must read, to compute the parts of its result that are wanted of them.

A rule may compute more than is wanted, such as a whole head. It returns None if it cannot divide along that
axis. Every member then computes all of that node, as it does for an operator with no rule.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from qplan.passes import ops
from qplan.passes.checks import checked
from qplan.passes.ops import aten
from qplan.passes.program import arguments, shape
from qplan.passes.shard.sharding import ByRank, Portion, Renumbered, ShardedCall, Sharding, static_factor

_Rule = Callable[[Any, Sharding], ShardedCall | None]


def call_for(node: Node, wanted: Sharding) -> ShardedCall | None:
    if node.target in _BY_AXIS:
        return _BY_AXIS[node.target](node, wanted)
    if node.target in _BY_CHANNEL:
        last = wanted.dim == len(shape(node)) - 1 and wanted.length == shape(node)[-1]
        return _BY_CHANNEL[node.target](node, wanted) if last and wanted.chosen is None else None
    pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) and node.target is not checked
    return _pointwise(node, wanted) if pointwise else None


def _with_first(node: Any, need: Sharding, result: Sharding) -> ShardedCall:
    """The same call, on a part of its first operand."""
    return ShardedCall(node.target, (Portion(node.args[0], need), *node.args[1:]), result, node.kwargs)


def _broadcast(operand: Node, node: Node, wanted: Sharding) -> Node | Portion:
    dim = wanted.dim - len(shape(node)) + len(shape(operand))
    return (
        operand
        if dim < 0 or shape(operand)[dim] != shape(node)[wanted.dim]
        else Portion(operand, wanted.on(dim))
    )


def _pointwise(node: Any, wanted: Sharding) -> ShardedCall:
    args, kwargs = map_arg((node.args, node.kwargs), lambda x: _broadcast(x, node, wanted))  # type: ignore[arg-type, return-value]
    return ShardedCall(node.target, args, wanted, kwargs)


def _expand(node: Any, wanted: Sharding) -> ShardedCall:
    sizes = ByRank(lambda rank: wanted.sizes(node, rank))
    return ShardedCall(node.target, (_broadcast(node.args[0], node, wanted), sizes), wanted)


def _permute(node: Any, wanted: Sharding) -> ShardedCall:
    return _with_first(node, wanted.on(node.args[1][wanted.dim] % len(shape(node))), wanted)


def _reshape(node: Any, wanted: Sharding) -> ShardedCall | None:
    """By the operand's outermost axis that overlaps the wanted one in memory: heads, and not their values."""
    before, after = shape(node.args[0]), shape(node)
    stride, length = sympy.Mul(*after[wanted.dim + 1 :]), static_factor(after[wanted.dim])
    for dim, size in enumerate(before):
        ratio = stride / sympy.Mul(*before[dim + 1 :])
        if wanted.chosen:
            if (ratio, size) == (1, length):
                return _with_first(node, wanted.on(dim), wanted)
            continue
        if not ratio.is_Rational or ratio * length <= 1 or length % ratio.q:
            continue
        repeats, rest = divmod(static_factor(size), int(ratio * length))
        if rest:
            continue
        blocks = wanted.held.reshape(len(wanted.held), -1, ratio.q).any(2)
        result = replace(wanted, held=blocks.repeat(ratio.q, 1))
        need = replace(wanted, dim=dim, held=np.tile(blocks.repeat(ratio.p, 1), repeats))
        sizes = ByRank(lambda rank: result.sizes(node, rank))  # noqa: B023
        return ShardedCall(node.target, (Portion(node.args[0], need), sizes), result)
    return None


def _slice(node: Any, wanted: Sharding) -> ShardedCall | None:
    source, dim, *bounds = arguments(node).values()
    if dim % len(shape(node)) != wanted.dim:
        return _with_first(node, wanted, wanted)
    if wanted.chosen or not all(isinstance(n, int | None) for n in (shape(source)[dim], *bounds)):
        return None
    held = np.zeros((len(wanted.held), shape(source)[dim]), bool)
    held[:, slice(*bounds)] = wanted.held
    return ShardedCall(aten.cat.default, ([Portion(source, replace(wanted, held=held))], dim), wanted)


def _concatenate(node: Any, wanted: Sharding) -> ShardedCall | None:
    parts, dim = arguments(node).values()
    parts = [part for part in parts if 0 not in shape(part)]
    if dim % len(shape(node)) != wanted.dim:
        return ShardedCall(node.target, ([Portion(part, wanted) for part in parts], dim), wanted)
    if wanted.chosen or not isinstance(shape(node)[dim], int):
        return None
    pieces = np.split(wanted.held, np.cumsum([shape(part)[dim] for part in parts[:-1]], dtype=int), 1)
    portions = [Portion(part, replace(wanted, held=held)) for part, held in zip(parts, pieces, strict=True)]
    return ShardedCall(node.target, (portions, dim), wanted)


def _pad(node: Any, wanted: Sharding) -> ShardedCall | None:
    first = 2 * (len(shape(node)) - 1 - wanted.dim)
    return None if any(node.args[1][first : first + 2]) else _with_first(node, wanted, wanted)


def _along_another(node: Any, wanted: Sharding) -> ShardedCall | None:
    """For an operator that works along one axis, and keeps the others as they are."""
    return None if node.args[1] % len(shape(node)) == wanted.dim else _with_first(node, wanted, wanted)


def _reduction(node: Any, wanted: Sharding) -> ShardedCall | None:
    given, rank = arguments(node), len(shape(node.args[0]))
    kept = [dim for dim in range(rank) if dim not in {each % rank for each in given["dim"] or range(rank)}]
    dim = wanted.dim if given["keepdim"] else kept[wanted.dim]
    return _with_first(node, wanted.on(dim), wanted) if dim in kept else None


def _norm(node: Any, wanted: Sharding) -> ShardedCall | None:
    outside = wanted.dim < len(shape(node)) - len(node.args[1])
    return _with_first(node, wanted, wanted) if outside else None


def _portion(operand: Node | None, dim: int, held: np.ndarray) -> Portion | None:
    """`held` marks equal blocks of the axis, such as heads."""
    if operand is None:
        return None
    return Portion(operand, Sharding(dim, held.repeat(int(shape(operand)[dim]) // held.shape[1], 1)))


def _linear(node: Any, wanted: Sharding) -> ShardedCall:
    x, *weights = arguments(node).values()
    return ShardedCall(node.target, (x, *(_portion(each, 0, wanted.held) for each in weights)), wanted)


def _expert_linear(node: Any, wanted: Sharding) -> ShardedCall | None:
    x, weight, bias, chosen, experts = arguments(node).values()
    if (wanted.chosen, wanted.dim, wanted.length) != (chosen, len(shape(chosen)) - 1, experts):
        return None
    own = replace(wanted, held=_runs(wanted.held))
    weights = (_portion(each, 0, own.held) for each in (weight, bias))
    return ShardedCall(node.target, (x, *weights, Renumbered(chosen, own), ByRank(own.count)), own)


def _runs(held: np.ndarray) -> np.ndarray:
    """With each member's gaps filled."""
    return np.logical_or.accumulate(held, 1) & np.logical_or.accumulate(held[:, ::-1], 1)[:, ::-1]


def _counted(held: np.ndarray) -> ByRank:
    return ByRank(lambda rank: int(held[rank].sum()))


def _whole_heads(wanted: Sharding, heads: int, kv_heads: int) -> tuple[np.ndarray, np.ndarray, Sharding]:
    """Each member's heads, its KV heads, and its result. A kernel needs as many heads for each KV head."""
    members = len(wanted.held)
    own = wanted.held.reshape(members, kv_heads, heads // kv_heads, -1).any(3)
    counts: np.ndarray = own.sum(2)
    groups = counts > 0
    uneven = ((counts != counts.max(1, keepdims=True)) & groups).any(1)
    own = (own | (groups & uneven[:, None])[..., None]).reshape(members, heads)
    return own, groups, replace(wanted, held=own.repeat(wanted.length // heads, 1))


def _cached_attention(node: Any, wanted: Sharding) -> ShardedCall:
    given = arguments(node)
    own, groups, result = _whole_heads(wanted, given["heads"], given["kv_heads"])
    changed = {
        "qkv": _portion(given["qkv"], 2, np.hstack([own, groups, groups])),
        "heads": _counted(own),
        "kv_heads": _counted(groups),
        **{name: _portion(given[name], 0, own) for name in ("bias", "sinks")},
    }
    return ShardedCall(node.target, (*(given | changed).values(),), result, kv_heads=given["kv_heads"])


def _linear_attention(node: Any, wanted: Sharding) -> ShardedCall:
    given = arguments(node)
    own, groups, result = _whole_heads(wanted, given["heads"], given["key_heads"])
    changed = {
        **{name: _portion(given[name], 2, groups) for name in ("q", "k")},
        **{name: _portion(given[name], 2, own) for name in ("v", "decay", "beta")},
        "heads": _counted(own),
        "key_heads": _counted(groups),
    }
    return ShardedCall(node.target, (*(given | changed).values(),), result, kv_heads=given["key_heads"])


def _causal_conv(node: Any, wanted: Sharding) -> ShardedCall:
    x, weight, bias, *rest = arguments(node).values()
    parts = _portion(x, 2, wanted.held), _portion(weight, 1, wanted.held), _portion(bias, 0, wanted.held)
    return ShardedCall(node.target, (*parts, *rest), wanted)


_BY_AXIS: dict[object, _Rule] = {
    aten._to_copy.default: _pointwise,
    aten.expand.default: _expand,
    aten.permute.default: _permute,
    aten.reshape.default: _reshape,
    aten.slice.Tensor: _slice,
    aten.cat.default: _concatenate,
    aten.constant_pad_nd.default: _pad,
    **dict.fromkeys((aten.softmax.int, aten._softmax.default, aten.index_select.default), _along_another),
    **dict.fromkeys((aten.sum.dim_IntList, aten.mean.dim, aten.amax.default), _reduction),
    **dict.fromkeys((aten.rms_norm.default, aten.layer_norm.default), _norm),
    ops.expert_linear: _expert_linear,
}
# These divide along their last axis alone.
_BY_CHANNEL: dict[object, _Rule] = {
    aten.linear.default: _linear,
    ops.cached_attention: _cached_attention,
    ops.linear_attention: _linear_attention,
    ops.causal_conv: _causal_conv,
    ops.conv_state: lambda node, wanted: _with_first(node, wanted.on(2), wanted),
}
# Dividing these is the aim: they hold the weights and the state, and do the work.
WORTH_DIVIDING = (*_BY_CHANNEL, ops.expert_linear)
