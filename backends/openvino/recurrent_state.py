"""Recurrent state on OpenVINO: a loop over the tokens, and a convolution as a sum of shifted rows.

The gated delta rule is written just as the CPU plug-in looks for it, to run it as one kernel.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import openvino as ov
import openvino.opset13 as ops

from qplan.backends.common.expansion import Expansion, Rule, operands
from qplan.backends.common.recurrent_state import with_state
from qplan.data.stage import DOMAIN, dims_of

_END = np.iinfo(np.int64).max


def _linear_attention(e: Expansion, node: ir.Node) -> ir.Value:
    _, q, k, v, decay, beta = operands(node, 6)
    heads, size, _ = e.stage.recurrent[node.attributes["state"].as_int()].shape
    return with_state(
        e,
        node,
        f"{DOMAIN}.Scan",
        [],
        [q, k, v, decay] if beta is None else [q, k, v, decay, beta],
        key_heads=int(dims_of(q)[2]) // size,
        by_row=int(dims_of(decay)[2] != heads),
    )


def _causal_conv(e: Expansion, node: ir.Node) -> ir.Value:
    _, x, weight, bias = operands(node, 4)
    given = [x, weight] if bias is None else [x, weight, bias]
    return with_state(e, node, f"{DOMAIN}.ShiftedSum", [], given, silu=node.attributes["silu"].as_int())


def _convert_convolution(node: Any) -> list[Any]:
    past, x, weight, *bias = (node.get_input(index) for index in range(node.get_input_size()))
    lags = past.get_partial_shape()[1].get_length()
    rows = ops.concat([past, x], 1)
    terms = [
        ops.multiply(ops.slice(rows, [tap], [tap - lags or _END], [1], [1]), ops.gather(weight, tap, 0))
        for tap in range(lags + 1)
    ]
    y = terms[0]
    for term in (*terms[1:], *bias):
        y = ops.add(y, term)
    y = ops.swish(y) if node.get_attribute("silu") else y
    return [y.output(0), ops.slice(rows, [-lags], [_END], [1], [1]).output(0)]


def _convert_scan(node: Any) -> list[Any]:
    past, q, k, v, decay, *beta = (node.get_input(index) for index in range(node.get_input_size()))
    heads, size, width = (past.get_partial_shape()[axis].get_length() for axis in (1, 2, 3))
    key_heads, by_row = node.get_attribute("key_heads"), node.get_attribute("by_row")

    def split(x: Any, count: int, each: int) -> Any:
        """To [sequences, tokens, heads, each]."""
        x = ops.reshape(x, [0, 0, count, each], True)
        return x if count == heads else ops.gather(x, np.arange(heads) // (heads // count), 2)

    def heads_first(x: Any) -> Any:
        return ops.transpose(x, [0, 2, 1, 3])

    v = heads_first(split(v, heads, width))
    decay = heads_first(split(decay, heads, size)) if by_row else ops.transpose(decay, [0, 2, 1])
    fused = bool(beta) and not by_row
    if key_heads == 1 and not fused:  # they broadcast
        q, k = (ops.unsqueeze(x, 1) for x in (q, k))
    else:
        q, k = (split(x, key_heads, size) for x in (q, k))
        if fused:  # the kernel always scales its queries
            root = ops.power(ops.convert(ops.gather(ops.shape_of(q), 3, 0), "f32"), np.float32(0.5))
            q = ops.divide(heads_first(ops.multiply(q, np.float32(size**0.5))), root)
        q, k = q if fused else heads_first(q), heads_first(k)
    y, present = _loop([q, k, v, decay, *(ops.transpose(x, [0, 2, 1]) for x in beta)], past, fused)
    return [ops.reshape(heads_first(y), [0, 0, heads * width], True).output(0), present]


def _loop(tokens: list[Any], past: Any, fused: bool) -> tuple[Any, Any]:
    """The results and the last state. Each of `tokens` is [sequences, heads, tokens, ...]."""
    values = tokens[2]

    def parameter(like: Any, one_token: bool = False) -> Any:
        shape = ov.PartialShape(like.get_output_partial_shape(0))
        if one_token:
            shape[2] = ov.Dimension(1)
        return ops.parameter(shape, np.float32)

    step, state, results = ops.parameter([], np.int64), parameter(past.get_node()), parameter(values)
    parts = [parameter(x, one_token=True) for x in tokens]
    y, present = _step(state, *parts)
    # Only the fused kernel can afford this, which would copy all the results for each token.
    y = ops.scatter_update(results, ops.unsqueeze(step, 0), y, np.int64(2)) if fused else y
    body = ov.Model([ops.constant(True), present, y], [step, *parts, state, *([results] if fused else [])])
    loop = ops.loop(ops.gather(ops.shape_of(values), 2, 0), ops.constant(True))
    loop.set_function(body)
    loop.set_special_body_ports([0, 0])
    for part, whole in zip(parts, tokens, strict=True):
        loop.set_sliced_input(part, whole.output(0), 0, 1, 1, -1, 2)
    loop.set_merged_input(state, past, present.output(0))
    if fused:
        loop.set_merged_input(
            results, ops.broadcast(np.float32(0), ops.shape_of(values)).output(0), y.output(0)
        )
        every = loop.get_iter_value(y.output(0), -1)
    else:
        every = loop.get_concatenated_slices(y.output(0), 0, 1, 1, -1, 2)
    last = loop.get_iter_value(present.output(0), -1)
    loop.validate_and_infer_types()
    return every, last


def _step(state: Any, q: Any, k: Any, v: Any, decay: Any, beta: Any = None) -> tuple[Any, Any]:
    by_row = len(decay.get_output_partial_shape(0)) == 4
    q, k = (ops.unsqueeze(ops.squeeze(x, 2), -1) for x in (q, k))
    state = ops.multiply(state, ops.unsqueeze(ops.exp(ops.squeeze(decay, 2) if by_row else decay), -1))
    update = ops.squeeze(v, 2)
    if beta is not None:
        update = ops.multiply(ops.subtract(update, ops.reduce_sum(ops.multiply(state, k), -2, False)), beta)
    state = ops.add(state, ops.multiply(k, ops.unsqueeze(update, -2)))
    return ops.reduce_sum(ops.multiply(state, q), -2, True), state


RULES: dict[str, Rule] = {"LinearAttention": _linear_attention, "CausalConv": _causal_conv}
CONVERSIONS: dict[str, Callable[[Any], list[Any]]] = {
    "Scan": _convert_scan,
    "ShiftedSum": _convert_convolution,
}
