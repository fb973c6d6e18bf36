"""Rules for attention, norms, activations, and the operators whose shapes the trace already knows."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from tvm import relax, te, tirx

from qplan.backends.tvm import collectives
from qplan.backends.tvm.function import Function
from qplan.backends.tvm.kernels import attention, norm, recurrence
from qplan.backends.tvm.kernels.functions import ACTIVATIONS, snap
from qplan.data.stage import EXPORTED, dims_of, dtype_of

Rule = Callable[[Function, Any], Any]  # it returns None to pass the node on, at last to TVM's converter


def optional_inputs(f: Function, node: ir.Node, count: int) -> list[Any]:
    given = [None if value is None else f.get(value) for value in node.inputs]
    return [*given, *[None] * (count - len(given))]


def _attention(f: Function, node: Any) -> Any:
    heads, scale = node.attributes.get_int("heads"), node.attributes.get_float("scale")
    return f.call(
        attention.attention, f.shape_of(node.outputs[0]), *optional_inputs(f, node, 4), heads, scale
    )


def _cached_attention(f: Function, node: Any) -> Any:
    index = node.attributes.get_int("cache")
    cache = dataclasses.replace(f.stage.caches[index], key="")  # so that layers share the kernel
    qkv, positions, cos, sin, _, sinks, ahead = optional_inputs(f, node, 7)
    tokens = attention.Tokens(qkv, positions, cos, sin, f.slots, sinks, ahead)
    return f.call(attention.cached_attention, f.shape_of(node.outputs[0]), tokens, f.caches[index], cache)


def _linear_attention(f: Function, node: Any) -> Any:
    positions, *operands = optional_inputs(f, node, 6)
    given = recurrence.Sequences(positions, f.slots), recurrence.Operands._make(operands)
    state = f.states[node.attributes.get_int("state")]
    return f.call(recurrence.linear_attention, f.shape_of(node.outputs[0]), *given, state)


def _causal_conv(f: Function, node: Any) -> Any:
    positions, *operands = optional_inputs(f, node, 4)
    given = recurrence.Sequences(positions, f.slots), *operands, bool(node.attributes.get_int("silu"))
    state = f.states[node.attributes.get_int("state")]
    return f.call(recurrence.causal_conv, f.shape_of(node.outputs[0]), *given, state)


def is_row_norm(node: Any) -> bool:
    """Whether it is a norm over the last axis alone."""
    return (
        node is not None
        and RULES.get(node.op_type) is _norm
        and node.doc_string != EXPORTED
        and node.attributes.get_int("axis") == -1
    )


def norm_of(f: Function, node: Any) -> norm.Norm:
    _, weight, bias = optional_inputs(f, node, 3)
    return norm.Norm(weight, bias, node.attributes.get_float("epsilon"), node.op_type == "LayerNormalization")


def _norm(f: Function, node: Any) -> Any:
    dims = -node.attributes.get_int("axis")
    return f.call(norm.norm, f.shape_of(node.outputs[0]), f.get(node.inputs[0]), norm_of(f, node), dims)


def snapped(node: ir.Node) -> ir.Node | None:
    """For the first node of an integer activation, the second."""
    if node.op_type != "QuantizeLinear" or node.doc_string == EXPORTED:
        return None
    (restored,) = node.outputs[0].consumers()
    return restored


def scale_and_zero_point(node: Any) -> Any:
    """An integer activation's scale and zero point: a tensor, so that layers can share a kernel."""
    return relax.const(np.array([value.const_value.numpy().item() for value in node.inputs[1:]], np.float32))


def _snap(f: Function, node: Any) -> Any:
    def integer_activation(x: Any, numbers: Any) -> Any:
        return te.compute(x.shape, lambda *index: snap(x(*index), numbers(0), numbers(1)), name="snap")

    return f.blocks.emit_te(integer_activation, f.get(node.inputs[0]), scale_and_zero_point(node))


