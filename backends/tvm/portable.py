"""Rules that leave the scheduling to the target: plain Relax operators, where the CPU has kernels."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from tvm import relax, te, tirx

from qplan.backends.common import quantised_weights
from qplan.backends.tvm import rules
from qplan.backends.tvm.function import Function
from qplan.data.stage import dims_of

PRODUCT = "product"  # the name of a linear layer's sum, by which its schedule finds it


def _stored(f: Function, weight: ir.Value) -> tuple[list[Any], Any]:
    """A matrix's tensors as the GPU holds them, and how to read an element of it from those."""
    form = f.stage.quantised.get(weight)
    if form is None:
        return [f.get(weight)], lambda floats, row, column: floats[0](row, column)
    if form.precision == "bf16":  # as its bits, since a device's NumPy lacks the type

        def widened(parts: Any, row: Any, column: Any) -> Any:
            return tirx.reinterpret(
                "float32", parts[0](row, column).astype("uint32") << te.const(16, "uint32")
            )

        return [f.weight((weight, "halves"), lambda: form.quants.view(np.uint16))], widened
    if form.scales is None:
        halves = f.weight((weight, "halves"), lambda: form.quants)
        return [halves], lambda parts, row, column: parts[0](row, column).astype("float32")
    bits, width = form.format.bits, quantised_weights.padded_columns(form)
    per_word, offset, scales = 32 // bits, 1 << bits - 1, form.scales

    def words() -> np.ndarray:
        quants = np.pad(form.quants, ((0, 0), (0, width + -width % per_word - form.shape[1])))
        whole = type(form)(form.precision, quants, group=quants.shape[1])
        return quantised_weights.packed(whole, offset).view(np.uint32).reshape(len(quants), -1)

    def element(parts: Any, row: Any, column: Any) -> Any:
        shift = (column % per_word * bits).astype("uint32")
        quant = parts[0](row, column // per_word) >> shift & te.const((1 << bits) - 1, "uint32")
        return (quant.astype("float32") - offset) * parts[1](row, column // form.group).astype("float32")

    return [f.weight((weight, "words"), words), f.weight((weight, "scales"), lambda: scales)], element


def _linear(f: Function, node: Any) -> Any:
    """One kernel, so that a quantised weight is dequantised in registers and never in memory."""
    x, weight, *bias = node.inputs
    (tensors, element), (rows, depth) = _stored(f, weight), f.shape_of(weight)

    def matmul(x: Any, *parts: Any) -> Any:
        matrix = te.compute((rows, depth), lambda row, k: element(parts, row, k), name="widen")
        k = te.reduce_axis((0, depth), name="k")
        return te.compute(
            (*x.shape[:-1], rows), lambda *i: te.sum(x(*i[:-1], k) * matrix(i[-1], k), k), name=PRODUCT
        )

    y = f.blocks.emit_te(matmul, f.get(x), *tensors)
    return f.emit(relax.op.add(y, f.get(bias[0]))) if bias else y


def _gather(f: Function, node: Any) -> Any:
    """Indices wrap around, as on the CPU."""
    table, indices = node.inputs
    axis = node.attributes.get_int("axis")
    if axis or table not in f.stage.quantised or len(dims_of(table)) != 2:
        return None
    (tensors, element), (rows, width) = _stored(f, table), f.shape_of(table)

    def lookup(ids: Any, *parts: Any) -> Any:
        return te.compute(
            (*ids.shape, width), lambda *i: element(parts, ids(*i[:-1]) % rows, i[-1]), name="lookup"
        )

    return f.blocks.emit_te(lookup, f.get(indices), *tensors)


def widen_for(f: Function, node: ir.Node) -> None:
    """Any other reader gets a quantised weight dequantised for the length of the call."""
    for weight in filter(None, node.inputs):
        if weight in f.stage.quantised and weight not in f.values:
            f.values[weight] = _widened(f, weight)


def _widened(f: Function, weight: ir.Value) -> Any:
    (tensors, element), (rows, *rest) = _stored(f, weight), map(int, dims_of(weight))

    def widen(*parts: Any) -> Any:
        return te.compute((rows, math.prod(rest)), lambda row, k: element(parts, row, k), name="widen")

    return f.emit(relax.op.reshape(f.blocks.emit_te(widen, *tensors), f.shape_of(weight)))


def _attention(f: Function, node: Any) -> Any:
    *parts, bias = rules.optional_inputs(f, node, 4)
    heads, op = node.attributes.get_int("heads"), relax.op

    def by_head(x: Any, order: list[int]) -> Any:
        batch, length, width = x.ty.shape
        return op.permute_dims(op.reshape(x, [batch, length, heads, width // heads]), order)

    q, k, v = map(by_head, parts, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
    scores = op.multiply(op.matmul(q, k), relax.const(node.attributes.get_float("scale"), "float32"))
    y = op.matmul(op.nn.softmax(scores if bias is None else op.add(scores, bias)), v)
    return f.emit(op.reshape(op.permute_dims(y, [0, 2, 1, 3]), f.shape_of(node.outputs[0])))


def _norm(f: Function, node: Any) -> Any:
    x, weight, bias = rules.optional_inputs(f, node, 3)
    axes, op = list(range(node.attributes.get_int("axis"), 0)), relax.op
    if node.op_type == "LayerNormalization":
        x = f.emit(op.subtract(x, op.mean(x, axes, keepdims=True)))
    y = op.nn.rms_norm(x, weight, axes, node.attributes.get_float("epsilon"))
    return f.emit(y if bias is None else op.add(y, bias))


MATMULS: dict[str, rules.Rule] = {"Linear": _linear, "Gather": _gather}
RULES: dict[str, rules.Rule] = {
    "Attention": _attention,
    "LayerNormalization": _norm,
    "RMSNormalization": _norm,
}
