"""Matmuls with rotated integer weights. Rotation spreads an input's outliers, so one scale serves a long run
of it, and a matmul is little but dot instructions.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tvm import tirx

from qplan.backends.tvm.kernels.builder import NON_TEMPORAL, Buffer, Expr, Kernel, cast, ceil_div, view
from qplan.backends.tvm.kernels.dots import Dot, as_words, dot_for, words_in_halves
from qplan.backends.tvm.kernels.functions import across_lanes, magnitude_bits, rounded
from qplan.backends.tvm.kernels.integers import integers_at, step_codes
from qplan.backends.tvm.kernels.norm import ROWS_WORTH_THREADS, Norm, read_row
from qplan.backends.tvm.kernels.unpacking import by_vector, unpack, unpacked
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
    read_once: Expr  # the matmul has one row

    @property
    def runs(self) -> int:
        return self.scales.shape[1]

    @property
    def groups(self) -> int:
        """Of a run."""
        return self.layout.run // GROUP

    @property
    def dot(self) -> Dot:
        return dot_for(self.k.isa, self.layout.precision, rotated=True)

    @property
    def span(self) -> int:
        """The words between two calls of `flush`."""
        return words_in_halves(self.layout.precision) if self.dot.halves else 1

    def scales_of(self, run: Expr) -> list[Expr]:
        k = self.k
        start = k.let((self.number * self.runs + run) * k.isa.panel)
        self.scales.fetch(start + 4 * k.isa.panel, k.isa.panel)
        return [k.let(self.scales.floats(start + column, k.isa.lanes)) for column in self._columns]

    def unit(self, number: Expr) -> Expr:
        """Where the bytes of a group begin."""
        return self.k.let(self.packed.unit(self.k.let(self.number * (self.runs * self.groups) + number)))

    def bypasses_caches(self) -> Expr:
        """Whether its weights are best fetched so that they evict nothing. The executor knows the CPU."""
        if self.read_once is False or self.k.isa.machine != "x86_64":
            return False
        pays = self.k.let(tirx.call_extern("int32", "qplan_non_temporal_pays")) != 0
        return self.k.let(tirx.all(self.read_once, pays))

    def group(
        self, number: Expr, reused: bool, step: Callable[[Expr, list[Expr]], None], bypass: Expr = False
    ) -> None:
        """Calls `step(word, vectors)` for each word of one group. The int8 values keep their offset."""
        k, packed, block = self.k, self.packed, self.unit(number)

        def fetch(start: Expr, count: int) -> None:
            ahead = partial(packed.stream, start, count, reused)
            k.branch(bypass, partial(ahead, NON_TEMPORAL), ahead)

        if self.layout.format.levels:
            fetch(block, packed.shape[-1])
            unpack(
                k,
                packed,
                self.layout,
                block,
                lambda word, found: step(word, by_vector(k, self.layout, found)),
            )
            return
        pairs = GROUP // self.layout.depth // 2
        size = packed.shape[-1] // pairs
        with k.loop(0, pairs) as pair:
            fetch(block + pair * size, size)
            for half in range(2):
                vectors = [step_codes(k, packed, self.layout, block, pair, half, at) for at in self._columns]
                step(pair * 2 + half, vectors)

    @property
    def _columns(self) -> range:
        return range(0, self.k.isa.panel, self.k.isa.lanes)


def round_rows(k: Kernel, x: Buffer, how: Norm | None, layout: Layout, multiple: int) -> Rounded:
    """There is room for a whole `multiple` of rows."""
    rows, width, dot = math.prod(x.shape[:-1]), x.shape[-1], dot_for(k.isa, layout.precision, True)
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
                flipped = k.let(_signed(values((run * blocks + block) * BLOCK, BLOCK), SIGNS))
                turned.store(block * BLOCK, _hadamard(k, flipped))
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


def lookup(
    k: Kernel, packed: Buffer, layout: Layout, scales: Buffer, rows: int, ids: Buffer, out: Buffer
) -> None:
    """Rows of a packed matrix, rotated back. An id wraps around, which keeps a wrong one inside the table."""
    width, panel, groups = out.shape[-1], k.isa.panel, BLOCK // GROUP

    def copy(token: Expr) -> None:
        row, quants = k.let(cast(ids.load(token), "int64") % rows), k.local(BLOCK)
        index, lane = k.let(row // panel), k.let(row % panel)
        with k.loop(0, width // BLOCK) as block:
            with k.loop(0, groups) as part:
                start = k.let(packed.unit(k.let(index * (width // GROUP) + block * groups + part)))
                group = unpacked(k, packed, layout, start)
                with k.loop(0, GROUP) as column:
                    quants.store(part * GROUP + column, integers_at(k, group, layout, column, lane))
            scale = scales.floats((index * scales.shape[1] + block // (layout.run // BLOCK)) * panel + lane)
            turned = _signed(_hadamard(k, k.let(quants.load(0, BLOCK))), SIGNS)
            out.store(token * width + block * BLOCK, turned * tirx.Broadcast(scale * BLOCK**-0.5, BLOCK))

    k.each(math.prod(ids.shape), ROWS_WORTH_THREADS, copy)


def _signed(block: Expr, signs: Iterable[float]) -> Expr:
    return block * tirx.Shuffle([tirx.const(sign, "float32") for sign in signs], list(range(BLOCK)))


def _hadamard(k: Kernel, block: Expr) -> Expr:
    """The fast Walsh-Hadamard transform, but for its factor."""
    for level in range(BLOCK.bit_length() - 1):
        partner = tirx.Shuffle([block], [lane ^ 1 << level for lane in range(BLOCK)])
        block = k.let(_signed(block, ((-1.0) ** (lane >> level & 1) for lane in range(BLOCK))) + partner)
    return block


def add_run(totals: Buffer, at: Expr, sums: Expr, scale: Expr, factor: Expr) -> None:
    """The one place that scales, so that vectors and AMX give the same bits."""
    totals.store(at, cast(sums, "float32") * (scale * factor) + totals.load(at, sums.ty.dtype.lanes))


def flush(k: Kernel, dot: Dot, near: Buffer, sums: Buffer) -> None:
    """Moves the 16-bit sums of `near`, if the instruction has such, into `sums` before they can overflow."""
    lanes = k.isa.lanes
    for at in range(0, sums.shape[0], lanes) if dot.halves else ():
        sums.store(at, sums.load(at, lanes) + dot.total(near.load(at, lanes)))
        near.store(at, k.vector(tirx.const(0, "int32")))


def tile(k: Kernel, x: Rounded, weights: Panel, first: Expr, rows: int) -> Buffer:
    """As `Kernel.tile`, for `rows` rows from `first` on."""
    lanes, panel, runs = k.isa.lanes, k.isa.panel, weights.runs
    dot, groups, cells = weights.dot, weights.groups, range(0, rows * panel, lanes)
    totals, lines = k.zeros(len(cells)), [k.let((first + row) * x.quants.shape[1]) for row in range(rows)]
    bypass = rows == 1 and weights.bypasses_caches()
    with k.loop(0, runs) as run:
        sums = k.local(rows * panel, "int32")
        for at in cells:
            sums.store(at, k.vector(x.starts.load((first + at // panel) * runs + run)))
        with k.loop(0, groups) as group:
            number = k.let(run * groups + group)
            near = k.zeros(len(cells), "int32") if dot.halves else sums
            written = itertools.count(1)

            def step(word: Expr, vectors: list[Expr]) -> None:
                columns = [k.let(as_words(vector, dot.depth)) for vector in vectors]
                for row, line in enumerate(lines):
                    inputs = k.let(k.vector(x.quants.load(line + number * (GROUP // dot.depth) + word)))
                    for column, weight in enumerate(columns):
                        at = row * panel + column * lanes
                        near.store(at, dot.add(near.load(at, lanes), weight, inputs))
                if next(written) % weights.span == 0:
                    flush(k, dot, near, sums)

            weights.group(number, rows == k.isa.tile_rows, step, bypass)
        scales = weights.scales_of(run)
        for row in range(rows):
            factor = k.let(k.vector(x.scales.load((first + row) * runs + run)))
            for column, scale in enumerate(scales):
                at = row * panel + column * lanes
                add_run(totals, at, sums.load(at, lanes), scale, factor)
    return totals
