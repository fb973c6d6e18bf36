"""A thin layer over TVM's IR builder: flat buffers, explicit vectors, and loops as `with` blocks."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import DataType, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from qplan.backends.tvm.isa import Isa
from qplan.backends.tvm.packing import STREAMS

Expr = Any  # a TIR expression, or a Python number
SCHEDULED = "tirx.is_scheduled"
_OPAQUE = 8  # Relax's pattern for a kernel that nothing may be fused into
_LINE_BITS = 512
_AHEAD_LINES = 64  # of all streams together. The hardware's own prefetcher stops at each page
TO_L1, TO_L2, NON_TEMPORAL = 3, 2, 0  # LLVM's localities. The L2 cache keeps more misses in flight


def index(number: Expr) -> Expr:
    return tirx.const(number, "int64") if isinstance(number, int) else number


def least(a: Expr, b: Expr) -> Expr:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.min(index(a), index(b))


def ceil_div(a: Expr, b: int) -> Expr:
    return (a + (b - 1)) // b


def largest_divisor(number: int, most: int) -> int:
    return max(each for each in range(1, most + 1) if number % each == 0)


def lanes_of(value: Expr) -> int:
    return value.ty.dtype.lanes


def _type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"{element}x{lanes}"


def cast(value: Expr, element: str) -> Expr:
    """Converts each lane."""
    dtype = _type(element, lanes_of(value))
    return value if str(value.ty.dtype) == dtype else tirx.Cast(dtype, value)


def view(value: Expr, element: str) -> Expr:
    """The same bits, as lanes of another type."""
    dtype = _type(element, lanes_of(value) * value.ty.dtype.bits // DataType(element).bits)
    return value if str(value.ty.dtype) == dtype else tirx.reinterpret(dtype, value)


@dataclass(frozen=True)
class Buffer:
    """Addressed by flat offset. Static sizes in `shape` are Python ints."""

    flat: Any
    shape: tuple[Expr, ...]
    dtype: str

    def load(self, offset: Expr, lanes: int = 1) -> Expr:
        return self.flat[index(offset) if lanes == 1 else tirx.Ramp(index(offset), index(1), lanes)]

    def floats(self, offset: Expr, lanes: int = 1) -> Expr:
        return cast(self.load(offset, lanes), "float32")

    def store(self, offset: Expr, value: Expr) -> None:
        lanes = lanes_of(value)
        T.buffer_store(
            self.flat, value, [index(offset) if lanes == 1 else tirx.Ramp(index(offset), index(1), lanes)]
        )

    def unit(self, number: Expr) -> Expr:
        """Where a unit of a packed matrix begins: see packing.py."""
        streams, length, size = self.shape
        return (number % streams * length + number // streams) * size

    def stream(self, offset: Expr, count: int, reused: bool, locality: int = TO_L2) -> None:
        """For a loop that reads `count` elements from here: fetches those that it will soon read.

        What is `reused` is mostly in the L2 cache already.
        """
        ahead = _AHEAD_LINES // max(2, self.shape[0])
        self.fetch(offset + ahead * self._line, count, TO_L1 if reused else locality)

    def gather(self, start: Expr, size: Expr, done: Expr, count: int) -> None:
        """Fetches `count` more elements of a region that a later loop reads, as several streams."""
        for line in range(0, count, self._line):
            number = (done + line) // self._line
            self.fetch(start + number % STREAMS * (size // STREAMS) + number // STREAMS * self._line, 1)

    def fetch(self, offset: Expr, count: int, locality: int = TO_L2) -> None:
        read, level, data = (tirx.const(flag, "int32") for flag in (0, locality, 1))
        for line in range(0, count, self._line):
            address = tirx.address_of(self.load(offset + line))
            T.evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, read, level, data))

    @property
    def _line(self) -> int:
        return _LINE_BITS // DataType(self.dtype).bits


class Kernel:
    def __init__(self, isa: Isa) -> None:
        self.isa = isa

    @staticmethod
    def build(isa: Isa, types: Sequence[tuple[str, Sequence[int | None]]], write: Callable[..., None]) -> Any:
        """`write(kernel, *buffers)` gets a buffer for each (dtype, shape)."""
        with IRBuilder() as builder, T.prim_func(is_private=True, s_tir=True):
            T.func_attr({"tirx.noalias": True, SCHEDULED: True, "op_pattern": _OPAQUE})
            parameters = [_parameter(*given) for given in types]
            with T.sblock("root", no_realize=False):
                T.reads([])
                T.writes([])
                write(Kernel(isa), *(_flat(*given) for given in parameters))
        return builder.get()

    def local(self, size: int, dtype: str = "float32") -> Buffer:
        """On the stack; in registers, if every offset is a constant."""
        on_stack = {"disable_lower_builtin": True}  # TVM would take a kilobyte or more from the heap
        line = _LINE_BITS // DataType(dtype).bits
        if size <= line:
            flat = T.alloc_buffer((size,), dtype, scope="local", layout=None, annotations=on_stack)
            return Buffer(flat, (size,), dtype)
        # TVM aligns to 16 bytes unless the type asks for more, and a vector across two lines costs double.
        lines = T.alloc_buffer(
            (ceil_div(size, line),), _type(dtype, line), scope="local", layout=None, annotations=on_stack
        )
        return Buffer(
            T.decl_buffer((size,), dtype, data=lines.data, scope="local", layout=None), (size,), dtype
        )

    def workspace(self, *shape: Expr, dtype: str = "float32") -> Buffer:
        size = math.prod(shape)
        size = index(size) if isinstance(size, int) else T.Bind(size)  # an extent may not read a buffer
        return Buffer(T.alloc_buffer((size,), dtype, layout=None), shape, dtype)

    def let(self, value: Expr) -> Expr:
        """Computes a value once.

        An integer goes through a local cell, which LLVM removes. Given a plain binding, TVM's simplifier
        would substitute it into every index, and take seconds over each kernel.
        """
        if isinstance(value, int):
            return value
        if str(value.ty.dtype) != "int64":
            return T.Bind(value)
        cell = self.local(1, "int64")
        cell.store(0, value)
        return cell.load(0)

    def loop(self, start: Expr, stop: Expr) -> Any:
        return T.serial(index(start), index(stop))

    @contextlib.contextmanager
    def loops(self, counts: Sequence[Expr]) -> Iterator[list[Expr]]:
        with contextlib.ExitStack() as nest:
            yield [nest.enter_context(self.loop(0, count)) for count in counts]

    def parallel(self, count: Expr) -> Any:
        """The pool deals the iterations out in contiguous shares, and its threads steal from each other."""
        return T.parallel(index(0), index(count))

    def each(self, count: Expr, worth_threads: int, body: Callable[[Expr], None]) -> None:
        """A loop that is parallel from `worth_threads` iterations up."""

        def run(loop: Callable[[], Any]) -> None:
            with loop() as item:
                body(item)

        self.branch(
            count >= worth_threads,
            lambda: run(lambda: self.parallel(count)),
            lambda: run(lambda: self.loop(0, count)),
        )

    def branch(
        self, condition: Expr, then: Callable[[], None], otherwise: Callable[[], None] | None = None
    ) -> None:
        """A condition that is known now leaves only its own side in the kernel."""
        if isinstance(condition, bool):
            if taken := then if condition else otherwise:
                taken()
            return
        with T.If(condition):
            with T.Then():
                then()
            if otherwise:
                with T.Else():
                    otherwise()

    def vector(self, scalar: Expr) -> Expr:
        scalar = tirx.const(scalar, "float32") if isinstance(scalar, int | float) else scalar
        return tirx.Broadcast(scalar, self.isa.lanes)

    def spans(self, count: Expr, body: Callable[[Expr, int], None], vectors: int = 1) -> None:
        """Calls `body(offset, lanes)` over runs of whole vectors, then over the elements that are left."""
        lanes = self.isa.lanes * vectors
        with self.loop(0, count // lanes) as step:
            body(step * lanes, lanes)
        if not isinstance(count, int) or count % lanes:
            with self.loop(count // lanes * lanes, count) as offset:
                body(offset, 1)

    def tile(
        self,
        rows: int,
        vectors: int,
        depth: Sequence[Expr],
        a: Callable[..., Expr],
        b: Callable[..., list[Expr]],
        unroll: int = 1,
        add: Callable[[Expr, Expr, Expr], Expr] | None = None,
    ) -> Buffer:
        """The register tile that every product is made of: `sum over *k of a(row, *k) * b(*k)[vector]`.

        Given `add(sums, b, a)`, it is of int32 words.
        """
        lanes, step_of = self.isa.lanes, add or (lambda sums, right, left: left * right + sums)
        sums = self.zeros(rows * vectors, "int32" if add else "float32")

        def accumulate(*steps: Expr) -> None:
            columns = b(*steps)
            weight = functools.cache(lambda column: self.let(columns[column]))
            factor = functools.cache(lambda row: self.let(self.vector(a(row, *steps))))
            # The shorter side stays in registers while the longer one passes through.
            cells = itertools.product(range(rows), range(vectors))
            for row, column in sorted(cells, key=lambda cell: cell[rows < vectors]):
                offset = (row * vectors + column) * lanes
                sums.store(offset, step_of(sums.load(offset, lanes), weight(column), factor(row)))

        with self.loops([*depth[:-1], depth[-1] // unroll]) as (*outer, last):
            for step in range(unroll):
                accumulate(*outer, last * unroll + step)
        return sums

    def zeros(self, vectors: int, dtype: str = "float32") -> Buffer:
        cleared = self.local(vectors * self.isa.lanes, dtype)
        for offset in range(0, cleared.shape[0], self.isa.lanes):
            cleared.store(offset, self.vector(tirx.const(0, dtype)))
        return cleared


def _parameter(dtype: str, sizes: Sequence[int | None]) -> tuple[Any, str, tuple[Expr, ...]]:
    shape = tuple(tirx.Var("n", "int64") if size is None else size for size in sizes)
    return (
        T.arg("tensor", tirx.decl_buffer([index(size) for size in shape], dtype, layout=None)),
        dtype,
        shape,
    )


def _flat(parameter: Any, dtype: str, shape: tuple[Expr, ...]) -> Buffer:
    flat = T.decl_buffer((index(math.prod(shape)),), dtype, data=parameter.data, layout=None)
    return Buffer(flat, shape, dtype)
