"""Turns the codes of packed integer weights into bytes, in registers. packing.py describes the planes.

A code of a lookup table becomes its level by a byte shuffle, which holds sixteen entries.
"""

import functools
from collections.abc import Callable, Sequence

from tvm import tirx

from qplan.backends.tvm.isa import Isa
from qplan.backends.tvm.kernels.builder import Buffer, Expr, Kernel, lanes_of, view
from qplan.backends.tvm.kernels.functions import like
from qplan.backends.tvm.packing import OCTET, Layout
from qplan.data.formats import GROUP
from qplan.data.weights import levels_by_code

_ENTRIES = 16
_PSHUFB = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}


def unpack(
    k: Kernel, packed: Buffer, layout: Layout, block: Expr, each: Callable[[Expr, list[Expr]], None]
) -> None:
    """Calls `each(step, registers)` for the steps of the group at `block`, in order.

    The registers hold a step's [panel, depth] integers as bytes, still with their offset.
    """
    size = k.isa.panel * layout.depth
    width, first = min(size, 4 * k.isa.lanes), block if layout.run else block + 2 * k.isa.panel
    tables = _tables(k, layout, width)
    with k.loop(0, GROUP // layout.depth // OCTET) as octet:
        start = k.let(first + octet * (layout.format.bits * size))

        @functools.cache
        def plane(at: int, number: int) -> Expr:
            if number == layout.format.bits == 3:
                parts = (_bits(plane(at, bit), 3 - bit, 0x11 << bit) for bit in range(3))
                return k.let(functools.reduce(lambda a, b: a | b, parts))
            return k.let(packed.load(start + number * size + at, width))

        for step in range(OCTET):
            found = (
                _step(k, layout, tables, functools.partial(plane, at), step) for at in range(0, size, width)
            )
            each(octet * OCTET + step, [k.let(register) for register in found])


def unpacked(k: Kernel, packed: Buffer, layout: Layout, block: Expr) -> Buffer:
    """The bytes of one group, on the stack: [GROUP / depth, panel, depth]."""
    group = k.local(GROUP * k.isa.panel, "uint8")

    def store(step: Expr, registers: list[Expr]) -> None:
        for number, register in enumerate(registers):
            group.store(step * (k.isa.panel * layout.depth) + number * lanes_of(register), register)

    unpack(k, packed, layout, block, store)
    return group


def by_vector(k: Kernel, layout: Layout, registers: Sequence[Expr]) -> list[Expr]:
    """A step as int8: `depth` for each of a vector's rows."""
    size = k.isa.lanes * layout.depth
    return [
        view(_part(each, at, size), "int8") for each in registers for at in range(0, lanes_of(each), size)
    ]


def _tables(k: Kernel, layout: Layout, width: int) -> list[Expr]:
    """The first half of the levels, or all if one shuffle holds them, as its operands."""
    levels = [(level + layout.offset) % 256 for level in levels_by_code(layout.precision)]
    levels = levels[: len(levels) // 2] if len(levels) > _ENTRIES else (levels * 2)[:_ENTRIES]
    words = [tirx.const(word, "int32") for word in memoryview(bytes(levels)).cast("i")]
    # A twin's vectors may be wider than this machine's.
    native = 64 if "avx512bw" in k.isa.flags else 32 if "avx2" in k.isa.flags else _ENTRIES
    count = min(max(width, _ENTRIES), native) // 4
    parts = (words[at : at + 4] * (count // 4) for at in range(0, len(words), 4))
    return [k.let(view(tirx.Shuffle(part, list(range(count))), "uint8")) for part in parts]


def _step(k: Kernel, layout: Layout, tables: list[Expr], plane: Callable[[int], Expr], step: int) -> Expr:
    bits = layout.format.bits
    if bits == 8:
        return plane(step)
    low = k.let(_bits(plane(step // 2), 4 * (step % 2), 15))
    levels = [_shuffle(k.isa, table, low) for table in tables] or [low]
    if bits <= 4:
        return levels[0]

    def by_bit(bit: int, clear: Expr, set_: Expr) -> Expr:
        if k.isa.machine == "aarch64":  # it shifts bytes, and has too few registers for a mask of each step
            sign = view(plane(bit) << like(low, 7 - step, "uint8"), "int8")
            return clear ^ (clear ^ set_) & view(sign >> like(low, 7, "int8"), "uint8")
        return tirx.Select(tirx.EQ(_bits(plane(bit), 0, 1 << step), like(low, 0, "uint8")), clear, set_)

    # The other half of the levels are the complements of these.
    flip = by_bit(bits - 1, like(low, 0, "uint8"), like(low, (2 * layout.offset - 1) % 256, "uint8"))
    return (by_bit(4, *levels) if bits == 6 else levels[0]) ^ flip


def _bits(register: Expr, shift: int, mask: int) -> Expr:
    moved = register >> like(register, shift, "uint8") if shift else register
    return moved & like(register, mask, "uint8")


def _shuffle(isa: Isa, table: Expr, indices: Expr) -> Expr:
    """`table[index]` in each byte."""
    count, width = lanes_of(indices), lanes_of(table)
    name = f"x86.{_PSHUFB[width]}" if isa.machine == "x86_64" else "aarch64.neon.tbl1"
    parts = [
        tirx.call_llvm_pure_intrin(f"uint8x{width}", f"llvm.{name}", table, _part(indices, at, width))
        for at in range(0, count, width)
    ]
    return parts[0] if count == width else tirx.Shuffle(parts, list(range(count)))


def _part(vector: Expr, start: int, count: int) -> Expr:
    """Lanes from `start` on. A vector that is too short is repeated."""
    lanes = lanes_of(vector)
    if count == lanes:
        return vector
    return tirx.Shuffle([vector] * -(-count // lanes), list(range(start, start + count)))
