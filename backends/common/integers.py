"""Matmuls of integer activations and per-channel int8 weights, in the forms that engines run on integers."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qplan.backends.common import quantised_weights
from qplan.backends.common.expansion import Expansion, operands
from qplan.data.stage import dims_of
from qplan.data.weights import ROW_QUANT_RANGE

_LARGEST_BIAS = 2**30  # in steps of the accumulator; the products get the other half of its range


@dataclass(frozen=True)
class IntegerMatmul:
    source: ir.Node  # the DequantizeLinear that gives its input
    quants: np.ndarray  # int8, in the weight's shape
    scales: np.ndarray  # float32 [outputs], all positive
    steps: np.ndarray  # float32 [outputs]: what one unit of the accumulator stands for


def integer_matmul(e: Expansion, node: ir.Node) -> IntegerMatmul | None:
    """None unless both operands of this Conv or Linear are integers."""
    x, weight, bias = operands(node, 3)
    source, form = x.producer(), e.stage.quantised.get(weight)
    if source is None or source.op_type != "DequantizeLinear":
        return None
    if form is None or form.precision != "int8" or form.scales is None or form.scales.shape[1] > 1:
        return None
    if np.abs(form.quants).max() > ROW_QUANT_RANGE[1]:  # a row of one short group
        return None
    step, scales = _numbers(source.inputs[1]), form.scales[:, 0].astype(np.float32)
    # Engines add the bias in the accumulator's units, so a row that is nearly dead needs a coarser scale.
    known = 0 if bias is None or bias.const_value is None else np.abs(_numbers(bias))
    positive = np.maximum(np.abs(scales), known / (step * _LARGEST_BIAS))
    positive = np.where(positive > 0, positive, 1).astype(np.float32)
    quants = np.rint(form.quants * (scales / positive)[:, None]).astype(np.int8)
    return IntegerMatmul(
        source, quants.reshape([int(dim) for dim in dims_of(weight)]), positive, positive * step
    )


def onnx_convolution(e: Expansion, node: ir.Node, sums: bool = True) -> ir.Value | None:
    """ONNX Runtime makes a QLinearConv of one whose result is quantised.

    Any other is a ConvInteger or, without `sums`, stays in floats.
    """
    if (matmul := integer_matmul(e, node)) is None:
        return None
    x, weight, bias = operands(node, 3)
    name, (quantiser, clamps) = node.outputs[0].name, _quantiser_after(node)
    if quantiser is None or (bias is not None and bias.const_value is None):
        if not sums:
            return None
        # Unsigned weights, since the session's guard against saturation does not cover this operator.
        quants = e.initializer(f"{weight.name}.{name}", ir.Tensor(matmul.quants.view(np.uint8) ^ 128))
        integers, _, zero = operands(matmul.source, 3)
        total = e.op("ConvInteger", integers, quants, zero, e.constant(128, np.uint8), **node.attributes)
        channels = [-1] + [1] * (matmul.quants.ndim - 2)
        y = e.op(
            "Mul",
            quantised_weights.as_float(e, total),
            e.constant(matmul.steps.reshape(channels), np.float32),
        )
        return y if bias is None else e.op("Add", y, e.op("Reshape", bias, e.constant(channels)))

    def dequantised(part: str, quants: np.ndarray, scales: np.ndarray) -> ir.Value:
        stored = e.initializer(f"{weight.name}.{name}.{part}", ir.Tensor(quants))
        zeros = e.constant(np.zeros(len(scales)), quants.dtype.type)
        return e.op("DequantizeLinear", stored, e.constant(scales, np.float32), zeros, axis=0)

    if bias is not None:
        bias = dequantised("bias", np.rint(_numbers(bias) / matmul.steps).astype(np.int32), matmul.steps)
    y = e.op("Conv", x, dequantised("codes", matmul.quants, matmul.scales), bias, **node.attributes)
    if clamps:  # rounding before a clamp as well as after it changes nothing
        params = quantiser.inputs[1:]
        y = e.op("DequantizeLinear", e.op("QuantizeLinear", y, *params), *params)
    return y


def openvino_matmul(e: Expansion, node: ir.Node) -> ir.Value | None:
    if (matmul := integer_matmul(e, node)) is None:
        return None
    x, weight, *bias = node.inputs
    assert weight is not None
    quants = e.initializer(f"{weight.name}.{node.outputs[0].name}", ir.Tensor(matmul.quants))
    scales = matmul.scales.reshape([-1] + [1] * (matmul.quants.ndim - 1))
    scaled = e.op("Mul", quantised_weights.as_float(e, quants), e.constant(scales, np.float32))
    return e.op(f"{node.domain}.{node.op_type}", x, scaled, *bias, **node.attributes)


def _quantiser_after(node: ir.Node) -> tuple[ir.Node | None, bool]:
    """The QuantizeLinear that alone reads the result, and whether a clamp between them cuts its range."""
    reader, bounds = _only_reader(node), [-np.inf, np.inf]
    if reader is not None and reader.op_type == "Activation" and reader.attributes["kind"].value == "relu":
        reader, bounds[0] = _only_reader(reader), 0
    elif reader is not None and reader.op_type == "Clip":
        for index, bound in enumerate(reader.inputs[1:]):
            if bound is not None and bound.const_value is None:
                return None, False
            bounds[index] = bounds[index] if bound is None else float(_numbers(bound))
        reader = _only_reader(reader)
    if reader is None or reader.op_type != "QuantizeLinear":
        return None, False
    step, zero = (float(_numbers(value)) for value in reader.inputs[1:])
    return reader, bounds[0] > -zero * step or bounds[1] < (255 - zero) * step


def _only_reader(node: ir.Node) -> ir.Node | None:
    readers = node.outputs[0].consumers()
    return readers[0] if len(readers) == 1 else None


def _numbers(value: ir.Value | None) -> np.ndarray:
    assert value is not None
    assert value.const_value is not None, value.name
    return value.const_value.numpy().squeeze()
