"""Attention over one segment of the keys, and the merging of segments.

Segments start at fixed positions and merge in order. A token's result is then the same to the last bit
however the work is shared out: alone, in a batch, in a prefill, or as part of a draft.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import product

from tvm import tirx

from qplan.backends.tvm.kernels.builder import Buffer, Expr, Kernel, ceil_div, index
from qplan.backends.tvm.kernels.functions import across_lanes, exp
from qplan.backends.tvm.kernels.memory import Memory
from qplan.backends.tvm.kernels.norm import Row

SEGMENT = 128  # keys; their scores stay in the L1 cache
_FLOOR = (
    -3e38
)  # the top score of a row that sees none of the segment: finite, so that it weighs exactly nothing

Visible = Callable[[Expr], tuple[Expr, Expr]]  # the keys that a row sees; the bounds never fall as it rises
Adjust = Callable[[Expr, Expr, Expr], Expr]  # (row, key, scores from that key on)


def part_size(memory: Memory) -> int:
    """A part is one row's weighted values over one segment, then its top score and the sum of its weights."""
    return memory.values.shape[3] + memory.k.isa.lanes


def segments(visible: Visible, rows: int) -> tuple[Expr, Expr]:
    return visible(0)[0] // SEGMENT, ceil_div(visible(rows - 1)[1], SEGMENT)


def attend(
    memory: Memory,
    stream: Expr,
    segment: Expr,
    queries: Buffer,
    visible: Visible,
    adjust: Adjust | None,
    parts: Buffer,
    base: Expr,
) -> None:
    """Writes a part for each row of `queries`, from `base` on.

    Only rows that were written are read from the values, so what else a slot holds cannot reach the result.
    """
    k, (_, _, _, size, panel), padded = memory.k, memory.keys.shape, memory.values.shape[3]
    rows, part, origin = queries.shape[0] // size, part_size(memory), k.let(segment * SEGMENT)

    def inside(position: Expr) -> Expr:
        return k.let(tirx.min(tirx.max(position - origin, index(0)), index(SEGMENT)))

    start, stop = inside(visible(0)[0]), inside(visible(rows - 1)[1])
    span, scores = k.let(ceil_div(stop, panel) * panel), k.local(rows * SEGMENT)
    _score(memory, stream, origin, start, stop, queries, scores)
    with k.loop(0, rows) as row:
        line, (first, last) = k.let(row * SEGMENT), map(inside, visible(row))
        if adjust:

            def change(key: Expr, count: int) -> None:
                at = line + first + key
                scores.store(at, adjust(row, origin + first + key, scores.load(at, count)))

            k.spans(last - first, change)
        for hidden in ((0, first), (last, span)):
            with k.loop(*hidden) as key:
                scores.store(line + key, tirx.const(-math.inf, "float32"))
        top, total = _exponentiate(memory, stream, origin, scores, line, span)
        parts.store(base + row * part + padded, top)
        parts.store(base + row * part + padded + 1, total)
    _weigh(memory, stream, origin, start, stop, scores, parts, base)


