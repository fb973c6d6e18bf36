"""Layer norm and RMS norm, a row to a task."""

import math
from collections.abc import Callable

from tvm import tirx

from qplan.backends.tvm.kernels.builder import Buffer, Expr, Kernel
from qplan.backends.tvm.kernels.functions import across_lanes

_ROWS_WORTH_THREADS = 16


def norm(
    k: Kernel,
    x: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    out: Buffer,
    dims: int,
    epsilon: float,
    centred: bool,
) -> None:
    width, lanes = math.prod(x.shape[-dims:]), k.isa.lanes

    def mean(term: Callable[[Expr, int], Expr]) -> Expr:
        sums = {span: k.local(span) for span in (lanes, 1)}
        sums[lanes].store(0, k.vector(0.0))
        sums[1].store(0, tirx.const(0.0, "float32"))
        k.spans(
            width, lambda offset, span: sums[span].store(0, sums[span].load(0, span) + term(offset, span))
        )
        return k.let((across_lanes("fadd", sums[lanes].load(0, lanes)) + sums[1].load(0)) / float(width))

    def normalise(row: Expr) -> None:
        centre = mean(lambda offset, span: x.load(row * width + offset, span)) if centred else None

        def deviation(offset: Expr, span: int) -> Expr:
            value = x.load(row * width + offset, span)
            return value if centre is None else k.let(value - centre)

        def square(offset: Expr, span: int) -> Expr:
            value = deviation(offset, span)
            return value * value

        factor = k.let(1.0 / tirx.sqrt(mean(square) + epsilon))

        def write(offset: Expr, span: int) -> None:
            value = deviation(offset, span) * factor * weight.load(offset, span)
            out.store(row * width + offset, value if bias is None else value + bias.load(offset, span))

        k.spans(width, write)

    k.each(math.prod(x.shape[:-dims]), _ROWS_WORTH_THREADS, normalise)
