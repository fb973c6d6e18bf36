"""What one operator costs. A multiply-add counts as two FLOPs, as in torch's FLOP counter."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from qplan.passes import ops
from qplan.passes.ops import aten
from qplan.passes.program import (
    Dim,
    arguments,
    byte_size,
    is_call,
    shape,
    value,
)

_SOFTMAX_FLOPS = 5  # maximum, subtract, exponent, sum, divide


def _elements(node: Any) -> Dim:
    return math.prod(shape(node))


def _convolution(node: Node) -> Dim:
    given = arguments(node)
    return (
        2 * _elements(given["input"] if given["transposed"] else node) * math.prod(shape(given["weight"])[1:])
    )


def _matmul(node: Any) -> Dim:
    return 2 * _elements(node) * shape(node.args[0])[-1]


def _expert_sum(node: Any) -> Dim:
    return 2 * _elements(node.args[0]) * shape(node)[-1]


def _attention(node: Any) -> Dim:
    q, k, v = node.args[:3]
    return 2 * math.prod(shape(q)[:-1]) * shape(k)[-2] * (shape(q)[-1] + shape(v)[-1])


def _recurrence(node: Any) -> Dim:
    x, _, weights = node.args[:3]
    return 2 * math.prod(shape(x)[:2]) * sum(_elements(w) for w in weights if len(shape(w)) == 2)


def _per_input(flops: int) -> Callable[[Any], Dim]:
    return lambda node: flops * _elements(node.args[0])


VIEWS = (aten.reshape.default, operator.getitem)
_LOOKUPS = (
    aten.embedding.default,
    aten.index_select.default,
    aten.gather.default,
    aten.index.Tensor,
    aten.slice.Tensor,
    ops.conv_state,
)
_MOVES = (
    *(aten.permute.default, aten.expand.default, aten.cat.default, aten._to_copy.default, aten.full.default),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step, aten.constant_pad_nd.default),
    *(aten.upsample_nearest2d.vec, aten.scalar_tensor.default),
)
_REDUCTIONS = (
    *(aten.mean.dim, aten.mean.default, aten.sum.dim_IntList, aten.amax.default, aten.amin.default),
    *(aten.argmax.default, aten.argmin.default, aten.cumsum.default, aten.prod.dim_int),
    *(getattr(aten, f"{kind}_pool{rank}d").default for kind in ("max", "avg") for rank in (1, 2, 3)),
    *(
        aten.adaptive_avg_pool2d.default,
        aten.__and__.Tensor,
        aten.__or__.Tensor,
        aten.topk.default,
    ),
)
_FLOPS: dict[Any, Callable[[Node], Dim]] = {
    aten.convolution.default: _convolution,
    **dict.fromkeys((aten.linear.default, aten.matmul.default, aten.bmm.default), _matmul),
    ops.expert_linear: _matmul,
    ops.expert_sum: _expert_sum,
    **dict.fromkeys((ops.attention, aten.scaled_dot_product_attention.default), _attention),
    ops.cached_attention: _per_input(1),  # the rope; CacheCost has the part that grows with the context
    **dict.fromkeys(
        (aten.softmax.int, aten._softmax.default, aten.log_softmax.int), _per_input(_SOFTMAX_FLOPS)
    ),
    aten.layer_norm.default: _per_input(7),
    aten.instance_norm.default: _per_input(5),
    aten.rms_norm.default: _per_input(4),
    ops.recurrent: _recurrence,
    **dict.fromkeys(ops.RECURRENT, _per_input(1)),  # CacheCost has the work on their state
    **dict.fromkeys((aten.scatter.src, aten.scatter_reduce.two), lambda node: _elements(node.args[3])),
    **dict.fromkeys(_REDUCTIONS, _per_input(1)),
    **dict.fromkeys((*VIEWS, *_LOOKUPS, *_MOVES), lambda _: 0),
}


def flops_of(node: Node) -> Dim | None:
    if node.target in _FLOPS:
        return _FLOPS[node.target](node)
    pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return _elements(node) if pointwise and isinstance(value(node), torch.Tensor) else None


def bytes_of(node: Node, stored: Callable[[Node], Dim]) -> Dim:
    if is_call(node, *VIEWS):
        return 0
    if is_call(node, *_LOOKUPS):  # they read only what they return
        return 2 * byte_size(node)
    operands = node.all_input_nodes[:1] if is_call(node, ops.cached_attention) else node.all_input_nodes
    return byte_size(node) + sum(map(stored, operands))
