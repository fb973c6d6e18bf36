"""Layer norm and RMS norm, a row at a time: as a kernel, or as the first step of a matmul."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tvm import tirx

from qplan.backends.tvm.kernels.builder import Buffer, Expr, Kernel
from qplan.backends.tvm.kernels.functions import across_lanes

ROWS_WORTH_THREADS = 16
_CHAINS = 4  # vectors summed side by side, to hide an addition's latency
Row = Callable[[Expr, int], Expr]  # (offset, lanes)


class Norm(NamedTuple):
    weight: Any
    bias: Any
    epsilon: float
    centred: bool


def norm(k: Kernel, x: Buffer, how: Norm, dims: int, out: Buffer) -> None:
    width = math.prod(x.shape[-dims:])

    def write(row: Expr) -> None:
        values = read_row(k, x, row * width, width, how)
        k.spans(width, lambda offset, span: out.store(row * width + offset, values(offset, span)))

    k.each(math.prod(x.shape[:-dims]), ROWS_WORTH_THREADS, write)


def read_row(k: Kernel, x: Buffer, start: Expr, width: int, how: Norm | None) -> Row:
    if how is None:
        return lambda offset, span: x.load(start + offset, span)
    lanes = k.isa.lanes * _CHAINS

    def mean(term: Row) -> Expr:
        sums = {span: k.local(span) for span in (lanes, 1)}
        sums[lanes].store(0, tirx.Broadcast(tirx.const(0.0, "float32"), lanes))
        sums[1].store(0, tirx.const(0.0, "float32"))
        k.spans(
            width,
            lambda offset, span: sums[span].store(0, sums[span].load(0, span) + term(offset, span)),
            _CHAINS,
        )
        return k.let((across_lanes("fadd", sums[lanes].load(0, lanes)) + sums[1].load(0)) / float(width))

    centre = None
    if how.centred:  # from the first value, so that a large mean costs no digits
        first = k.let(x.load(start))
        centre = k.let(mean(lambda offset, span: x.load(start + offset, span) - first) + first)

    def deviation(offset: Expr, span: int) -> Expr:
        value = x.load(start + offset, span)
        return value if centre is None else k.let(value - centre)

    def square(offset: Expr, span: int) -> Expr:
        value = deviation(offset, span)
        return value * value

    factor = k.let(1.0 / tirx.sqrt(mean(square) + how.epsilon))

    def normalised(offset: Expr, span: int) -> Expr:
        value = deviation(offset, span) * factor * how.weight.load(offset, span)
        return value if how.bias is None else value + how.bias.load(offset, span)

    return normalised
