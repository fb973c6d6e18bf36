"""Attention, with and without a cache.

The query heads that share a KV head are rows of one tile, which reads that head once for all of them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvm import tirx

from qplan.backends.tvm.kernels import softmax
from qplan.backends.tvm.kernels.builder import (
    Buffer,
    Expr,
    Kernel,
    ceil_div,
    index,
    lanes_of,
    largest_divisor,
)
from qplan.backends.tvm.kernels.functions import sigmoid
from qplan.backends.tvm.kernels.memory import CacheLayout, Rows, shapes
from qplan.backends.tvm.kernels.norm import Row
from qplan.backends.tvm.kernels.softmax import SEGMENT, Adjust, Visible
from qplan.data.stage import Cache

_TOKENS_WORTH_THREADS = 16
_RUN_WORTH_TILES = 16  # tokens of one sequence, on average; fewer leave too few tiles to share among threads


class Tokens(NamedTuple):
    qkv: Any
    positions: Any
    cos: Any
    sin: Any
    slots: Any
    sinks: Any  # of each head
    ahead: Any = None  # how many later tokens of the pass each sees; never with a ring


def cached_attention(
    k: Kernel, tokens: Tokens, buffers: tuple[Buffer, ...], cache: Cache, out: Buffer
) -> None:
    """Adds the tokens to the cache, and attends over it.

    A ring has room for only a segment of new tokens beside the window, so it takes a pass in pieces.
    """
    keys, values, *scales = buffers
    memory = CacheLayout(k, keys, values, scales[0] if scales else None, cache.capacity is not None)
    count = out.shape[1]
    if not memory.ring:
        _append_and_attend(_Cached(k, tokens, memory, cache, out))
        return
    with k.loop(0, ceil_div(count, SEGMENT)) as piece:
        start = k.let(piece * SEGMENT)
        size = k.let(tirx.min(count - start, index(SEGMENT)))
        qkv, positions, slots, own = (
            _Piece.of(whole, start, size) for whole in (tokens.qkv, tokens.positions, tokens.slots, out)
        )
        part = tokens._replace(qkv=qkv, positions=positions, slots=slots)
        _append_and_attend(_Cached(k, part, memory, cache, own))


@dataclass(frozen=True)
class _Piece(Buffer):
    """A run of the tokens of a buffer [1, tokens, ...]."""

    origin: Expr

    @staticmethod
    def of(whole: Buffer, start: Expr, count: Expr) -> Buffer:
        row = whole.shape[2:]
        return _Piece(whole.flat, (1, count, *row), whole.dtype, start * math.prod(row))

    def load(self, offset: Expr, lanes: int = 1) -> Expr:
        return super().load(self.origin + offset, lanes)

    def store(self, offset: Expr, value: Expr) -> None:
        super().store(self.origin + offset, value)


def _append_and_attend(work: "_Cached") -> None:
    k, tokens, count = work.k, work.tokens, work.out.shape[1]
    k.each(count, _TOKENS_WORTH_THREADS, work.append)
    runs, longest = k.local(1, "int64"), k.local(1, "int64")
    runs.store(0, index(0))
    longest.store(0, index(0))
    with k.loop(0, count) as token:
        runs.store(0, runs.load(0) + tirx.Select(work.starts_run(token), index(1), index(0)))
        longest.store(0, tirx.max(longest.load(0), tokens.positions.load(token) + 1))
    k.branch(
        count < runs.load(0) * _RUN_WORTH_TILES,
        lambda: work.by_segments(k.let(_most_segments(work.memory, longest.load(0)))),
        work.by_tiles,
    )


@dataclass(frozen=True)
class _Cached:
    k: Kernel
    tokens: Tokens
    memory: CacheLayout
    cache: Cache
    out: Buffer

    @property
    def group(self) -> int:
        """The query heads in a tile."""
        return largest_divisor(self.cache.heads // self.cache.kv_heads, self.k.isa.tile_rows)

    def starts_run(self, token: Expr) -> Expr:
        slots = self.tokens.slots
        return tirx.any(token == 0, slots.load(token) != slots.load(tirx.max(token - 1, index(0))))

    def append(self, token: Expr) -> None:
        k, qkv, heads, size = self.k, self.tokens.qkv, self.cache.heads, self.cache.head_size
        with k.loop(0, self.cache.kv_heads) as head:
            key, value = self.memory.blank()
            self._rotate(token, heads + head, key, 0, 1.0)
            source = k.let(token * qkv.shape[2] + (heads + self.cache.kv_heads + head) * size)
            k.spans(size, lambda d, span: value.store(d, qkv.load(source + d, span)))
            stream = k.let(self.tokens.slots.load(token) * self.cache.kv_heads + head)
            self.memory.write(stream, k.let(self.tokens.positions.load(token)), key, value)

    def by_segments(self, segments: Expr) -> None:
        """For decoding: a task is one segment for one token, so even one KV head keeps all threads busy."""
        k, group, count, part = self.k, self.group, self.out.shape[1], softmax.part_size(self.memory)
        groups = self.cache.heads // group
        parts = k.workspace(count, groups, segments, group, part)
        with k.parallel(k.let(groups * segments * count)) as task:
            token, place, head = map(
                k.let, (task % count, task // count % segments, task // count // segments)
            )
            first, stop = softmax.segments(visible := self._visible(lambda _: token), group)
            segment = k.let(first + place) if self.memory.ring else place

            def attend() -> None:
                base = k.let(((token * groups + head) * segments + place) * group * part)
                queries, stream = self._queries(lambda _: token, group, head * group)
                softmax.attend(self.memory, stream, segment, queries, visible, self._cap, parts, base)

            k.branch(tirx.all(first <= segment, segment < stop), attend)

        def finish(row: Expr) -> None:
            token, head = k.let(row // self.cache.heads), k.let(row % self.cache.heads)
            base = k.let(((token * groups + head // group) * segments * group + head % group) * part)
            seen = softmax.segments(self._visible(lambda _: token), 1)
            base = k.let(base - seen[0] * (group * part)) if self.memory.ring else base
            self._write(
                token, head, softmax.merge(self.memory, parts, base, group * part, *seen, self._sink(head))
            )

        k.each(count * self.cache.heads, _TOKENS_WORTH_THREADS * self.cache.heads, finish)

    def by_tiles(self) -> None:
        """For a prefill: a task is a few neighbouring tokens, over all their segments."""
        k, group, count = self.k, self.group, self.out.shape[1]
        height = k.isa.tile_rows // group
        tiles = ceil_div(count, height)
        with k.parallel(k.let(self.cache.heads // group * tiles)) as task:
            # Late tokens see more keys. Taking tiles from both ends in turn evens out the threads' shares.
            turn, head = task % tiles, k.let(task // tiles * group)
            start = k.let(tirx.Select(turn % 2 == 0, turn // 2, tiles - 1 - turn // 2) * height)
            stop = k.let(tirx.min(start + height, count))
            with k.loop(start, stop) as first:
                k.branch(
                    tirx.any(first == start, self.starts_run(first)), lambda: self._tile(first, stop, head)
                )

    def _tile(self, first: Expr, stop: Expr, head: Expr) -> None:
        """The tokens of one sequence from `first` on. The last of them repeats, to keep the tile whole."""
        k, group, slots, last = self.k, self.group, self.tokens.slots, self.k.local(1, "int64")
        with k.loop(first, stop) as token:
            k.branch(slots.load(token) == slots.load(first), lambda: last.store(0, token))

        def token_of(row: Expr) -> Expr:
            return tirx.min(first + row // group, last.load(0))

        queries, stream = self._queries(token_of, k.isa.tile_rows // group * group, head)
        _attend_whole(
            self.memory,
            stream,
            queries,
            self._visible(token_of),
            self._cap,
            lambda row, result: self._write(token_of(row), head + row % group, result),
            lambda row: self._sink(head + row % group),
        )

    @property
    def _cap(self) -> Adjust | None:
        cap = self.cache.softcap
        return None if not cap else lambda _, __, score: (sigmoid(score * (2 / cap)) * 2.0 - 1.0) * cap

    def _sink(self, head: Expr) -> Expr | None:
        return None if self.tokens.sinks is None else self.tokens.sinks.load(head)

    def _visible(self, token_of: Callable[[Expr], Expr]) -> Visible:
        def visible(row: Expr) -> tuple[Expr, Expr]:
            stop, window = self.tokens.positions.load(token_of(row)) + 1, self.cache.window
            first = index(0) if window is None else tirx.max(stop - window, index(0))
            return first, stop if self.tokens.ahead is None else stop + self.tokens.ahead.load(token_of(row))

        return visible

    def _queries(self, token_of: Callable[[Expr], Expr], rows: int, head: Expr) -> tuple[Rows, Expr]:
        """The rows, and the stream that they read."""
        k, cache, size = self.k, self.cache, self.memory.query_size
        queries = k.local(rows * size) if size == cache.head_size else k.zeros(rows * size // k.isa.lanes)
        with k.loop(0, rows) as row:
            self._rotate(k.let(token_of(row)), head + row % self.group, queries, row * size, cache.scale)
        stream = self.tokens.slots.load(token_of(0)) * cache.kv_heads + head // (
            cache.heads // cache.kv_heads
        )
        return self.memory.rows(queries, size, size), k.let(stream)

    def _rotate(self, token: Expr, head: Expr, target: Buffer, offset: Expr, factor: float) -> None:
        k, size, (qkv, positions, cos, sin, *_) = self.k, self.cache.head_size, self.tokens
        source, half = k.let(token * qkv.shape[2] + head * size), size // 2

        def copy(d: Expr, span: int) -> None:
            target.store(offset + d, qkv.load(source + d, span) * factor)

        def turn(d: Expr, span: int) -> None:
            c, s = (
                k.let(table.load(positions.load(token) * half + d, span) * factor) for table in (cos, sin)
            )
            first, second = (k.let(qkv.load(source + start + d, span)) for start in (0, half))
            target.store(offset + d, first * c - second * s)
            target.store(offset + half + d, second * c + first * s)

        k.spans(*((size, copy) if cos is None else (half, turn)))

    def _write(self, token: Expr, head: Expr, result: Row) -> None:
        size = self.cache.head_size
        target = self.k.let((token * self.cache.heads + head) * size)
        self.k.spans(size, lambda d, span: self.out.store(target + d, result(d, span)))


def _attend_whole(
    memory: CacheLayout,
    stream: Expr,
    queries: Rows,
    visible: Visible,
    adjust: Adjust | None,
    write: Callable[[Expr, Row], None],
    sink_of: Callable[[Expr], Expr | None] = lambda _: None,
) -> None:
    k, part, rows = memory.k, softmax.part_size(memory), queries.height
    first, stop = map(k.let, softmax.segments(visible, rows))
    parts = k.workspace(ceil_div(memory.capacity, SEGMENT) + int(memory.ring), rows, part)
    origin = k.let(first * (-rows * part)) if memory.ring else 0  # where segment 0's parts would be
    with k.loop(first, stop) as segment:
        base = k.let(origin + segment * rows * part)
        softmax.attend(memory, stream, segment, queries, visible, adjust, parts, base)
    with k.loop(0, rows) as row:
        write(row, softmax.merge(memory, parts, origin + row * part, rows * part, first, stop, sink_of(row)))


def _most_segments(memory: CacheLayout, length: Expr) -> Expr:
    """How many a token of up to `length` reads. In a ring, they count from the first that it sees."""
    every = ceil_div(length, SEGMENT)
    return tirx.min(every, index(memory.capacity // SEGMENT + 1)) if memory.ring else every


def attention(
    k: Kernel,
    q: Buffer,
    key: Buffer,
    value: Buffer,
    bias: Buffer | None,
    heads: int,
    scale: float,
    out: Buffer,
) -> None:
    (batch, tokens, width), (_, length, value_width) = q.shape, value.shape
    size, value_size, rows = width // heads, value_width // heads, k.isa.tile_rows
    keys, values = (k.workspace(batch, *shape) for shape in shapes(heads, length, size, value_size, k.isa))
    memory = CacheLayout(k, keys, values)

    with k.parallel(batch * heads) as stream, k.loop(0, length) as position:
        source, pair = k.let((stream // heads * length + position) * heads + stream % heads), memory.blank()
        k.spans(size, lambda d, span: pair[0].store(d, key.load(source * size + d, span)))
        k.spans(value_size, lambda d, span: pair[1].store(d, value.load(source * value_size + d, span)))
        memory.write(stream, position, *pair)

    tiles = ceil_div(tokens, rows)
    with k.parallel(k.let(batch * heads * tiles)) as task:
        stream = k.let(task // tiles)
        sequence, head, queries = k.let(stream // heads), k.let(stream % heads), k.local(rows * size)

        def token(row: Expr) -> Expr:
            """The last tile repeats the last token, to stay whole."""
            return tirx.min(task % tiles * rows + row, index(tokens - 1))

        with k.loop(0, rows) as row:
            source = k.let(((sequence * tokens + token(row)) * heads + head) * size)
            k.spans(size, lambda d, span: queries.store(row * size + d, q.load(source + d, span) * scale))

        def add_bias(row: Expr, position: Expr, scores: Expr) -> Expr:
            assert bias is not None
            plane = sequence % bias.shape[0] * bias.shape[1] + head % bias.shape[1]
            return scores + bias.load((plane * tokens + token(row)) * length + position, lanes_of(scores))

        def write(row: Expr, result: Row) -> None:
            target = k.let(((sequence * tokens + token(row)) * heads + head) * value_size)
            k.spans(value_size, lambda d, span: out.store(target + d, result(d, span)))

        everything = index(0), index(length)
        left = memory.rows(queries, size, size)
        _attend_whole(memory, stream, left, lambda _: everything, add_bias if bias else None, write)
