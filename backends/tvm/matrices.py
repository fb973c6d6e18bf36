"""Gives a kernel a weight in the layout that it reads."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from tvm import relax

from qplan.backends.common import weights
from qplan.backends.tvm.function import Function
from qplan.backends.tvm.kernels import floats, halves, integers, rotated
from qplan.backends.tvm.kernels.dots import dot_for, pair_dot
from qplan.backends.tvm.kernels.matmul import Matrix
from qplan.backends.tvm.packing import Layout, by_panel, pack_integers, pack_pairs, pair_scales
from qplan.data.formats import GROUP
from qplan.data.stage import EXPERTS, StageGraph, dims_of
from qplan.data.weights import Deferred, QuantisedWeight

# For products in 16 bits, of fp16 or bf16 weights: the layout, the rows' scales, and the packing.
_PAIRS = Layout("fp16", 2), pair_scales, pack_pairs
_HALVES = halves.LAYOUT, halves.row_scales, halves.pack


def matrix(f: Function, weight: Any, bias: ir.Value | None = None, experts: int = 1) -> Matrix:
    """[N, K], or a filter [N, C, *window] read with its channels last. Each expert gets whole panels."""
    quantised, panel, (rows, channels, *window) = f.stage.quantised.get(weight), f.isa.panel, _sizes(weight)
    taps, bias = math.prod(window), None if bias is None else f.get(bias)
    values = weight.const_value.numpy
    if extra := -(rows // experts) % panel if experts > 1 else 0:
        rows += experts * extra
        values, quantised = _padded_experts(weight, quantised, experts, extra)

    def channels_last(array: np.ndarray) -> np.ndarray:
        return array.reshape(rows, channels, taps).swapaxes(1, 2).reshape(rows, -1)

    if quantised and quantised.scales is None and _has_16_bit_products(f, weight):
        layout, scales_of, pack = _HALVES if f.isa.halves else _PAIRS
        scales = functools.cache(lambda: scales_of(quantised.quants, panel))
        packed = f.weight((weight, layout), lambda: pack(quantised.quants, scales(), panel))
        return Matrix(packed, layout, bias, scales=f.weight((weight, "scales"), scales))
    if quantised is None or quantised.scales is None:
        read = values if quantised is None else lambda: quantised.quants
        layout = Layout("fp32" if quantised is None else quantised.precision)
        packed = f.weight(
            (weight, layout), lambda: floats.pack(channels_last(read()), layout, panel, channels)
        )
        return Matrix(packed, layout, bias)
    # TVM folds constants on a generic CPU, which lacks the shuffle that a lookup table needs.
    stored = functools.partial(f.weight, inline=not quantised.format.levels)
    deal = functools.partial(pack_integers, panel=panel, streams=f.isa.streams)
    if quantised.rotated:
        dot, steps = dot_for(f.isa, quantised.precision, rotated=True), quantised.scales
        layout = Layout(quantised.precision, dot.depth, dot.unsigned, quantised.group)
        packed = stored((weight, layout), lambda: deal(quantised, layout))
        return Matrix(
            packed, layout, bias, scales=f.weight((weight, "scales"), lambda: by_panel(steps, panel))
        )
    if taps == 1 or (quantised.scales.shape[1] == 1 and channels % GROUP == 0):
        dot = dot_for(f.isa, quantised.precision)
        layout = Layout(quantised.precision, dot.depth, dot.unsigned)
        packed = stored(
            (weight, layout),
            lambda: deal(replace(quantised, values=channels_last(quantised.quants)), layout),
        )
        return Matrix(packed, layout, bias)
    # Its groups run across the window, where a pixel's do not. It is widened for the length of each call.
    layout = Layout(quantised.precision)
    packed = stored((weight, "across"), lambda: deal(quantised, layout))
    shape = [1, -(-rows // panel) * channels * taps, panel]
    return Matrix(f.call(integers.widen, shape, packed, layout, channels * taps, taps), Layout("fp32"), bias)


def rows_of(f: Function, table: ir.Value, ids: Any, shape: list[Any]) -> Any:
    found = matrix(f, table)
    kernels = rotated if found.layout.run else integers if found.layout.integer else floats
    return f.call(kernels.lookup, shape, found.packed, found.layout, found.scales, _sizes(table)[0], ids)


def widen_for(f: Function, node: ir.Node) -> None:
    """Lets an operator with no kernel of its own read quantised weights, which the bundle stores as such."""
    for weight in node.inputs:
        if weight not in f.stage.quantised or weight in f.values:
            continue
        assert weight is not None
        rows, channels, *window = sizes = _sizes(weight)
        if 4 * math.prod(sizes) > weights.INLINE_BYTES:
            flat = rows_of(f, weight, relax.const(np.arange(rows)), [rows, math.prod(sizes[1:])])
            last = f.emit(relax.op.reshape(flat, [rows, *window, channels]))
            f.values[weight] = f.emit(
                relax.op.permute_dims(last, [0, len(sizes) - 1, *range(1, len(sizes) - 1)])
            )


def is_multiplied(weight: ir.Value) -> bool:
    return any(use.node.op_type in ("Linear", *EXPERTS) and use.idx == 1 for use in weight.uses())


def uses_amx(stage: StageGraph) -> bool:
    return not stage.exact and any(form.rotated or form.scales is None for form in stage.quantised.values())


def _has_16_bit_products(f: Function, weight: ir.Value) -> bool:
    """They round the input, so only weights that the user asked to have in 16 bits get them."""
    quicker = f.isa.halves or pair_dot(f.isa) is not None
    return (
        quicker and not f.stage.exact and is_multiplied(weight) and not f.stage.quantised[weight].has_outliers
    )


def _padded_experts(
    weight: Any, form: QuantisedWeight | None, experts: int, extra: int
) -> tuple[Callable[[], np.ndarray], QuantisedWeight | None]:
    """Its floats and its quantised form, with `extra` rows of zeros behind each expert's."""

    def padded(stacked: np.ndarray) -> np.ndarray:
        by_expert = stacked.reshape(experts, -1, stacked.shape[1])
        return np.pad(by_expert, ((0, 0), (0, extra), (0, 0))).reshape(-1, stacked.shape[1])

    def read() -> np.ndarray:
        return padded(weight.const_value.numpy() if form is None else form.quants)

    if form is None:
        return read, None
    values = Deferred((form.shape[0] + experts * extra, form.shape[1]), read)
    return read, replace(form, values=values, scales=None if form.scales is None else padded(form.scales))


def _sizes(weight: ir.Value) -> list[int]:
    return [int(size) for size in dims_of(weight)]
