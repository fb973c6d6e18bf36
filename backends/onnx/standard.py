"""Rules that leave only standard operators, which is all that NPUs' and most GPUs' providers take.

An integer weight is a blocked DequantizeLinear of [inputs, outputs] into a MatMul: the form that providers
fuse. A lookup reads the same bytes, so a tied table is one file.
"""

import numpy as np
import onnx_ir as ir

from qplan.backends.common import integers, plain_onnx, quantised_weights
from qplan.backends.common.expansion import Expansion, Rule, operands
from qplan.data.formats import GROUP
from qplan.data.stage import dims_of
from qplan.data.weights import QuantisedWeight


def in_halves(e: Expansion, weight: ir.Value) -> bool:
    """Whether the matmul with this weight is in fp16. What lies between matmuls stays in fp32."""
    return e.stage.arithmetic == "fp16" and weight in e.stage.quantised


def convolution(e: Expansion, node: ir.Node) -> ir.Value | None:
    x, weight, bias = operands(node, 3)
    if not in_halves(e, weight) or quantised_weights.is_integer(e, weight):
        return None
    inputs = (
        quantised_weights.as_half(e, x),
        quantised_weights.halves(e, weight),
        bias and quantised_weights.as_half(e, bias),
    )
    return quantised_weights.as_float(e, e.op("Conv", *inputs, **node.attributes))


def rms_norm(e: Expansion, node: ir.Node) -> ir.Value:
    """Spelt as the providers' fusions expect it."""
    x, weight = node.inputs
    axes = e.constant(range(node.attributes["axis"].as_int(), 0))
    mean = e.op("ReduceMean", e.op("Pow", x, e.constant(2, np.float32)), axes)
    root = e.op("Sqrt", e.op("Add", mean, e.constant(node.attributes.get_float("epsilon"), np.float32)))
    return e.op("Mul", e.op("Div", x, root), weight)


def integer_sum(e: Expansion, node: ir.Node) -> ir.Value | None:
    """As the end of a running sum, since the CPU provider's ReduceSum adds integers as float64."""
    x, axes = operands(node, 2)
    if node.outputs[0].dtype != ir.DataType.INT64 or axes is None or axes.const_value is None:
        return None
    for axis in axes.const_value.numpy().tolist():
        x = e.op("Gather", e.op("CumSum", x, e.constant(axis)), e.constant([-1]), axis=axis)
    return x if node.attributes.get_int("keepdims", 1) else e.op("Squeeze", x, axes)


def _linear(e: Expansion, node: ir.Node) -> ir.Value:
    x, weight, bias = operands(node, 3)
    half, rows = in_halves(e, weight), dims_of(weight)[0]
    if quantised_weights.is_integer(e, weight):
        quants, scales = _blocks(e, weight)
        form = e.stage.quantised[weight]
        assert form.scales is not None
        if form.scales.shape[1] > 1 or form.format.bits < 8:
            scales = scales if half else quantised_weights.as_float(e, scales)
            matrix = e.op("DequantizeLinear", quants, scales, axis=0, block_size=GROUP)
        else:  # a scale for each output, beside integer activations
            steps = e.constant(form.scales[:, 0], np.float16 if half else np.float32)
            matrix = e.op("DequantizeLinear", quants, steps, e.constant(np.zeros(rows), np.int8), axis=1)
    else:
        matrix = e.op("Transpose", quantised_weights.halves(e, weight) if half else weight)
    y = e.op("MatMul", quantised_weights.as_half(e, x) if half else x, matrix)
    if quantised_weights.is_integer(e, weight) and dims_of(quants)[1] != rows:
        y = e.op("Slice", y, *(e.constant([n]) for n in (0, rows, -1)))
    y = quantised_weights.as_float(e, y) if half else y
    return y if bias is None else e.op("Add", y, bias)


