"""The products of pairs.py on AMX, which multiplies only bytes.

A 16-bit code is a signed high byte and an unsigned low one, so a product of codes is four of bytes. Their sum
is exact, and so has the bits that vectors give for a single token.
"""

from typing import NamedTuple

from tvm import tirx

from qplan.backends.tvm.kernels import amx
from qplan.backends.tvm.kernels.amx import SIDE
from qplan.backends.tvm.kernels.builder import Buffer, Expr, Kernel, cast, ceil_div, least, view
from qplan.backends.tvm.kernels.functions import like

STEP = 4 * SIDE  # codes; a run must be whole steps
LEAST_ROWS = 48  # fewer do not repay splitting the weights
_TILE = SIDE * SIDE  # words
_HIGH, _MIXED, _LOW, _X_HIGH, _X_LOW, _W_HIGH, _W_LOW = range(7)  # the registers


class Split(NamedTuple):
    records: Buffer  # as `pairs.round_rows` gives them
    planes: Buffer  # their bytes: [tiles of rows, runs, steps, high or low, SIDE, SIDE]


def split_rows(k: Kernel, records: Buffer) -> Split:
    rows, runs, size = records.shape
    steps = 2 * (size - 1) // STEP
    planes = k.workspace(ceil_div(rows, SIDE), runs, steps, 2, SIDE, SIDE, dtype="int32")
    order = [start + offset for start in range(0, STEP, 4) for offset in (0, 2, 1, 3)]  # that of the weights

    def write() -> None:
        with k.parallel(rows) as row, k.loop(0, runs) as run, k.loop(0, steps) as step:
            codes = k.let(view(records.load((row * runs + run) * size + step * 2 * SIDE, 2 * SIDE), "int8"))
            line = k.let(((row // SIDE * runs + run) * steps + step) * 2 * _TILE + row % SIDE * SIDE)
            for plane, byte in enumerate((1, 0)):
                chosen = tirx.Shuffle([codes], [2 * code + byte for code in order])
                planes.store(line + plane * _TILE, view(chosen, "int32"))

    k.branch(rows >= LEAST_ROWS, write)
    return Split(records, planes)


def product(
    k: Kernel, x: Split, packed: Buffer, scales: Buffer, number: Expr, block: amx.Block, totals: Buffer
) -> None:
    """Those rows, which begin a tile, by the panel of that `number`."""
    (_, runs, steps, *_), size, panel = x.planes.shape, x.records.shape[2], k.isa.panel
    base, count, ahead = block
    right, sums = k.local(2 * steps * 2 * _TILE, "int32"), k.local(3 * _TILE, "int32")
    with amx.started(k, count, totals), k.loop(0, runs) as run:
        _split_weights(k, packed, k.let((number * runs + run) * (size - 1)), right)
        with k.loop(0, ceil_div(count, SIDE)) as tile, k.loop(0, 2) as half:
            left = k.let(((base // SIDE + tile) * runs + run) * steps * 2 * _TILE)
            _multiply(k, x.planes, left, right, k.let(half * steps * 2 * _TILE), sums)
            with k.loop(0, least(count - tile * SIDE, SIDE)) as line:
                row = k.let(tile * SIDE + line)
                k.branch(run + half == 0, lambda: ahead(row))
                high, mixed, low = (sums.load(part * _TILE + line * SIDE, SIDE) for part in range(3))
                exact = cast((((high << 8) + mixed) << 8) + low, "float32")
                factor = view(x.records.load(((base + row) * runs + run + 1) * size - 1), "float32")
                at = row * panel + half * SIDE
                totals.store(at, exact * k.vector(factor) + totals.load(at, SIDE))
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


def _multiply(k: Kernel, left: Buffer, x: Expr, right: Buffer, w: Expr, sums: Buffer) -> None:
    for register in (_HIGH, _MIXED, _LOW):
        amx.do("tilezero", register)
    with k.loop(0, left.shape[2]) as step:
        amx.load(_X_HIGH, left, x + step * 2 * _TILE, SIDE)
        amx.load(_W_HIGH, right, w + step * 2 * _TILE, SIDE)
        amx.do("tdpbssd", _HIGH, _X_HIGH, _W_HIGH)
        amx.load(_W_LOW, right, w + (step * 2 + 1) * _TILE, SIDE)
        amx.do("tdpbsud", _MIXED, _X_HIGH, _W_LOW)
        amx.load(_X_LOW, left, x + (step * 2 + 1) * _TILE, SIDE)
        amx.do("tdpbusd", _MIXED, _X_LOW, _W_HIGH)
        amx.do("tdpbuud", _LOW, _X_LOW, _W_LOW)
    for register in (_HIGH, _MIXED, _LOW):
        amx.store(register, sums, register * _TILE, SIDE)
