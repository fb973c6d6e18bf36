"""Matmuls with rotated integer weights. Rotation spreads an input's outliers, so one scale serves a long run
of it, and a matmul is little but dot instructions.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tvm import tirx

from qplan.backends.tvm.kernels.builder import Buffer, Expr, Kernel, cast, ceil_div, view
from qplan.backends.tvm.kernels.dots import as_words, dot_for
from qplan.backends.tvm.kernels.functions import across_lanes, magnitude_bits, rounded
from qplan.backends.tvm.kernels.integers import step_codes
from qplan.backends.tvm.kernels.norm import ROWS_WORTH_THREADS, Norm, read_row
from qplan.backends.tvm.packing import Layout
from qplan.data.formats import GROUP
from qplan.data.rotation import BLOCK, SIGNS

_LINE = 16  # words


class Rounded(NamedTuple):
    quants: Buffer  # [rows, pitch] words
    scales: Buffer  # [rows, runs]
    starts: Buffer  # the same: the sum to start from, which cancels the offset in the weights' integers


@dataclass(frozen=True)
class Panel:
    k: Kernel
    packed: Buffer
    scales: Buffer
    layout: Layout
    number: Expr

    @property
    def runs(self) -> int:
        return self.scales.shape[1]

    def scales_of(self, run: Expr) -> list[Expr]:
        k = self.k
        start = k.let((self.number * self.runs + run) * k.isa.panel)
        self.scales.fetch(start + 4 * k.isa.panel, k.isa.panel)
        return [k.let(self.scales.floats(start + column, k.isa.lanes)) for column in self._columns]

    def group(self, number: Expr, reused: bool, step: Callable[[Expr, list[Expr]], None]) -> None:
        """Calls `step(word, vectors)` for each word of one group. The int8 values keep their offset."""
        k, packed, depth = self.k, self.packed, self.layout.depth
        block = k.let(packed.unit(k.let(self.number * (self.runs * self.layout.run // GROUP) + number)))
        pairs = GROUP // depth // 2
        size = packed.shape[-1] // pairs
        with k.loop(0, pairs) as pair:
            packed.stream(block + pair * size, size, reused)
            for half in range(2):
                vectors = [step_codes(k, packed, self.layout, block, pair, half, at) for at in self._columns]
                step(pair * 2 + half, vectors)

    @property
    def _columns(self) -> range:
        return range(0, self.k.isa.panel, self.k.isa.lanes)


def round_rows(k: Kernel, x: Buffer, how: Norm | None, layout: Layout, multiple: int) -> Rounded:
    """There is room for a whole `multiple` of rows."""
    rows, width, dot = math.prod(x.shape[:-1]), x.shape[-1], dot_for(k.isa, layout.precision)
    runs, blocks = width // layout.run, layout.run // BLOCK
    pitch = (width // dot.depth // _LINE | 1) * _LINE  # odd, so that rows fall in different sets of the cache
    found = Rounded(
        k.workspace(ceil_div(rows, multiple) * multiple, pitch, dtype="int32"),
        k.workspace(rows, runs),
        k.workspace(rows, runs, dtype="int32"),
    )

    def round_row(row: Expr) -> None:
        values, turned = read_row(k, x, k.let(row * width), width, how), k.local(layout.run)
        with k.loop(0, runs) as run:
            bits, sums = k.zeros(1, "int32"), k.zeros(1, "int32")
            lanes = k.isa.lanes
            with k.loop(0, blocks) as block:
                turned.store(block * BLOCK, _rotate(k, values((run * blocks + block) * BLOCK, BLOCK)))
                for offset in range(0, BLOCK, lanes):
                    more = magnitude_bits(turned.load(block * BLOCK + offset, lanes))
                    bits.store(0, tirx.max(bits.load(0, lanes), more))
            largest = k.let(view(across_lanes("smax", bits.load(0, lanes)), "float32"))
            first = k.let(row * pitch + run * (layout.run // dot.depth))
            with k.loop(0, layout.run // _LINE) as step:
                quants = k.let(rounded(turned.load(step * _LINE, _LINE), largest, dot.largest_input))
                found.quants.store(first + step * (_LINE // dot.depth), as_words(quants, dot.depth))
                for offset in range(0, _LINE, lanes):
                    part = tirx.Shuffle([quants], list(range(offset, offset + lanes)))
                    sums.store(0, sums.load(0, lanes) + part)
            found.scales.store(row * runs + run, largest * (1 / dot.largest_input / math.sqrt(BLOCK)))
            found.starts.store(row * runs + run, across_lanes("add", sums.load(0, lanes)) * -layout.offset)

    k.each(rows, ROWS_WORTH_THREADS, round_row)
    return found


def _rotate(k: Kernel, block: Expr) -> Expr:
    """The fast Walsh-Hadamard transform, but for its factor."""

    def signed(vector: Expr, signs: Iterable[float]) -> Expr:
        return vector * tirx.Shuffle([tirx.const(sign, "float32") for sign in signs], list(range(BLOCK)))

    block = k.let(signed(block, SIGNS))
    for level in range(BLOCK.bit_length() - 1):
        partner = tirx.Shuffle([block], [lane ^ 1 << level for lane in range(BLOCK)])
        block = k.let(signed(block, ((-1.0) ** (lane >> level & 1) for lane in range(BLOCK))) + partner)
    return block


def add_run(totals: Buffer, at: Expr, sums: Expr, scale: Expr, factor: Expr) -> None:
    """The one place that scales, so that vectors and AMX give the same bits."""
    totals.store(at, cast(sums, "float32") * (scale * factor) + totals.load(at, sums.ty.dtype.lanes))


def tile(k: Kernel, x: Rounded, weights: Panel, first: Expr, rows: int) -> Buffer:
    """As `Kernel.tile`, for `rows` rows from `first` on."""
    lanes, panel, layout, runs = k.isa.lanes, k.isa.panel, weights.layout, weights.runs
    dot, groups, cells = dot_for(k.isa, layout.precision), layout.run // GROUP, range(0, rows * panel, lanes)
    totals, lines = k.zeros(len(cells)), [k.let((first + row) * x.quants.shape[1]) for row in range(rows)]
    with k.loop(0, runs) as run:
        sums = k.local(rows * panel, "int32")
        for at in cells:
            sums.store(at, k.vector(x.starts.load((first + at // panel) * runs + run)))
        with k.loop(0, groups) as group:
            number = k.let(run * groups + group)
            near = k.zeros(len(cells), "int32") if dot.halves else sums  # 16 bits hold one group's sums

            def step(word: Expr, vectors: list[Expr]) -> None:
                columns = [k.let(as_words(vector, dot.depth)) for vector in vectors]
                for row, line in enumerate(lines):
                    inputs = k.let(k.vector(x.quants.load(line + number * (GROUP // dot.depth) + word)))
                    for column, weight in enumerate(columns):
                        at = row * panel + column * lanes
                        near.store(at, dot.add(near.load(at, lanes), weight, inputs))

            weights.group(number, rows == k.isa.tile_rows, step)
            for at in cells if dot.halves else ():
                sums.store(at, sums.load(at, lanes) + dot.total(near.load(at, lanes)))
        scales = weights.scales_of(run)
        for row in range(rows):
            factor = k.let(k.vector(x.scales.load((first + row) * runs + run)))
            for column, scale in enumerate(scales):
                at = row * panel + column * lanes
                add_run(totals, at, sums.load(at, lanes), scale, factor)
    return totals
