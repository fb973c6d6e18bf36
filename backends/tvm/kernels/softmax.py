"""Attention over one segment of the keys, and the merging of segments.

Segments start at fixed positions and merge in order. A token's result is then the same to the last bit
however the work is shared out: alone, in a batch, in a prefill, or as part of a draft.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
from tvm import tirx

from qplan.backends.tvm.kernels.builder import Buffer, Expr, Kernel, ceil_div, index
from qplan.backends.tvm.kernels.functions import across_lanes, exp
from qplan.backends.tvm.kernels.memory import CacheLayout, Rows
from qplan.backends.tvm.kernels.norm import Row
from qplan.runtime.format.state import RING_BLOCK

SEGMENT = RING_BLOCK  # keys; their scores stay in the L1 cache, and a ring never wraps inside one
# The top score of a row that sees none of the segment: finite, so that it weighs exactly nothing.
# It is also the least score, which a mask may give to a whole row.
_FLOOR = float(np.finfo(np.float32).min)

Visible = Callable[[Expr], tuple[Expr, Expr]]  # the keys that a row sees; the bounds never fall as it rises
Adjust = Callable[[Expr, Expr, Expr], Expr]  # (row, key, scores from that key on)


def part_size(memory: CacheLayout) -> int:
    """A part is one row's weighted values over one segment, then its top score and the sum of its weights."""
    return memory.value_size + memory.k.isa.lanes


def segments(visible: Visible, rows: int) -> tuple[Expr, Expr]:
    return visible(0)[0] // SEGMENT, ceil_div(visible(rows - 1)[1], SEGMENT)


def attend(
    memory: CacheLayout,
    stream: Expr,
    segment: Expr,
    queries: Rows,
    visible: Visible,
    adjust: Adjust | None,
    parts: Buffer,
    base: Expr,
) -> None:
    """Writes a part for each row of `queries`, from `base` on.

    What else a slot holds cannot reach the result: floats there are not read, and integers weigh zero.
    """
    k, panel, padded = memory.k, memory.k.isa.panel, memory.value_size
    rows, part, origin = queries.height, part_size(memory), k.let(segment * SEGMENT)

    def inside(position: Expr) -> Expr:
        return k.let(tirx.min(tirx.max(position - origin, index(0)), index(SEGMENT)))

    start, stop = inside(visible(0)[0]), inside(visible(rows - 1)[1])
    span, scores = k.let(ceil_div(stop, panel) * panel), k.local(rows * SEGMENT)
    stored = memory.row(origin)
    _score(memory, stream, stored, start, stop, queries, scores)
    if _decoding(k, rows):
        memory.fetch_scales(stream, memory.following(stored, SEGMENT), SEGMENT)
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
        parts.store(base + row * part + padded, _top(k, scores, line, span))
    with k.loop(0, rows) as row:  # a loop of its own, so that the rows' long chains overlap
        top = k.let(parts.load(base + row * part + padded))
        total = _exponentiate(memory, stream, stored, scores, k.let(row * SEGMENT), span, top)
        parts.store(base + row * part + padded + 1, total)
    _weigh(memory, stream, stored, start, stop, memory.rows(scores, SEGMENT, span), parts, base)


