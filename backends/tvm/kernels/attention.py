"""Attention, with and without a cache.

Keys are stored as [slots, kv_heads, blocks, size, panel], and values as [slots, kv_heads, blocks * panel,
padded size]. Both are then packed for the register tile, so the scores and the output are plain products. The
query heads that share a KV head are rows of one tile, which reads that head once for all of them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from qplan.backends.tvm.isa import Isa
from qplan.backends.tvm.kernels.builder import Buffer, Expr, Kernel, ceil_div, index
from qplan.backends.tvm.kernels.functions import across_lanes, exp
from qplan.data.stage import Cache

_TOKENS_WORTH_THREADS = 8
_Element = Callable[[Expr], Expr]


def cache_shapes(cache: Cache, max_context: int, isa: Isa) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The keys and the values of one slot."""
    return _shapes(cache.kv_heads, max_context, cache.head_size, cache.head_size, isa)


def _shapes(
    heads: int, length: Expr, key_size: int, value_size: int, isa: Isa
) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
    blocks = ceil_div(length, isa.panel)
    return (heads, blocks, key_size, isa.panel), (
        heads,
        blocks * isa.panel,
        ceil_div(value_size, isa.lanes) * isa.lanes,
    )


@dataclass(frozen=True)
class _Memory:
    """Keys and values, addressed by `stream`: one KV head of one slot."""

    k: Kernel
    keys: Buffer
    values: Buffer

    def write(self, stream: Expr, position: Expr, key: Buffer, value: _Element, value_size: int) -> None:
        _, _, blocks, size, panel = self.keys.shape
        _, _, capacity, padded = self.values.shape
        with self.k.loop(0, size) as d:
            self.keys.store(
                ((stream * blocks + position // panel) * size + d) * panel + position % panel, key.load(d)
            )
        with self.k.loop(0, value_size) as d:
            self.values.store((stream * capacity + position) * padded + d, value(d))
        if padded > value_size:
            with self.k.loop(value_size, padded) as d:
                self.values.store((stream * capacity + position) * padded + d, tirx.const(0.0, "float32"))

    def attend(
        self,
        stream: Expr,
        queries: Buffer,
        visible: Callable[[Expr], tuple[Expr, Expr]],
        adjust: Callable[[Expr, Expr, Expr], Expr] | None,
        write: Callable[[Expr, _Element], None],
    ) -> None:
        """Row `r` of `queries` sees the keys in `visible(r)`, whose bounds never fall as `r` rises.

        `adjust(r, key, score)` changes a score before the softmax. Only rows that were written are read from
        the values, so what unused parts of a slot hold cannot reach the result.
        """
        k, lanes = self.k, self.k.isa.lanes
        _, _, blocks, size, panel = self.keys.shape
        _, _, capacity, padded = self.values.shape
        rows = queries.shape[0] // size
        start, stop = k.let(visible(0)[0]), k.let(visible(rows - 1)[1])
        origin = k.let(start // panel * panel)
        span = k.let(ceil_div(stop, panel) * panel - origin)
        scores, totals, result = k.workspace(rows, capacity), k.local(rows), k.local(rows * padded)

        with k.loop(0, span // panel) as block:
            base = k.let((stream * blocks + origin // panel + block) * size * panel)
            sums = k.tile(
                rows,
                panel // lanes,
                [size],
                lambda row, d: queries.load(row * size + d),
                lambda d: [self.keys.load(base + d * panel + lane, lanes) for lane in range(0, panel, lanes)],
            )
            for offset in range(0, rows * panel, lanes):
                scores.store(
                    offset // panel * span + block * panel + offset % panel, sums.load(offset, lanes)
                )

        with k.loop(0, rows) as row:
            line, (first, last) = k.let(row * span - origin), visible(row)
            if adjust:
                with k.loop(first, last) as key:
                    scores.store(line + key, adjust(row, key, scores.load(line + key)))
            for hidden in ((origin, first), (last, origin + span)):
                with k.loop(*hidden) as key:
                    scores.store(line + key, tirx.const(-math.inf, "float32"))
            totals.store(row, _exponentiate(k, scores, row * span, span))

        for column in range(0, padded, panel):
            width = min(panel, padded - column)
            base = k.let((stream * capacity + start) * padded + column)
            sums = k.tile(
                rows,
                width // lanes,
                [stop - start],
                lambda row, key: scores.load(row * span + start - origin + key),
                lambda key, base=base, width=width: [
                    self.values.load(base + key * padded + lane, lanes) for lane in range(0, width, lanes)
                ],
            )
            for offset in range(0, rows * width, lanes):
                result.store(offset // width * padded + column + offset % width, sums.load(offset, lanes))

        with k.loop(0, rows) as row:
            share = k.let(1.0 / totals.load(row))
            write(row, lambda d: result.load(row * padded + d) * share)


def _exponentiate(k: Kernel, scores: Buffer, start: Expr, count: Expr) -> Expr:
    """Replaces each score with exp(score - largest), and returns their sum."""
    lanes = k.isa.lanes
    largest, total = k.local(lanes), k.local(lanes)
    largest.store(0, k.vector(-math.inf))
    total.store(0, k.vector(0.0))
    with k.loop(0, count // lanes) as step:
        largest.store(0, tirx.max(largest.load(0, lanes), scores.load(start + step * lanes, lanes)))
    top = k.let(across_lanes("fmax", largest.load(0, lanes)))
    with k.loop(0, count // lanes) as step:
        weight = k.let(exp(scores.load(start + step * lanes, lanes) - top))
        scores.store(start + step * lanes, weight)
        total.store(0, total.load(0, lanes) + weight)
    return across_lanes("fadd", total.load(0, lanes))


def cached_attention(
    k: Kernel,
    qkv: Buffer,
    positions: Buffer,
    cos: Buffer | None,
    sin: Buffer | None,
    slots: Buffer,
    keys: Buffer,
    values: Buffer,
    out: Buffer,
    heads: int,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> None:
    memory, (_, tokens, width), (_, kv_heads, _, size, _) = _Memory(k, keys, values), qkv.shape, keys.shape
    group = max(
        n for n in range(1, k.isa.tile_rows + 1) if heads // kv_heads % n == 0
    )  # query heads in a tile
    tile_tokens = k.isa.tile_rows // group

    def rotate(token: Expr, head: Expr, target: Buffer, offset: Expr, factor: float) -> None:
        source, half = k.let(token * width + head * size), size // 2

        def copy(d: Expr, span: int) -> None:
            target.store(offset + d, qkv.load(source + d, span) * factor)

        def turn(d: Expr, span: int) -> None:
            assert cos is not None and sin is not None
            c, s = (
                k.let(table.load(positions.load(token) * half + d, span) * factor) for table in (cos, sin)
            )
            first, second = (k.let(qkv.load(source + start + d, span)) for start in (0, half))
            target.store(offset + d, first * c - second * s)
            target.store(offset + half + d, second * c + first * s)

        k.spans(*((size, copy) if cos is None else (half, turn)))

    def append(token: Expr) -> None:
        with k.loop(0, kv_heads) as head:
            key, value = k.local(size), token * width + (heads + kv_heads + head) * size
            rotate(token, heads + head, key, 0, 1.0)
            stream, position = k.let(slots.load(token) * kv_heads + head), k.let(positions.load(token))
            memory.write(stream, position, key, lambda d: qkv.load(value + d), size)

    def attend(token: Expr, count: int, head: Expr) -> None:
        queries, position = k.local(count * group * size), k.let(positions.load(token))
        with k.loop(0, count * group) as row:
            rotate(token + row // group, head + row % group, queries, row * size, scale)

        def visible(row: Expr) -> tuple[Expr, Expr]:
            stop = position + row // group + 1
            return index(0) if window is None else tirx.max(stop - window, index(0)), stop

        def cap(_row: Expr, _key: Expr, score: Expr) -> Expr:
            assert softcap is not None
            return tirx.tanh(score / softcap) * softcap

        def write(row: Expr, element: _Element) -> None:
            with k.loop(0, size) as d:
                out.store(((token + row // group) * heads + head + row % group) * size + d, element(d))

        stream = k.let(slots.load(token) * kv_heads + head // (heads // kv_heads))
        memory.attend(stream, queries, visible, cap if softcap else None, write)

    k.each(tokens, _TOKENS_WORTH_THREADS, append)
    tiles = ceil_div(tokens, tile_tokens)
    with k.parallel(heads // group * tiles) as task:
        # Late tokens see more keys. Taking tiles from both ends in turn evens out the threads' shares.
        turn = task % tiles
        first = k.let(tirx.Select(turn % 2 == 0, turn // 2, tiles - 1 - turn // 2) * tile_tokens)
        last, head = k.let(tirx.min(first + tile_tokens, tokens) - 1), k.let(task // tiles * group)

        def singly() -> None:
            with k.loop(first, last + 1) as token:
                attend(token, 1, head)

        together = tile_tokens > 1 and tirx.all(
            last - first == tile_tokens - 1, slots.load(first) == slots.load(last)
        )
        k.branch(together, lambda: attend(first, tile_tokens, head), singly)


def attention(
    k: Kernel,
    q: Buffer,
    key: Buffer,
    value: Buffer,
    bias: Buffer | None,
    out: Buffer,
    heads: int,
    scale: float,
) -> None:
    (batch, tokens, width), (_, length, value_width) = q.shape, value.shape
    size, value_size, rows = width // heads, value_width // heads, k.isa.tile_rows
    memory = _Memory(
        k, *(k.workspace(batch, *shape) for shape in _shapes(heads, length, size, value_size, k.isa))
    )

    with k.parallel(batch * heads) as stream, k.loop(0, length) as position:
        source, copy = k.let((stream // heads * length + position) * heads + stream % heads), k.local(size)
        k.spans(size, lambda d, span: copy.store(d, key.load(source * size + d, span)))
        memory.write(stream, position, copy, lambda d: value.load(source * value_size + d), value_size)

    tiles = ceil_div(tokens, rows)
    with k.parallel(batch * heads * tiles) as task:
        stream = k.let(task // tiles)
        sequence, head, queries = k.let(stream // heads), k.let(stream % heads), k.local(rows * size)

        def token(row: Expr) -> Expr:
            """The last tile repeats the last token, to stay whole."""
            return tirx.min(task % tiles * rows + row, index(tokens - 1))

        with k.loop(0, rows) as row:
            source = k.let(((sequence * tokens + token(row)) * heads + head) * size)
            k.spans(size, lambda d, span: queries.store(row * size + d, q.load(source + d, span) * scale))

        def add_bias(row: Expr, position: Expr, score: Expr) -> Expr:
            assert bias is not None
            plane = sequence % bias.shape[0] * bias.shape[1] + head % bias.shape[1]
            return score + bias.load((plane * tokens + token(row)) * length + position)

        def write(row: Expr, element: _Element) -> None:
            with k.loop(0, value_size) as d:
                out.store(((sequence * tokens + token(row)) * heads + head) * value_size + d, element(d))

        memory.attend(stream, queries, lambda _: (index(0), index(length)), add_bias if bias else None, write)