def _blocks(e: Expansion, weight: ir.Value, lookup: bool = False) -> tuple[ir.Value, ir.Value]:
    """Codes [inputs, outputs] and fp16 scales. At 4 bits the outputs are even, and a lookup gets bytes."""
    blocks = quantised_weights.in_blocks(e.stage.quantised[weight])
    assert blocks.scales is not None
    (rows, columns), nibbles = blocks.shape, blocks.format.bits == 4
    rows += nibbles and rows % 2
    dtype, width = quantised_weights.dtype_of(blocks), rows
    if lookup and nibbles:
        dtype, width = ir.DataType.UINT8, rows // 2
    quants = quantised_weights.lazily(
        lambda: quantised_weights.packed(QuantisedWeight(blocks.precision, blocks.quants.T, group=rows)),
        dtype,
        [columns, width],
    )
    scales = np.ascontiguousarray(np.pad(blocks.scales, ((0, rows - len(blocks.scales)), (0, 0))).T)
    return (
        e.initializer(f"{weight.name}.{dtype.name}", quants),
        e.initializer(f"{weight.name}.block_scales", ir.Tensor(scales)),
    )


def lookup(integer_rows: Rule) -> Rule:
    """The rule for a Gather, which widens only the rows that it picks."""

    def gather(e: Expansion, node: ir.Node) -> ir.Value | None:
        if not quantised_weights.looks_up_rows(e, node):
            return None
        table, indices = operands(node, 2)
        if quantised_weights.is_integer(e, table):
            return integer_rows(e, node)
        return quantised_weights.as_float(e, e.op("Gather", quantised_weights.halves(e, table), indices))

    return gather


def _integer_rows(e: Expansion, node: ir.Node) -> ir.Value:
    table, indices = operands(node, 2)
    (quants, scales), width = _blocks(e, table, lookup=True), int(dims_of(table)[1])
    if quants.dtype == ir.DataType.INT8:
        picked = quantised_weights.as_float(e, e.op("Gather", quants, indices, axis=1))
    else:
        picked = _nibbles(e, quants, indices)
    steps = quantised_weights.as_float(e, e.op("Gather", scales, indices, axis=1))
    rows = e.op("Mul", picked, e.op("Gather", steps, e.constant(np.arange(width) // GROUP), axis=0))
    return e.op("Transpose", rows, perm=[*range(1, len(dims_of(node.outputs[0]))), 0])


def _nibbles(e: Expansion, pairs: ir.Value, indices: ir.Value) -> ir.Value:
    """Each byte's two signed integers come from a table, since NPUs shift no bits."""
    signed = (np.arange(256) >> np.array([[0], [4]]) & 15 ^ 8) - 8
    indices = e.op("Cast", indices, to=int(ir.DataType.INT32))
    pair = e.op("Div", indices, e.constant(2, np.int32))
    side = e.op("Sub", indices, e.op("Add", pair, pair))
    byte = e.op("Cast", e.op("Gather", pairs, pair, axis=1), to=int(ir.DataType.INT32))
    entry = e.op("Add", byte, e.op("Mul", side, e.constant(256, np.int32)))
    return e.op("Gather", e.constant(signed.reshape(-1), np.float32), entry)


def _attention(e: Expansion, node: ir.Node) -> ir.Value:
    *parts, bias = operands(node, 4)
    heads, scale = node.attributes["heads"].as_int(), node.attributes.get_float("scale")
    q, k, v = (e.split_heads(part, heads, int(dims_of(part)[2]) // heads) for part in parts)
    q = e.op("Mul", q, e.constant(scale, np.float32))
    scores = e.op("MatMul", q, e.op("Transpose", k, perm=[0, 1, 3, 2]))
    weights = e.op("Softmax", scores if bias is None else e.op("Add", scores, bias), axis=-1)
    return e.merge_heads(e.op("MatMul", weights, v))


RULES: dict[str, Rule] = {
    **plain_onnx.RULES,
    "Linear": _linear,
    "Gather": lookup(_integer_rows),
    "Conv": convolution,
    "Attention": _attention,
    "RMSNormalization": rms_norm,
}
# For a provider that may run a convolution between quantisers on integers. CUDA's cannot.
INTEGER_RULES: dict[str, Rule] = {
    "Conv": lambda e, node: integers.onnx_convolution(e, node, sums=False) or convolution(e, node)
}
