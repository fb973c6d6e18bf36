"""The first k elements along an axis, by a heap sort. TVM's own is in a library that a device does not load.

Of equal elements the earlier comes first, as ONNX has it. NaN is the largest, as in PyTorch.
"""

import math

import numpy as np
from tvm import tirx
from tvm.script.ir_builder import tirx as T

from qplan.backends.tvm.kernels.builder import Buffer, Expr, Kernel, cast, index, view
from qplan.backends.tvm.kernels.norm import ROWS_WORTH_THREADS


def top_k(k: Kernel, x: Buffer, values: Buffer, indices: Buffer, axis: int, largest: bool) -> None:
    length, count, stride = x.shape[axis], indices.shape[axis], math.prod(x.shape[axis + 1 :])

    def select(row: Expr) -> None:
        source, target = (k.let(row // stride * size * stride + row % stride) for size in (length, count))

        def element(position: Expr) -> Expr:
            return x.load(source + position * stride)

        def kept(rank: Expr) -> Expr:
            return indices.load(target + rank * stride)

        def keep(rank: Expr, position: Expr) -> None:
            indices.store(target + rank * stride, position)

        def precedes(a: Expr, b: Expr) -> Expr:
            first, second = (_ordered(k, element(position)) for position in (a, b))
            return tirx.Select(first == second, a < b, first > second if largest else first < second)

        def sift(start: Expr, size: Expr, position: Expr) -> None:
            """Puts `position` into the heap, at `start` or below. Its root is the last of those kept."""
            held, hole, child = k.let(position), k.local(1, "int64"), k.local(1, "int64")
            hole.store(0, index(start))
            child.store(0, 2 * index(start) + 1)

            def descend() -> None:
                keep(hole.load(0), kept(child.load(0)))
                hole.store(0, child.load(0))
                child.store(0, 2 * child.load(0) + 1)

            with T.While(child.load(0) < size):
                left, right = k.let(child.load(0)), k.let(tirx.min(child.load(0) + 1, index(size) - 1))
                child.store(0, tirx.Select(precedes(kept(left), kept(right)), right, left))
                k.branch(precedes(held, kept(child.load(0))), descend, lambda: child.store(0, index(size)))
            keep(hole.load(0), held)

        with k.loop(0, count) as step:
            sift(count - 1 - step, count, count - 1 - step)
        with k.loop(count, length) as position:
            k.branch(precedes(position, kept(0)), lambda: sift(0, count, position))
        with k.loop(1, count) as step:
            last = k.let(kept(0))
            sift(0, count - step, kept(count - step))
            keep(count - step, last)
        with k.loop(0, count) as rank:
            values.store(target + rank * stride, element(kept(rank)))

    if not isinstance(count, int) or count:
        k.each(math.prod(x.shape[:axis]) * stride, ROWS_WORTH_THREADS, select)


def _ordered(k: Kernel, value: Expr) -> Expr:
    """An integer in the order of the value. TVM's simplifier rewrites comparisons as if nothing were NaN."""
    if not (dtype := str(value.ty.dtype)).startswith("float"):
        return value
    integer = dtype.replace("float", "int")
    bits, infinity = k.let(cast(view(value, integer), "int64")), int(np.array(np.inf, dtype).view(integer))
    magnitude = k.let(bits & index(np.iinfo(integer).max))
    signed = tirx.Select(bits < 0, -magnitude, magnitude)
    return k.let(tirx.Select(magnitude > index(infinity), index(infinity + 1), signed))
