"""Intel's AMX, which multiplies tiles of bytes, and the matmuls of rotated.py on it, to the same bits."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from qplan.backends.tvm.kernels.builder import Buffer, Expr, Kernel, ceil_div, index, least, view
from qplan.backends.tvm.kernels.functions import like
from qplan.backends.tvm.kernels.rotated import Panel, Rounded, add_run
from qplan.data.formats import GROUP

SIDE = 16  # a register holds that many rows of that many words
ROWS = 2 * SIDE  # four registers of sums, two of inputs and two of weights
LEAST_ROWS = 24  # vectors are quicker with fewer
_INPUTS, _WEIGHTS = 4, 6  # the first register of each


class Block(NamedTuple):
    """The rows of one task."""

    base: Expr
    length: Expr
    ahead: Callable[[Expr], None]  # is called for each row, some time before it is written


def multiply(k: Kernel, x: Rounded, weights: Panel, block: Block, totals: Buffer) -> None:
    (base, count, ahead), panel, words = block, k.isa.panel, weights.layout.run // 4
    right, sums = k.local(words * panel, "int32"), k.local(ROWS * panel, "int32")
    with started(k, count, totals), k.loop(0, weights.runs) as run:
        _unpack(k, weights, run, right)
        scales = weights.scales_of(run)
        with k.loop(0, ceil_div(count, ROWS)) as tile:
            _multiply(k, x.quants, k.let((base + tile * ROWS) * x.quants.shape[1] + run * words), right, sums)
            with k.loop(0, least(count - tile * ROWS, ROWS)) as line:
                row = k.let(tile * ROWS + line)
                k.branch(run == 0, lambda: ahead(row))
                factor = k.let(k.vector(x.scales.load((base + row) * weights.runs + run)))
                for half, scale in enumerate(scales):
                    found = sums.load(line * panel + half * SIDE, SIDE)
                    add_run(totals, row * panel + half * SIDE, found, scale, factor)


@contextlib.contextmanager
def started(k: Kernel, rows: Expr, totals: Buffer) -> Iterator[None]:
    """With zero totals, and every register at its full size: see LDTILECFG in Intel's manual."""
    with k.loop(0, rows * (k.isa.panel // SIDE)) as line:
        totals.store(line * SIDE, k.vector(0.0))
    fields = bytes([1, *[0] * 15, *[4 * SIDE, 0] * 8, *[0] * 16, *[SIDE] * 8, *[0] * 8])
    config = k.local(len(fields) // 4, "int32")
    for word, value in enumerate(memoryview(fields).cast("i")):
        config.store(word, tirx.const(value, "int32"))
    do("ldtilecfg", tirx.address_of(config.load(0)))
    yield
    do("tilerelease")  # or Linux saves 8 KiB more at each switch


def do(name: str, *operands: Expr) -> None:
    """A Python number names a register."""
    given = (tirx.const(item, "int8") if isinstance(item, int) else item for item in operands)
    T.evaluate(tirx.call_llvm_intrin("void", f"llvm.x86.{name}", *given))


def load(register: int, words: Buffer, offset: Expr, pitch: int) -> None:
    do("tileloadd64", register, tirx.address_of(words.load(offset)), index(4 * pitch))


def store(register: int, words: Buffer, offset: Expr, pitch: int) -> None:
    do("tilestored64", register, tirx.address_of(words.load(offset)), index(4 * pitch))


def _unpack(k: Kernel, weights: Panel, run: Expr, right: Buffer) -> None:
    """One run, as signed bytes: [words, panel]."""
    groups = weights.layout.run // GROUP
    with k.loop(0, groups) as group:

        def step(word: Expr, vectors: list[Expr]) -> None:
            for half, vector in enumerate(vectors):
                signed = view(vector, "uint8") - like(vector, weights.layout.offset, "uint8")
                right.store((group * (GROUP // 4) + word) * k.isa.panel + half * SIDE, view(signed, "int32"))

        weights.group(run * groups + group, False, step)


def _multiply(k: Kernel, left: Buffer, corner: Expr, right: Buffer, sums: Buffer) -> None:
    panel, pitch = k.isa.panel, left.shape[1]
    cells = [(row, column) for row in range(2) for column in range(2)]
    for register in range(len(cells)):
        do("tilezero", register)
    with k.loop(0, right.shape[0] // panel // SIDE) as step:
        for register, (row, column) in enumerate(cells):
            if not column:
                load(_INPUTS + row, left, corner + (row * pitch + step) * SIDE, pitch)
            if not row:
                load(_WEIGHTS + column, right, (step * panel + column) * SIDE, panel)
            do("tdpbssd", register, _INPUTS + row, _WEIGHTS + column)
    for register, (row, column) in enumerate(cells):
        store(register, sums, (row * panel + column) * SIDE, panel)
