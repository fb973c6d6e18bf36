"""Quantised weights in ONNX: their stored tensors, and the operators that widen them."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from qplan.backends.common.expansion import Expansion
from qplan.data.formats import GROUP
from qplan.data.stage import dims_of
from qplan.data.weights import QuantisedWeight


def in_blocks(quantised: QuantisedWeight) -> QuantisedWeight:
    """The same integer matrix with a scale for every GROUP columns."""
    assert quantised.scales is not None
    if quantised.group == GROUP:
        return quantised
    starts = np.arange(0, quantised.shape[1], GROUP)
    assert quantised.scales.shape[1] == 1 or quantised.group % GROUP == 0
    return QuantisedWeight(
        quantised.precision, quantised.values, quantised.scales[:, starts // quantised.group]
    )


def dtype_of(quantised: QuantisedWeight) -> ir.DataType:
    """Of an integer matrix's values."""
    return ir.DataType[f"INT{quantised.format.bits}"]


def padded_columns(quantised: QuantisedWeight) -> int:
    """A short last group is filled up with zeros."""
    return quantised.shape[1] + -quantised.shape[1] % quantised.group


def packed(quantised: QuantisedWeight, offset: int = 0) -> np.ndarray:
    """The bytes of the padded integers plus `offset`. Of two 4-bit integers, the first takes the low half."""
    quants = np.pad(quantised.quants, ((0, 0), (0, padded_columns(quantised) - quantised.shape[1])))
    flat = quants.reshape(-1).view(np.uint8)
    flat += np.uint8(offset)
    if quantised.format.bits == 8:
        return flat
    assert quantised.format.bits == 4, f"{quantised.precision} has no layout here"
    flat = np.append(flat, np.uint8(0)) if len(flat) % 2 else flat
    return (flat[::2] & 15) | (flat[1::2] << 4)


def lazily(compute: Callable[[], np.ndarray], dtype: ir.DataType, shape: list[int]) -> ir.LazyTensor:
    """Computed only while it is being written, so that a stage's repacked weights never all exist at once."""

    def tensor() -> ir.TensorProtocol:
        if dtype.bitwidth < 8:
            return ir.PackedTensor(compute(), dtype, shape=shape)
        return ir.Tensor(compute().view(dtype.numpy()).reshape(shape))

    return ir.LazyTensor(tensor, dtype, ir.Shape(shape))


def as_float(e: Expansion, value: ir.Value) -> ir.Value:
    return e.op("Cast", value, to=int(ir.DataType.FLOAT))


def as_half(e: Expansion, value: ir.Value) -> ir.Value:
    return e.op("Cast", value, to=int(ir.DataType.FLOAT16))


def is_integer(e: Expansion, weight: ir.Value) -> bool:
    return weight in e.stage.quantised and e.stage.quantised[weight].format.integer


def halves(e: Expansion, weight: ir.Value) -> ir.Value:
    """A weight of 16-bit floats, in its own shape."""
    form, shape = e.stage.quantised[weight], [int(dim) for dim in dims_of(weight)]
    dtype = ir.DataType[form.format.float_type.upper()]
    return e.initializer(f"{weight.name}.halves", lazily(lambda: form.quants, dtype, shape))


def matrix(e: Expansion, *weights: ir.Value, experts: int = 0) -> ir.Value:
    """Integer weights of one layout, stacked, as float32 [rows, padded columns].

    This is the form that OpenVINO keeps compressed. With `experts`, they are one more axis, ahead of those.
    """
    parts, name = [e.stage.quantised[weight] for weight in weights], "+".join(str(w.name) for w in weights)
    quantised, steps = parts[0], np.concatenate([part.scales for part in parts if part.scales is not None])
    rows, groups = steps.shape
    leading = [experts, rows // experts] if experts else [rows]
    outer = [*leading, groups] if groups > 1 else leading
    dtype = dtype_of(quantised)
    quants = e.initializer(
        f"{name}.codes",
        lazily(lambda: np.concatenate([*map(packed, parts)]), dtype, [*outer, quantised.group]),
    )
    scales = e.initializer(f"{name}.scales", ir.Tensor(steps.reshape(*outer, 1)))
    result = e.op("Mul", as_float(e, quants), as_float(e, scales))
    return e.op("Reshape", result, e.constant([*leading, groups * quantised.group])) if groups > 1 else result


def trimmed(e: Expansion, value: ir.Value, quantised: QuantisedWeight) -> ir.Value:
    """Drops the padding from the last axis."""
    columns = quantised.shape[1]
    if padded_columns(quantised) == columns:
        return value
    return e.op("Slice", value, *(e.constant([n]) for n in (0, columns, -1)))


def widened(e: Expansion, weight: ir.Value) -> ir.Value:
    """For any reader. An engine computes it once, on loading, unless it knows the pattern."""
    quantised = e.stage.quantised[weight]
    if not quantised.format.integer:
        return as_float(e, halves(e, weight))
    result = trimmed(e, matrix(e, weight), quantised)
    return result if len(dims_of(weight)) == 2 else e.op("Reshape", result, e.constant(dims_of(weight)))


def looks_up_rows(e: Expansion, gather: ir.Node) -> bool:
    table = gather.inputs[0]
    assert table is not None
    return table in e.stage.quantised and len(dims_of(table)) == 2 and not gather.attributes.get_int("axis")
