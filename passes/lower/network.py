"""Rules for matmuls, convolutions, norms, reductions, pools and attention."""

import functools
import math
import operator
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.fx import Node

from qplan.data.stage import Cache
from qplan.passes import ops
from qplan.passes.lower.builder import Builder, Rule
from qplan.passes.ops import aten
from qplan.passes.program import arguments, shape, value
from qplan.passes.states import state_of


def _convolution(b: Builder, node: Node) -> ir.Value:
    x, weight, bias, stride, padding, dilation, transposed, extra, groups = arguments(node).values()
    rank = len(shape(weight)) - 2
    geometry = {**_geometry(shape(weight)[2:], stride, padding), "dilations": _each(dilation, rank)}
    geometry |= {"output_padding": _each(extra, rank)} if transposed else {}
    op_type = "ConvTranspose" if transposed else "Conv"
    return b.op(op_type, b.get(x), b.get(weight), b.get(bias), group=groups, **geometry)


def _each(sizes: Any, rank: int) -> list[int]:
    return [sizes] * rank if isinstance(sizes, int) else list(sizes) * (rank // len(sizes))


def _geometry(kernel: Any, stride: Any, padding: Any) -> dict[str, list[int]]:
    rank = len(kernel)
    return {
        "kernel_shape": list(kernel),
        "strides": _each(stride or kernel, rank),
        "pads": _each(padding, rank) * 2,
    }


def _pool(b: Builder, node: Node, rank: int, is_max: bool) -> ir.Value:
    given = arguments(node)
    x, geometry = (
        b.get(node.args[0]),
        _geometry(_each(given["kernel_size"], rank), given["stride"], given["padding"]),
    )
    dilations, counts_padding = _each(given.get("dilation", 1), rank), given.get("count_include_pad", False)
    if given["ceil_mode"]:
        # Engines disagree on a last window that would start in the padding, so the overhang is made padding.
        pads, kernel = geometry["pads"][:rank], geometry["kernel_shape"]
        ends = [
            min(pad + stride - 1, (size - 1) * dilation)
            for pad, stride, size, dilation in zip(pads, geometry["strides"], kernel, dilations, strict=True)
        ]
        if (counts_padding and any(pads)) or any(map(operator.ge, ends, kernel)):
            outer, fill = (ends, -math.inf) if is_max else (pads, 0)
            x = b.op("Pad", x, b.ints([0, 0, *pads, 0, 0, *outer]), b.get(fill, torch.float32))
            pads, ends = [0] * rank, list(map(operator.sub, ends, outer))
        geometry["pads"], counts_padding = [*pads, *ends], False
    if is_max:
        return b.op("MaxPool", x, dilations=dilations, **geometry)
    return b.op("AveragePool", x, count_include_pad=int(counts_padding), **geometry)


def _adaptive_pool(b: Builder, node: Any) -> ir.Value:
    """Its windows are all of one size, or it would have been expanded."""
    x, before, after = node.args[0], shape(node.args[0])[2:], shape(node)[2:]
    if after == (1, 1):
        return b.op("GlobalAveragePool", b.get(x))
    return b.op(
        "AveragePool", b.get(x), **_geometry([m // n for m, n in zip(before, after, strict=True)], None, 0)
    )


def _norm(op_type: str) -> Rule:
    def rule(b: Builder, node: Node) -> ir.Value | None:
        given = arguments(node)
        sizes, epsilon = given["normalized_shape"], given["eps"]
        if not all(isinstance(size, int) for size in sizes):
            return None
        weight = b.get(given["weight"]) or b.constant(np.ones(sizes, np.float32))
        epsilon = torch.finfo(torch.float32).eps if epsilon is None else float(epsilon)
        return b.op(
            op_type, b.get(node.args[0]), weight, b.get(given.get("bias")), axis=-len(sizes), epsilon=epsilon
        )

    return rule


def _instance_norm(b: Builder, node: Node) -> ir.Value:
    """As `expansions.norms` leaves it: by the input's own statistics, with no weight."""
    x, epsilon = node.args[0], float(arguments(node)["eps"])
    ones, zeros = (b.constant(np.full(shape(node)[1], number, np.float32)) for number in (1, 0))
    return b.op("InstanceNormalization", b.get(x), ones, zeros, epsilon=epsilon)


def _reduction(op_type: str) -> Rule:
    def rule(b: Builder, node: Node) -> ir.Value:
        given = arguments(node)
        dims = given.get("dim")
        axes = b.ints([dims] if isinstance(dims, int) else dims or range(len(shape(given["self"]))))
        return b.op(
            op_type, b.get(given["self"], value(node).dtype), axes, keepdims=int(given.get("keepdim", False))
        )

    return rule


def _along(op_type: str) -> Rule:
    return lambda b, node: b.op(op_type, b.get(node.args[0], value(node).dtype), axis=node.args[1])


def _place(op_type: str) -> Rule:
    return lambda b, node: b.op(op_type, b.get(node.args[0]), axis=node.args[1], keepdims=1)


def _attention(b: Builder, node: Node) -> ir.Value:
    *tensors, heads, scale = arguments(node).values()
    return b.op("qplan.Attention", *map(b.get, tensors), heads=heads, scale=float(scale))


def _cached_attention(b: Builder, node: Node) -> ir.Value:
    qkv, positions, cos, sin, key, heads, kv_heads, scale, window, softcap, *additions = arguments(
        node
    ).values()
    size, outliers = shape(node)[-1] // heads, node.meta.get("outliers", False)
    b.kv_states.append(spec := state_of(node, b.precisions, b.program.max_context))
    wide = key in b.precisions.wide_caches
    b.caches.append(Cache(key, heads, kv_heads, size, scale, window, softcap, outliers, spec.most_rows, wide))
    tensors = map(b.get, (qkv, positions, cos, sin, *additions))
    return b.op("qplan.CachedAttention", *tensors, cache=len(b.caches) - 1)


def _experts(op_type: str) -> Rule:
    def rule(b: Builder, node: Node) -> ir.Value:
        x, weight, bias, chosen, experts, *shares = arguments(node).values()
        return b.op(op_type, *map(b.get, (x, weight, chosen, *shares, bias)), experts=experts)

    return rule


RULES: dict[object, Rule] = {
    aten.linear.default: lambda b, node: b.op("qplan.Linear", *map(b.get, node.args)),
    **dict.fromkeys(
        (aten.matmul.default, aten.bmm.default), lambda b, node: b.op("MatMul", *map(b.get, node.args))
    ),
    aten.convolution.default: _convolution,
    **{
        getattr(aten, f"{kind}_pool{rank}d").default: functools.partial(
            _pool, rank=rank, is_max=kind == "max"
        )
        for kind in ("max", "avg")
        for rank in (1, 2, 3)
    },
    aten.adaptive_avg_pool2d.default: _adaptive_pool,
    aten.layer_norm.default: _norm("LayerNormalization"),
    aten.instance_norm.default: _instance_norm,
    aten.rms_norm.default: _norm("RMSNormalization"),
    **dict.fromkeys((aten.mean.dim, aten.mean.default), _reduction("ReduceMean")),
    aten.sum.dim_IntList: _reduction("ReduceSum"),
    aten.prod.dim_int: _reduction("ReduceProd"),
    aten.amax.default: _reduction("ReduceMax"),
    aten.amin.default: _reduction("ReduceMin"),
    aten.argmax.default: _place("ArgMax"),
    aten.argmin.default: _place("ArgMin"),
    aten.cumsum.default: lambda b, node: b.op(
        "CumSum", b.get(node.args[0]), b.get(node.args[1], torch.int64)
    ),
    **dict.fromkeys((aten.softmax.int, aten._softmax.default), _along("Softmax")),
    **dict.fromkeys((aten.log_softmax.int, aten._log_softmax.default), _along("LogSoftmax")),
    ops.expert_linear: _experts("qplan.ExpertLinear"),
    ops.expert_sum: _experts("qplan.ExpertSum"),
    ops.attention: _attention,
    ops.cached_attention: _cached_attention,
}
