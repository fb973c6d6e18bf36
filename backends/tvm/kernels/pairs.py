"""Matmuls of 16-bit integers. x86 multiplies twice as many of those in an instruction as of floats.

A run of values shares a scale that brings its Euclidean length to a limit. By Cauchy and Schwarz, no sum of
products can then overflow int32, and over 256 values the integers are still finer than float16.
"""

import math
from collections.abc import Callable

from tvm import tirx

from qplan.backends.tvm.kernels.builder import Buffer, Expr, Kernel, cast, ceil_div, view
from qplan.backends.tvm.kernels.dots import as_words, pair_dot
from qplan.backends.tvm.kernels.functions import across_lanes
from qplan.backends.tvm.kernels.norm import ROWS_WORTH_THREADS, Norm, read_row
from qplan.backends.tvm.packing import LONGEST_WEIGHTS, run_length

_TINY = 1e-30  # keeps a sum of squares clear of zero, and of slow subnormals


def length_limit(other: float, count: int) -> float:
    """For a run of `count` integers that meets one of the length `other`. Rounding adds under sqrt(count)."""
    return min(32767.0, 2**31 / other - math.sqrt(count))


def round_run(
    k: Kernel, run: Buffer, start: Expr, count: Expr, limit: float, words: Buffer, to: Expr
) -> Expr:
    """Rounds whole vectors of floats, two integers to a word. Returns their scale, which keeps a NaN."""
    lanes, squares = k.isa.lanes, k.local(k.isa.lanes)
    squares.store(0, k.vector(_TINY))
    with k.loop(0, count // lanes) as step:
        values = k.let(run.load(start + step * lanes, lanes))
        squares.store(0, values * values + squares.load(0, lanes))
    scale = k.let(tirx.sqrt(across_lanes("fadd", squares.load(0, lanes))) * (1 / limit))
    factor = k.let(1.0 / scale)
    with k.loop(0, count // lanes) as step:
        quants = cast(tirx.nearbyint(run.load(start + step * lanes, lanes) * factor), "int32")
        words.store(to + step * (lanes // 2), as_words(quants, 2))
    return scale


def round_rows(k: Kernel, x: Buffer, how: Norm | None) -> Buffer:
    """Returns [rows, runs, record]. A record is a run's words, and then its float32 scale."""
    rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    length = run_length(width)
    runs, size = ceil_div(width, length), length // 2 + 1
    records, limit = k.workspace(rows, runs, size, dtype="int32"), length_limit(LONGEST_WEIGHTS, length)

    def round_row(row: Expr) -> None:
        values, run = read_row(k, x, k.let(row * width), width, how), k.local(length)

        def write(number: Expr, count: int) -> None:
            for offset in range(count - count % k.isa.lanes, length, k.isa.lanes):
                run.store(offset, k.vector(0.0))
            k.spans(count, lambda offset, span: run.store(offset, values(number * length + offset, span)))
            record = k.let((row * runs + number) * size)
            records.store(
                record + size - 1, view(round_run(k, run, 0, length, limit, records, record), "int32")
            )

        with k.loop(0, width // length) as number:
            write(number, length)
        if width % length:
            write(width // length, width % length)

    k.each(rows, ROWS_WORTH_THREADS, round_row)
    return records


def pair_tile(
    k: Kernel,
    rows: int,
    records: Buffer,
    record_of: Callable[[int, Expr], Expr],
    weights: Callable[[Expr, Expr], list[Expr]],
    unroll: int,
    scales: Callable[[int], Expr],
) -> Buffer:
    """As `Kernel.tile`: the records `record_of(row, run)` by `weights(run, word)`, times `scales(column)`."""
    lanes, panel, (_, runs, size), dot = k.isa.lanes, k.isa.panel, records.shape, pair_dot(k.isa)
    assert dot is not None
    totals = k.zeros(rows * panel // lanes)
    with k.loop(0, runs) as run:
        starts = [k.let(record_of(row, run) * size) for row in range(rows)]
        sums = k.tile(
            rows,
            panel // lanes,
            [size - 1],
            lambda row, word: records.load(starts[row] + word),
            lambda word: weights(run, word),
            unroll,
            dot.add,
        )
        for row, start in enumerate(starts):
            factor = k.let(k.vector(view(records.load(start + size - 1), "float32")))
            for offset in range(row * panel, (row + 1) * panel, lanes):
                totals.store(offset, sums.floats(offset, lanes) * factor + totals.load(offset, lanes))
    for offset in range(0, rows * panel, lanes):
        totals.store(offset, totals.load(offset, lanes) * scales(offset % panel))
    return totals


def weight_at(packed: Buffer, scales: Buffer, width: int, row: Expr, column: Expr) -> Expr:
    panel, length = packed.shape[-1], run_length(width)
    words = ceil_div(width, length) * length // 2
    word = packed.load(packed.unit(row // panel * words + column // 2) + row % panel)
    return cast(word << cast(16 - column % 2 * 16, "int32") >> 16, "float32") * scales.load(row)
