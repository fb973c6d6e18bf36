"""Linear attention and its causal convolution, which update their state in place.

A task takes one tile of the state through all of a pass's tokens, so the tile is read from memory once and
then stays in the L1 cache. That gives a token the same bits in a prefill as alone, which solving a chunk of
tokens at once would not. benchmarks/scan.py races the two.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tvm import tirx

from qplan.backends.tvm.kernels.builder import Buffer, Expr, Kernel, index, largest_divisor
from qplan.backends.tvm.kernels.functions import ACTIVATIONS, across_lanes, exp, like

_TILE_VECTORS = 4  # of a row; with their sums and updates they fill the registers
_CONVOLVED_VECTORS = 32  # of a task, so that it reads long runs of each token
_CHANNELS = 64  # heads of one value in a task
_TOKENS_AHEAD = 2  # whose operands are fetched. They lie pages apart, so the hardware sees no stream in them
_NOTHING_LEFT = -40.0  # a decay below it gives zero, and not subnormal numbers, which are slow


class Sequences(NamedTuple):
    """Of each token."""

    positions: Any
    slots: Any


class Operands(NamedTuple):
    q: Any
    k: Any
    v: Any
    decay: Any
    beta: Any


def linear_attention(k: Kernel, sequences: Sequences, x: Operands, state: Buffer, out: Buffer) -> None:
    """`state` is [slots, heads, key size, value size]. passes/scan.py has the recurrence."""
    _, heads, size, width = state.shape
    if width == 1 and x.beta is None and x.decay.shape[2] > heads:
        _scan_channels(k, sequences, x, state, out)
        return
    lanes = math.gcd(width, k.isa.lanes)
    columns = lanes * largest_divisor(width // lanes, _TILE_VECTORS)
    with k.parallel(heads * (width // columns)) as task:
        head, first = k.let(task // (width // columns)), k.let(task % (width // columns) * columns)
        tile = _Tile(k.local(size * columns), size, columns, lanes)
        _over_tokens(
            k,
            sequences,
            state,
            tile,
            k.let(head * size * width + first),
            width,
            lambda token: _scan_token(k, x, tile, heads, token, head, first, out),
            ahead=k.let(
                size * width + task * size * columns
            ),  # its tiles share the fetching of the next head
        )


def causal_conv(
    k: Kernel,
    sequences: Sequences,
    x: Buffer,
    weight: Buffer,
    bias: Any,
    silu: bool,
    state: Buffer,
    out: Buffer,
) -> None:
    """`state` is [slots, lags, channels], oldest first, and `weight` is [lags + 1, channels]."""
    _, lags, width = state.shape
    lanes = math.gcd(width, k.isa.lanes)
    columns = lanes * largest_divisor(width // lanes, _CONVOLVED_VECTORS)
    with k.parallel(width // columns) as task:
        first, past = k.let(task * columns), k.local(lags * columns)

        def convolve(token: Expr) -> None:
            with k.loop(0, columns // lanes) as vector:
                inside = k.let(vector * lanes)
                channel = k.let(first + inside)
                rows = [k.let(past.load(lag * columns + inside, lanes)) for lag in range(lags)]
                rows.append(k.let(x.load(token * width + channel, lanes)))
                y = like(rows[0], 0.0) if bias is None else bias.load(channel, lanes)
                for tap, row in enumerate(rows):
                    y = row * weight.load(tap * width + channel, lanes) + y
                for lag in range(lags):
                    past.store(lag * columns + inside, rows[lag + 1])
                out.store(token * width + channel, ACTIVATIONS["silu"](k.let(y)) if silu else y)

        _over_tokens(k, sequences, state, _Tile(past, lags, columns, lanes), first, width, convolve)


class _Tile(NamedTuple):
    """A task's own copy of a part of one sequence's state."""

    values: Buffer
    rows: int
    columns: int
    lanes: int


def _over_tokens(
    k: Kernel,
    sequences: Sequences,
    state: Buffer,
    tile: _Tile,
    origin: Expr,
    stride: int,
    body: Callable[[Expr], None],
    ahead: Expr | None = None,
) -> None:
    """Runs `body` for each token, with the tile holding its sequence's rows from `origin`, `stride` apart.

    While the tile is copied in and out, as much of the sequence's state from `ahead` on is fetched.
    """
    slots, count = sequences.slots, sequences.slots.shape[1]
    zero = _spread(tirx.const(0.0, "float32"), tile.lanes)
    with k.loop(0, count) as token:
        slot = k.let(slots.load(token))
        start = k.let(slot * math.prod(state.shape[1:]) + origin)

        def each(move: Callable[[Expr, Expr], None], half: int = 0) -> Callable[[], None]:
            def run() -> None:
                with k.loop(0, tile.rows) as row:
                    if ahead is not None:
                        done = (half * tile.rows + row) * tile.columns // 2
                        state.fetch(start - origin + ahead + done, tile.columns // 2)
                    with k.loop(0, tile.columns // tile.lanes) as vector:
                        column = vector * tile.lanes
                        move(row * tile.columns + column, start + row * stride + column)

            return run

        clear = each(lambda own, _: tile.values.store(own, zero))
        read = each(lambda own, held: tile.values.store(own, state.load(held, tile.lanes)))
        write = each(lambda own, held: state.store(held, tile.values.load(own, tile.lanes)), half=1)
        begins = tirx.any(token == 0, slot != slots.load(tirx.max(token - 1, index(0))))
        k.branch(sequences.positions.load(token) == 0, clear, lambda: k.branch(begins, read))
        body(token)
        k.branch(tirx.any(token == count - 1, slot != slots.load(tirx.min(token + 1, count - 1))), write)


def _scan_token(
    k: Kernel, x: Operands, tile: _Tile, heads: int, token: Expr, head: Expr, first: Expr, out: Buffer
) -> None:
    values, size, columns, lanes = tile
    offsets, by_row = range(0, columns, lanes), x.decay.shape[2] > heads
    key = _key_of(k, x, heads, size, token, head)
    place = k.let((token * heads + head) * (out.shape[2] // heads) + first)
    for tensor, start, count in (
        (x.q, key, size),
        (x.k, key, size),
        (x.v, place, columns),
        (out, place, columns),
    ):
        tensor.fetch(start + _TOKENS_AHEAD * tensor.shape[2], count)
    if by_row:
        factors, decays = k.local(size), k.let((token * heads + head) * size)
        k.spans(size, lambda row, span: factors.store(row, _factor(k, x.decay.load(decays + row, span))))
    else:
        factor = k.let(_factor(k, x.decay.load(token * heads + head)))

    def kept(row: Expr) -> Expr:
        return factors.load(row) if by_row else factor

    def sums(count: int) -> Buffer:
        cleared = k.local(count * columns)
        for offset in range(0, count * columns, lanes):
            cleared.store(offset, _spread(tirx.const(0.0, "float32"), lanes))
        return cleared

    updates = [x.v.load(place + offset, lanes) for offset in offsets]
    if x.beta is not None:
        chains = math.gcd(size, 2)  # rows summed side by side, to hide an addition's latency
        known = sums(chains)
        with k.loop(0, size // chains) as step:
            for chain in range(chains):
                row = step * chains + chain
                weight = x.k.load(key + row) * kept(row) if by_row else x.k.load(key + row)
                weight = k.let(_spread(weight, lanes))
                for offset in offsets:
                    at = chain * columns + offset
                    known.store(
                        at, values.load(row * columns + offset, lanes) * weight + known.load(at, lanes)
                    )
        beta = k.let(x.beta.load(token * heads + head))
        for number, offset in enumerate(offsets):
            total = known.load(offset, lanes)
            total = total + known.load(columns + offset, lanes) if chains > 1 else total
            updates[number] = (updates[number] - (total if by_row else total * factor)) * beta
    updates, results = [*map(k.let, updates)], sums(1)
    with k.loop(0, size) as row:
        scale, weight, query = (
            k.let(_spread(each, lanes)) for each in (kept(row), x.k.load(key + row), x.q.load(key + row))
        )
        for offset, update in zip(offsets, updates, strict=True):
            new = k.let(values.load(row * columns + offset, lanes) * scale + update * weight)
            values.store(row * columns + offset, new)
            results.store(offset, new * query + results.load(offset, lanes))
    for offset in offsets:
        out.store(place + offset, results.load(offset, lanes))


def _scan_channels(k: Kernel, sequences: Sequences, x: Operands, state: Buffer, out: Buffer) -> None:
    """For Mamba, whose heads have one value each: the vectors run along the keys."""
    _, heads, size, _ = state.shape
    lanes, count = math.gcd(size, k.isa.lanes), largest_divisor(heads, _CHANNELS)
    with k.parallel(heads // count) as task:
        values = k.local(count * size)

        def scan(token: Expr) -> None:
            with k.loop(0, count) as own:
                head = k.let(task * count + own)
                key, place = _key_of(k, x, heads, size, token, head), k.let(token * heads + head)
                total = _spread(tirx.const(0.0, "float32"), lanes)
                for row in range(0, size, lanes):
                    factor = _factor(k, x.decay.load(place * size + row, lanes))
                    update = x.k.load(key + row, lanes) * x.v.load(place)
                    new = k.let(values.load(own * size + row, lanes) * factor + update)
                    values.store(own * size + row, new)
                    total = k.let(new * x.q.load(key + row, lanes) + total)
                out.store(place, across_lanes("fadd", total))

        _over_tokens(k, sequences, state, _Tile(values, count, size, lanes), task * count * size, size, scan)


def _key_of(k: Kernel, x: Operands, heads: int, size: int, token: Expr, head: Expr) -> Expr:
    """Where a head's query and key begin."""
    key_heads = x.k.shape[2] // size
    return k.let((token * key_heads + head // (heads // key_heads)) * size)


def _factor(k: Kernel, decay: Expr) -> Expr:
    decay = k.let(decay)
    return tirx.Select(decay < like(decay, _NOTHING_LEFT), like(decay, 0.0), exp(decay))


def _spread(scalar: Expr, lanes: int) -> Expr:
    return scalar if lanes == 1 else tirx.Broadcast(scalar, lanes)