def _activation(f: Function, node: Any) -> Any:
    function = ACTIVATIONS[node.attributes.get_string("kind")]

    def activation(x: Any) -> Any:
        return te.compute(x.shape, lambda *index: function(x(*index)), name="activation")

    return f.blocks.emit_te(activation, f.get(node.inputs[0]))


def _integers(f: Function, value: Any) -> list[Any]:
    if value.const_value is not None:
        return [f.size(int(number)) for number in value.const_value.numpy()]
    return [f.size(dim) for dim in value.producer().attributes.get_strings("dims")]


def _sizes(f: Function, node: Any) -> Any:
    """As a tensor, for arithmetic. Reshapes and slices read the expressions themselves."""

    def sizes(dims: Any) -> Any:
        def pick(index: Any) -> Any:
            return sum(tirx.Select(index == position, dim, dim * 0) for position, dim in enumerate(dims))

        return te.compute([len(dims)], pick, name="sizes")

    return f.blocks.emit_te(sizes, _integers(f, node.outputs[0]))


def _slice(f: Function, node: Any) -> Any:
    starts, stops, axes, steps = (_integers(f, value) for value in node.inputs[1:])
    sliced = relax.op.strided_slice(
        f.get(node.inputs[0]), [int(a) for a in axes], starts, stops, steps, assume_inbound=True
    )
    return f.restated(sliced, node.outputs[0])


def _gather(f: Function, node: Any) -> Any:
    """Indices wrap around, which serves negative ones and keeps a wrong one inside the tensor."""
    return f.emit(relax.op.take(*map(f.get, node.inputs), node.attributes.get_int("axis"), mode="wrap"))


def _scatter(f: Function, node: Any) -> Any:
    """TVM's own takes the indices to span every other axis. If they do not, they become flat places."""
    axis = node.attributes.get_int("axis") % len(dims_of(node.inputs[0]))
    whole, part = (dims_of(x)[:axis] + dims_of(x)[axis + 1 :] for x in node.inputs[:2])
    if whole == part:
        return None
    (target, indices, source), shape = map(f.get, node.inputs), f.shape_of(node.outputs[0])

    def flat_places(given: Any, like: Any) -> Any:
        def place(*at: Any) -> Any:
            offset = tirx.const(0, "int64")
            for dim, size in enumerate(like.shape):
                offset = offset * size + (given(*at).astype("int64") % size if dim == axis else at[dim])
            return offset

        return te.compute(given.shape, place, name="places")

    flat = [relax.op.flatten(x) for x in (target, f.blocks.emit_te(flat_places, indices, target), source)]
    reduction = node.attributes.get_string("reduction", "none").replace("none", "update")
    return f.emit(relax.op.reshape(f.emit(relax.op.scatter_elements(*flat, 0, reduction)), shape))


RULES: dict[str, Rule] = {
    **collectives.RULES,
    "Attention": _attention,
    "CachedAttention": _cached_attention,
    "LinearAttention": _linear_attention,
    "CausalConv": _causal_conv,
    "LayerNormalization": _norm,
    "RMSNormalization": _norm,
    "Activation": _activation,
    "Gather": _gather,
    "ScatterElements": _scatter,
    "Sizes": _sizes,
    "QuantizeLinear": _snap,
    "DequantizeLinear": lambda f, node: f.get(node.inputs[0]),
    "Identity": lambda f, node: f.get(node.inputs[0]),
    "Reshape": lambda f, node: f.emit(relax.op.reshape(f.get(node.inputs[0]), f.shape_of(node.outputs[0]))),
    "Expand": lambda f, node: f.emit(
        relax.op.broadcast_to(f.get(node.inputs[0]), f.shape_of(node.outputs[0]))
    ),
    "Range": lambda f, node: f.emit(
        relax.op.arange(0, f.shape_of(node.outputs[0])[0], 1, dtype_of(node.outputs[0]))
    ),
    "Slice": _slice,
}
