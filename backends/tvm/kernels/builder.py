"""A thin layer over TVM's IR builder: flat float buffers, explicit vectors, and loops as `with` blocks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from qplan.backends.tvm.isa import Isa

Expr = Any  # a TIR expression, or a Python number
SCHEDULED = "tirx.is_scheduled"
_OPAQUE = 8  # Relax's pattern for a kernel that nothing may be fused into


def index(number: Expr) -> Expr:
    return tirx.const(number, "int64") if isinstance(number, int) else number


def least(a: Expr, b: Expr) -> Expr:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.min(index(a), index(b))


def ceil_div(a: Expr, b: int) -> Expr:
    return (a + (b - 1)) // b


@dataclass(frozen=True)
class Buffer:
    """Addressed by flat offset. Static sizes in `shape` are Python ints."""

    flat: Any
    shape: tuple[Expr, ...]

    def load(self, offset: Expr, lanes: int = 1) -> Expr:
        return self.flat[index(offset) if lanes == 1 else tirx.Ramp(index(offset), index(1), lanes)]

    def store(self, offset: Expr, value: Expr) -> None:
        lanes = value.ty.dtype.lanes
        T.buffer_store(
            self.flat, value, [index(offset) if lanes == 1 else tirx.Ramp(index(offset), index(1), lanes)]
        )

    def prefetch(self, offset: Expr) -> None:
        read, all_levels, data = (tirx.const(flag, "int32") for flag in (0, 3, 1))
        T.evaluate(
            tirx.call_llvm_intrin(
                "void", "llvm.prefetch", tirx.address_of(self.load(offset)), read, all_levels, data
            )
        )


class Kernel:
    def __init__(self, isa: Isa) -> None:
        self.isa = isa

    @staticmethod
    def build(
        isa: Isa, types: Sequence[tuple[str, Sequence[int | None]] | None], write: Callable[..., None]
    ) -> Any:
        """`write(kernel, *buffers)` gets a buffer for each (dtype, shape), and None for each None."""
        with IRBuilder() as builder, T.prim_func(is_private=True, s_tir=True):
            T.func_attr({"tirx.noalias": True, SCHEDULED: True, "op_pattern": _OPAQUE})
            parameters = [given and _parameter(*given) for given in types]
            with T.sblock("root", no_realize=False):
                T.reads([])
                T.writes([])
                write(Kernel(isa), *(given and _flat(*given) for given in parameters))
        return builder.get()

    def local(self, size: int) -> Buffer:
        """On the stack; in registers, if every offset is a constant."""
        on_stack = {"disable_lower_builtin": True}  # TVM would take a kilobyte or more from the heap
        return Buffer(
            T.alloc_buffer((size,), "float32", scope="local", layout=None, annotations=on_stack), (size,)
        )

    def workspace(self, *shape: Expr) -> Buffer:
        return Buffer(T.alloc_buffer((index(math.prod(shape)),), "float32", layout=None), shape)

    def let(self, value: Expr) -> Expr:
        """Computes a value once.

        An integer goes through a local cell, which LLVM removes. Given a plain binding, TVM's simplifier
        would substitute it into every index, and take seconds over each kernel.
        """
        if isinstance(value, int):
            return value
        if str(value.ty.dtype) != "int64":
            return T.Bind(value)
        cell = T.alloc_buffer((1,), "int64", scope="local", layout=None)
        T.buffer_store(cell, value, [0])
        return cell[0]

    def loop(self, start: Expr, stop: Expr) -> Any:
        return T.serial(index(start), index(stop))

    def parallel(self, count: Expr) -> Any:
        """Each thread takes one contiguous share."""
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

    def spans(self, count: Expr, body: Callable[[Expr, int], None]) -> None:
        """Calls `body(offset, lanes)` over whole vectors, then over the elements that are left."""
        lanes = self.isa.lanes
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
    ) -> Buffer:
        """The register tile that every product is made of: `sum over *k of a(row, *k) * b(*k)[vector]`."""
        lanes = self.isa.lanes
        sums = self.local(rows * vectors * lanes)
        for offset in range(0, sums.shape[0], lanes):
            sums.store(offset, self.vector(0.0))

        def accumulate(*outer: Expr) -> None:
            if len(outer) < len(depth):
                with self.loop(0, depth[len(outer)]) as step:
                    accumulate(*outer, step)
                return
            weights = [self.let(vector) for vector in b(*outer)]
            for row in range(rows):
                factor = self.let(self.vector(a(row, *outer)))
                for column, weight in enumerate(weights):
                    offset = (row * vectors + column) * lanes
                    sums.store(offset, factor * weight + sums.load(offset, lanes))

        accumulate()
        return sums


def _parameter(dtype: str, sizes: Sequence[int | None]) -> tuple[Any, str, tuple[Expr, ...]]:
    shape = tuple(tirx.Var("n", "int64") if size is None else size for size in sizes)
    return (
        T.arg("tensor", tirx.decl_buffer([index(size) for size in shape], dtype, layout=None)),
        dtype,
        shape,
    )


def _flat(parameter: Any, dtype: str, shape: tuple[Expr, ...]) -> Buffer:
    return Buffer(T.decl_buffer((index(math.prod(shape)),), dtype, data=parameter.data, layout=None), shape)