def merge(memory: Memory, parts: Buffer, base: Expr, pitch: int, first: Expr, stop: Expr) -> Row:
    """One row's result, from its parts at `base + segment * pitch`."""
    k, lanes, padded = memory.k, memory.k.isa.lanes, memory.values.shape[3]
    top, total, sums = k.local(1), k.local(1), k.zeros(padded // lanes)
    top.store(0, tirx.const(_FLOOR, "float32"))
    total.store(0, tirx.const(0.0, "float32"))
    with k.loop(first, stop) as segment:
        top.store(0, tirx.max(top.load(0), parts.load(base + segment * pitch + padded)))
    with k.loop(first, stop) as segment:
        part = k.let(base + segment * pitch)
        weight = k.let(exp(parts.load(part + padded) - top.load(0)))
        total.store(0, parts.load(part + padded + 1) * weight + total.load(0))
        for d in range(0, padded, lanes):
            sums.store(d, parts.load(part + d, lanes) * k.vector(weight) + sums.load(d, lanes))
    share = k.let(1.0 / total.load(0))
    return lambda d, span: sums.load(d, span) * share


def _score(
    memory: Memory, stream: Expr, origin: Expr, start: Expr, stop: Expr, queries: Buffer, scores: Buffer
) -> None:
    k, lanes, (_, _, blocks, size, panel) = memory.k, memory.k.isa.lanes, memory.keys.shape
    rows, (_, _, capacity, padded) = queries.shape[0] // size, memory.values.shape
    values_start = k.let((stream * capacity + origin + start) * padded)
    values_size = k.let((stop - start) * padded)
    width = 2 * panel if _decoding(k, rows) else panel  # keys in a tile
    columns = range(0, width, lanes)
    with k.loop(start // width, ceil_div(stop, width)) as tile:
        base = k.let((stream * blocks * panel + origin + tile * width) * size)

        def keys(d: Expr) -> list[Expr]:
            if _decoding(k, rows):
                memory.values.gather(
                    values_start, values_size, ((tile - start // width) * size + d) * width, width
                )
            offsets = [(column // panel * size + d) * panel + column % panel for column in columns]
            return [memory.keys.floats(base + offset, lanes) for offset in offsets]

        sums = k.tile(rows, len(columns), [size], lambda row, d: queries.load(row * size + d), keys)
        for position, (row, column) in enumerate(product(range(rows), columns)):
            key = tile * width + column
            scaled = memory.scaled(stream, 0, origin + key, sums.load(position * lanes, lanes))
            scores.store(row * SEGMENT + key, scaled)


def _exponentiate(
    memory: Memory, stream: Expr, origin: Expr, scores: Buffer, line: Expr, count: Expr
) -> tuple[Expr, Expr]:
    """Turns each score into its value's weight. Returns the top score, and the sum of exp(score - top)."""
    k, lanes = memory.k, memory.k.isa.lanes
    largest, total = k.local(lanes), k.zeros(1)
    largest.store(0, k.vector(_FLOOR))
    with k.loop(0, count // lanes) as step:
        largest.store(0, tirx.max(largest.load(0, lanes), scores.load(line + step * lanes, lanes)))
    top = k.let(across_lanes("fmax", largest.load(0, lanes)))
    with k.loop(0, count // lanes) as step:
        weight = k.let(exp(scores.load(line + step * lanes, lanes) - top))
        scores.store(line + step * lanes, memory.scaled(stream, 1, origin + step * lanes, weight))
        total.store(0, total.load(0, lanes) + weight)
    return top, across_lanes("fadd", total.load(0, lanes))


def _weigh(
    memory: Memory,
    stream: Expr,
    origin: Expr,
    start: Expr,
    stop: Expr,
    scores: Buffer,
    parts: Buffer,
    base: Expr,
) -> None:
    k, lanes, (_, _, capacity, padded) = memory.k, memory.k.isa.lanes, memory.values.shape
    rows, part = scores.shape[0] // SEGMENT, part_size(memory)
    first, size = k.let((stream * capacity + origin + start) * padded), memory.keys.shape[3]
    next_keys = k.let((stream * capacity + origin + SEGMENT) * size)

    def weight(row: int, key: Expr) -> Expr:
        return scores.load(row * SEGMENT + start + key)

    def values(columns: range, key: Expr) -> list[Expr]:
        if _decoding(k, rows):
            count = len(columns) * lanes
            memory.keys.gather(next_keys, SEGMENT * size, SEGMENT * columns[0] + key * count, count)
        return [memory.values.floats(first + key * padded + column, lanes) for column in columns]

    width = k.isa.tile_rows // rows * k.isa.panel  # few rows leave registers for more columns
    for left in range(0, padded, width):
        columns = range(left, min(left + width, padded), lanes)
        sums = k.tile(rows, len(columns), [stop - start], weight, partial(values, columns))
        for position, (row, column) in enumerate(product(range(rows), columns)):
            parts.store(base + row * part + column, sums.load(position * lanes, lanes))


def _decoding(k: Kernel, rows: int) -> bool:
    """With so few rows, the wait is for memory, so each step fetches what the next one reads."""
    return 2 * rows <= k.isa.tile_rows
