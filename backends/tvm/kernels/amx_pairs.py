"""The matmuls of pairs.py on AMX, which multiplies only bytes.

An int16 is a signed high byte and an unsigned low one, so a product of two is four of bytes. Their sum
is exact, and so has the bits that vectors give for a single token.
"""

from functools import partial
from typing import NamedTuple

from tvm import tirx

from qplan.backends.tvm.kernels import amx
from qplan.backends.tvm.kernels.amx import SIDE
from qplan.backends.tvm.kernels.builder import TO_L1, Buffer, Expr, Kernel, cast, ceil_div, least, view
from qplan.backends.tvm.kernels.functions import like

STEP = 4 * SIDE  # integers; a run must be whole steps
LEAST_ROWS = 48  # fewer do not repay splitting the weights
_TILE = SIDE * SIDE  # words
_HIGH, _MIXED, _LOW, _X_HIGH, _X_LOW, _W_HIGH, _W_LOW = range(7)  # the registers


class Split(NamedTuple):
    planes: Buffer  # the integers' bytes: [runs, tiles of rows, steps, high or low, SIDE, SIDE]
    factors: Buffer  # their scales: [runs, tiles of rows, SIDE]


def split_rows(k: Kernel, records: Buffer) -> Split:
    """Takes those of `pairs.round_rows`. The last row repeats, to keep its tile whole."""
    rows, runs, size = records.shape
    steps, tiles = 2 * (size - 1) // STEP, ceil_div(rows, SIDE)
    x = Split(k.workspace(runs, tiles, steps, 2, SIDE, SIDE, dtype="int32"), k.workspace(runs, tiles, SIDE))
    order = [start + offset for start in range(0, STEP, 4) for offset in (0, 2, 1, 3)]  # that of the weights

    def write() -> None:
        with k.parallel(tiles * SIDE) as row, k.loop(0, runs) as run:
            record, tile = k.let((least(row, rows - 1) * runs + run) * size), k.let(run * tiles + row // SIDE)
            x.factors.store(tile * SIDE + row % SIDE, view(records.load(record + size - 1), "float32"))
            with k.loop(0, steps) as step:
                quants = k.let(view(records.load(record + step * 2 * SIDE, 2 * SIDE), "int8"))
                line = k.let((tile * steps + step) * 2 * _TILE + row % SIDE * SIDE)
                for plane, byte in enumerate((1, 0)):
                    chosen = tirx.Shuffle([quants], [2 * code + byte for code in order])
                    x.planes.store(line + plane * _TILE, view(chosen, "int32"))

    k.branch(rows >= LEAST_ROWS, write)
    return x


def multiply(
    k: Kernel, x: Split, packed: Buffer, scales: Buffer, number: Expr, block: amx.Block, totals: Buffer
) -> None:
    """Those rows, which begin a tile, by the panel of that `number`."""
    (runs, all_tiles, steps, *_), panel, (base, count, ahead) = x.planes.shape, k.isa.panel, block
    size, words, tiles = steps * 2 * _TILE, steps * 2 * SIDE, k.let(ceil_div(count, SIDE))
    right, sums = k.local(2 * size, "int32"), k.local(3 * _TILE, "int32")
    with amx.started(k, tiles * SIDE, totals), k.loop(0, runs) as run:
        first_word, first = k.let((number * runs + run) * words), k.let(run * all_tiles + base // SIDE)
        _split_weights(k, packed, first_word, right)

        def add(tile: Expr, half: int, start: int, stop: int) -> None:
            """Also fetches the inputs of a tile to come, and the next run's weights."""
            with k.loop(start, stop) as line:
                row = k.let(tile * SIDE + line)
                if half:
                    packed.fetch(packed.unit(k.let(first_word + words + row)), panel)
                else:
                    k.branch(run == 0, lambda: ahead(row))
                soon = (first + tile + 1) * size + ((1 + half) * SIDE + line) * steps * SIDE
                x.planes.fetch(soon, steps * SIDE, TO_L1)
                high, mixed, low = (sums.load(part * _TILE + line * SIDE, SIDE) for part in range(3))
                exact, at = cast((((high << 8) + mixed) << 8) + low, "float32"), row * panel + half * SIDE
                totals.store(at, exact * k.vector(x.factors.load(first * SIDE + row)) + totals.load(at, SIDE))

        def multiply(tile: Expr, half: int) -> None:
            """Between its steps, vectors add the sums before these to the totals."""
            left = k.let((first + tile) * size)
            for register in (_HIGH, _MIXED, _LOW):
                amx.do("tilezero", register)
            for step in range(steps):
                _step(x.planes, left + step * 2 * _TILE, right, half * size + step * 2 * _TILE)
                lines = step * SIDE // steps, (step + 1) * SIDE // steps
                k.branch(half == 1 or tile > 0, partial(add, tile + half - 1, 1 - half, *lines))
            for register in (_HIGH, _MIXED, _LOW):
                amx.store(register, sums, register * _TILE, SIDE)

        with k.loop(0, tiles) as tile:
            multiply(tile, 0)
            multiply(tile, 1)
        add(tiles - 1, 1, 0, SIDE)
    with k.loop(0, count) as row:
        for column in range(0, panel, SIDE):
            at = row * panel + column
            totals.store(at, totals.load(at, SIDE) * scales.load(number * panel + column, SIDE))


def _split_weights(k: Kernel, packed: Buffer, first: Expr, planes: Buffer) -> None:
    """To [halves of the panel, steps, high or low, SIDE, SIDE]. Two words give one of each plane."""
    steps = planes.shape[0] // (4 * _TILE)
    with k.loop(0, steps) as step, k.loop(0, SIDE) as line:
        units = [k.let(packed.unit(first + (step * SIDE + line) * 2 + word)) for word in range(2)]
        for unit in units:
            packed.stream(unit, k.isa.panel, reused=False)
        for half in range(2):
            a, b = (k.let(view(packed.load(unit + half * SIDE, SIDE), "uint16")) for unit in units)
            eight, lows, highs = (like(a, bits, "uint16") for bits in (8, 0xFF, 0xFF00))
            at = (half * steps + step) * 2 * _TILE + line * SIDE
            planes.store(at, view(a >> eight | b & highs, "int32"))
            planes.store(at + _TILE, view(a & lows | b << eight, "int32"))


def _step(left: Buffer, x: Expr, right: Buffer, w: Expr) -> None:
    amx.load(_X_HIGH, left, x, SIDE)
    amx.load(_W_HIGH, right, w, SIDE)
    amx.do("tdpbssd", _HIGH, _X_HIGH, _W_HIGH)
    amx.load(_W_LOW, right, w + _TILE, SIDE)
    amx.do("tdpbsud", _MIXED, _X_HIGH, _W_LOW)
    amx.load(_X_LOW, left, x + _TILE, SIDE)
    amx.do("tdpbuud", _LOW, _X_LOW, _W_LOW)
    amx.do("tdpbusd", _MIXED, _X_LOW, _W_HIGH)
