"""The products of rotated.py on Intel's AMX, which multiplies whole tiles of bytes. The bits are the same."""

from collections.abc import Callable

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from qplan.backends.tvm.kernels.builder import Buffer, Expr, Kernel, ceil_div, index, least, view
from qplan.backends.tvm.kernels.functions import like
from qplan.backends.tvm.kernels.rotated import Panel, Rounded, add_run
from qplan.data.weights import GROUP

_SIDE = 16  # a register holds that many rows of that many words
ROWS = 2 * _SIDE  # four registers of sums, two of inputs and two of weights
LEAST_ROWS = 24  # vectors are quicker with fewer
_INPUTS, _WEIGHTS = 4, 6  # the first register of each


def product(
    k: Kernel,
    x: Rounded,
    weights: Panel,
    base: Expr,
    count: Expr,
    ahead: Callable[[Expr], None],
    totals: Buffer,
) -> None:
    """`count` rows from `base` on, by one panel."""
    panel, words, pitch = k.isa.panel, weights.layout.run // 4, x.codes.shape[1]
    right, sums = k.local(words * panel, "int32"), k.local(ROWS * panel, "int32")
    with k.loop(0, count * 2) as line:
        totals.store(line * _SIDE, k.vector(0.0))
    _configure(k)
    with k.loop(0, weights.runs) as run:
        _unpack(k, weights, run, right)
        scales = weights.scales_of(run)
        with k.loop(0, ceil_div(count, ROWS)) as tile:
            _multiply(k, x.codes, k.let((base + tile * ROWS) * pitch + run * words), right, sums)
            with k.loop(0, least(count - tile * ROWS, ROWS)) as line:
                row = k.let(tile * ROWS + line)
                k.branch(run == 0, lambda: ahead(row))
                factor = k.let(k.vector(x.scales.load((base + row) * weights.runs + run)))
                for half, scale in enumerate(scales):
                    found = sums.load(line * panel + half * _SIDE, _SIDE)
                    add_run(totals, row * panel + half * _SIDE, found, scale, factor)
    _do("tilerelease")  # or Linux saves 8 KiB more at each switch


def _configure(k: Kernel) -> None:
    """Palette 1, with every register at its full size: see LDTILECFG in Intel's manual."""
    fields = bytes([1, *[0] * 15, *[4 * _SIDE, 0] * 8, *[0] * 16, *[_SIDE] * 8, *[0] * 8])
    config = k.local(len(fields) // 4, "int32")
    for word, value in enumerate(memoryview(fields).cast("i")):
        config.store(word, tirx.const(value, "int32"))
    _do("ldtilecfg", tirx.address_of(config.load(0)))


def _unpack(k: Kernel, weights: Panel, run: Expr, right: Buffer) -> None:
    """One run, as signed bytes: [words, panel]."""
    groups = weights.layout.run // GROUP
    with k.loop(0, groups) as group:

        def step(word: Expr, vectors: list[Expr]) -> None:
            for half, vector in enumerate(vectors):
                signed = view(vector, "uint8") - like(vector, weights.layout.offset, "uint8")
                right.store((group * (GROUP // 4) + word) * k.isa.panel + half * _SIDE, view(signed, "int32"))

        weights.group(run * groups + group, False, step)


def _multiply(k: Kernel, left: Buffer, corner: Expr, right: Buffer, sums: Buffer) -> None:
    panel, pitch = k.isa.panel, left.shape[1]

    def move(name: str, register: int, buffer: Buffer, offset: Expr, words: int) -> None:
        _do(name, register, tirx.address_of(buffer.load(offset)), index(4 * words))

    cells = [(row, column) for row in range(2) for column in range(2)]
    for register in range(len(cells)):
        _do("tilezero", register)
    with k.loop(0, right.shape[0] // panel // _SIDE) as step:
        for register, (row, column) in enumerate(cells):
            if not column:
                move("tileloadd64", _INPUTS + row, left, corner + (row * pitch + step) * _SIDE, pitch)
            if not row:
                move("tileloadd64", _WEIGHTS + column, right, (step * panel + column) * _SIDE, panel)
            _do("tdpbssd", register, _INPUTS + row, _WEIGHTS + column)
    for register, (row, column) in enumerate(cells):
        move("tilestored64", register, sums, (row * panel + column) * _SIDE, panel)


def _do(name: str, *operands: Expr) -> None:
    """A Python number names a register."""
    given = (tirx.const(item, "int8") if isinstance(item, int) else item for item in operands)
    T.evaluate(tirx.call_llvm_intrin("void", f"llvm.x86.{name}", *given))