def merge(
    memory: CacheLayout, parts: Buffer, base: Expr, pitch: int, first: Expr, stop: Expr, sink: Expr | None
) -> Row:
    """One row's result, from its parts at `base + segment * pitch`. A `sink` is a score with no value."""
    k, lanes, padded = memory.k, memory.k.isa.lanes, memory.value_size
    top, total, sums = k.local(1), k.local(1), k.zeros(padded // lanes)
    top.store(0, tirx.const(_FLOOR, "float32") if sink is None else sink)
    with k.loop(first, stop) as segment:
        top.store(0, tirx.max(top.load(0), parts.load(base + segment * pitch + padded)))
    total.store(0, tirx.const(0.0, "float32") if sink is None else exp(sink - top.load(0)))
    with k.loop(first, stop) as segment:
        part = k.let(base + segment * pitch)
        weight = k.let(exp(parts.load(part + padded) - top.load(0)))
        total.store(0, parts.load(part + padded + 1) * weight + total.load(0))
        for d in range(0, padded, lanes):
            sums.store(d, parts.load(part + d, lanes) * k.vector(weight) + sums.load(d, lanes))
    # The top score weighs 1, so only a row that is masked throughout has less. PyTorch gives it zeros.
    share = k.let(1.0 / tirx.Select(total.load(0) < 0.5, tirx.const(1.0, "float32"), total.load(0)))
    return lambda d, span: sums.load(d, span) * share


def _score(
    memory: CacheLayout, stream: Expr, origin: Expr, start: Expr, stop: Expr, queries: Rows, scores: Buffer
) -> None:
    k, lanes, panel, depth = memory.k, memory.k.isa.lanes, memory.k.isa.panel, memory.depth
    rows, size, first = queries.height, memory.key_size, k.let(stream * memory.capacity + origin)
    values_start = k.let((first + start) * memory.value_size)
    values_size = k.let((stop - start) * memory.value_size)
    width = 2 * panel if _decoding(k, rows) else panel  # keys in a tile
    columns = range(0, width, lanes)
    with k.loop(start // width, ceil_div(stop, width)) as tile:
        base = k.let((first + tile * width) * size)

        def keys(step: Expr) -> list[Expr]:
            if _decoding(k, rows):
                done = ((tile - start // width) * size + step * depth) * width
                memory.values.gather(values_start, values_size, done, width * depth)
            offsets = [(at // panel * size + step * depth) * panel + at % panel * depth for at in columns]
            return [memory.keys.load(base + offset, lanes * depth) for offset in offsets]

        sums = memory.matmul(queries, 0, size // depth, len(columns), keys)
        for position, (row, column) in enumerate(product(range(rows), columns)):
            key, score = tile * width + column, queries.scaled(row, sums.load(position * lanes, lanes))
            scores.store(row * SEGMENT + key, memory.scaled(stream, 0, origin + key, score))


def _top(k: Kernel, scores: Buffer, line: Expr, count: Expr) -> Expr:
    lanes, largest = k.isa.lanes, k.local(k.isa.lanes)
    largest.store(0, k.vector(_FLOOR))
    with k.loop(0, count // lanes) as step:
        largest.store(0, tirx.max(largest.load(0, lanes), scores.load(line + step * lanes, lanes)))
    return across_lanes("fmax", largest.load(0, lanes))


def _exponentiate(
    memory: CacheLayout, stream: Expr, origin: Expr, scores: Buffer, line: Expr, count: Expr, top: Expr
) -> Expr:
    """Turns each score into its value's weight. Returns the sum of exp(score - top)."""
    k, lanes, total = memory.k, memory.k.isa.lanes, memory.k.zeros(1)
    with k.loop(0, count // lanes) as step:
        weight = k.let(exp(scores.load(line + step * lanes, lanes) - top))
        scaled = memory.scaled(stream, 1, origin + step * lanes, weight)
        if memory.scales:  # a hidden value's scale may be a NaN from an earlier sequence
            scaled = tirx.Select(weight > k.vector(0.0), scaled, weight)
        scores.store(line + step * lanes, scaled)
        total.store(0, total.load(0, lanes) + weight)
    return across_lanes("fadd", total.load(0, lanes))


def _weigh(
    memory: CacheLayout,
    stream: Expr,
    origin: Expr,
    start: Expr,
    stop: Expr,
    weights: Rows,
    parts: Buffer,
    base: Expr,
) -> None:
    k, lanes, depth, padded = memory.k, memory.k.isa.lanes, memory.depth, memory.value_size
    rows, part, skipped = weights.height, part_size(memory), k.let(start // depth)
    first = k.let((stream * memory.capacity + origin + skipped * depth) * padded)
    next_keys = k.let((stream * memory.capacity + memory.following(origin, SEGMENT)) * memory.key_size)

    def values(columns: range, step: Expr) -> list[Expr]:
        if _decoding(k, rows):
            count = len(columns) * lanes * depth
            memory.keys.gather(
                next_keys, SEGMENT * memory.key_size, SEGMENT * columns[0] + step * count, count
            )
        return [memory.values.load(first + (step * padded + at) * depth, lanes * depth) for at in columns]

    width = k.isa.tile_rows // rows * k.isa.panel  # few rows leave registers for more columns
    for left in range(0, padded, width):
        columns, steps = range(left, min(left + width, padded), lanes), ceil_div(stop, depth) - skipped
        sums = memory.matmul(weights, skipped, steps, len(columns), partial(values, columns))
        for position, (row, column) in enumerate(product(range(rows), columns)):
            parts.store(base + row * part + column, weights.scaled(row, sums.load(position * lanes, lanes)))


def _decoding(k: Kernel, rows: int) -> bool:
    """With so few rows, the wait is for memory, so each step fetches what the next one reads."""
    return 2 * rows <= k.isa.tile_rows
