"""Matrix products over weights packed as [panels, depth, panel], which a tile reads as one stream.

A convolution is the same product, with each output pixel a row that is gathered from the input in place.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from qplan.backends.tvm.kernels.builder import Buffer, Expr, Kernel, ceil_div, least
from qplan.backends.tvm.kernels.functions import ACTIVATIONS

_BLOCK_TILES = 8  # row tiles that share a panel while it is in the L2 cache
_LINE = 16  # floats in a cache line
_PREFETCH = 1024  # floats ahead; the hardware's own prefetcher stops at each page

Finish = Callable[[Expr, Expr, Expr, int], Expr]  # (sums, offset in the result, column, lanes)


def linear(k: Kernel, x: Buffer, packed: Buffer, bias: Buffer | None, *rest: Any) -> None:
    *others, out, steps = rest
    depth = x.shape[-1]
    finish = _epilogue(k, bias, steps, others)
    _product(k, packed, out, 1, math.prod(x.shape[:-1]), [depth], lambda row: row * depth, [1], x, finish)


def batched(k: Kernel, a: Buffer, packed: Buffer, out: Buffer) -> None:
    *batch, rows, depth = a.shape
    _product(
        k,
        packed,
        out,
        math.prod(batch),
        rows,
        [depth],
        lambda row: row * depth,
        [1],
        a,
        lambda sums, *_: sums,
    )


def convolution(k: Kernel, x: Buffer, packed: Buffer, bias: Buffer | None, *rest: Any) -> None:
    """Channels last, on an input that is already padded."""
    *others, out, steps, window, strides, dilations = rest
    pitches = [math.prod(x.shape[dim + 1 :]) for dim in range(len(x.shape) - 1)]

    def corner(row: Expr) -> Expr:
        offset = 0
        for size, stride, pitch in reversed(list(zip(out.shape[1:-1], strides, pitches[1:], strict=True))):
            offset, row = offset + row % size * stride * pitch, row // size
        return offset + row * pitches[0]

    depth = [*window, x.shape[-1]]
    moves = [*(dilation * pitch for dilation, pitch in zip(dilations, pitches[1:], strict=True)), 1]
    if dilations[-1] == 1:  # a row of the window is then one run of memory
        depth, moves = [*depth[:-2], depth[-2] * depth[-1]], [*moves[:-2], 1]
    _product(
        k,
        packed,
        out,
        1,
        math.prod(out.shape[:-1]),
        depth,
        corner,
        moves,
        x,
        _epilogue(k, bias, steps, others),
    )


def _epilogue(k: Kernel, bias: Buffer | None, steps: Sequence[str], others: Sequence[Buffer]) -> Finish:
    def finish(value: Expr, offset: Expr, column: Expr, lanes: int) -> Expr:
        value = value if bias is None else value + bias.load(column, lanes)
        for step, other in zip(steps, others, strict=True):
            if other is None:
                value = ACTIVATIONS[step](k.let(value))
            else:
                value = (
                    value + other.load(offset, lanes) if step == "Add" else value * other.load(offset, lanes)
                )
        return value

    return finish


def _product(
    k: Kernel,
    packed: Buffer,
    out: Buffer,
    batches: Expr,
    rows: Expr,
    depth: Sequence[Expr],
    row_start: Callable[[Expr], Expr],
    moves: Sequence[Expr],
    a: Buffer,
    finish: Finish,
) -> None:
    """Row `r` of `a` is the elements at `row_start(r) + sum(step * move)`, for each step of `depth`."""
    lanes, height, width = k.isa.lanes, k.isa.tile_rows, k.isa.panel
    columns, panels = out.shape[-1], packed.shape[-3]
    tiles = ceil_div(rows, height)
    blocks = ceil_div(tiles, _BLOCK_TILES)
    with k.parallel(batches * blocks * panels) as task:
        panel, block, batch = (
            k.let(part) for part in (task % panels, task // panels % blocks, task // panels // blocks)
        )
        # Blocks differ by at most one tile, so that the threads' shares are even.
        first = k.let(block * tiles // blocks * height)
        count = k.let(least((block + 1) * tiles // blocks * height, rows) - first)
        base = k.let(batch * rows + first)
        results = k.local(height * _BLOCK_TILES * width)

        def weights(*steps: Expr) -> list[Expr]:
            offset = batch * panels + panel
            for step, size in zip(steps, depth, strict=True):
                offset = offset * size + step
            for line in range(0, width, _LINE):
                packed.prefetch(offset * width + line + _PREFETCH)
            return [packed.load(offset * width + column, lanes) for column in range(0, width, lanes)]

        def multiply(row: Expr, size: int) -> None:
            starts = [k.let(row_start(base + row + offset)) for offset in range(size)]

            def element(offset: int, *steps: Expr) -> Expr:
                return a.load(
                    starts[offset] + sum(step * move for step, move in zip(steps, moves, strict=True))
                )

            sums = k.tile(size, k.isa.tile_vectors, depth, element, weights)
            for offset in range(0, size * width, lanes):
                results.store(row * width + offset, sums.load(offset, lanes))

        with k.loop(0, count // height) as tile:
            multiply(tile * height, height)
        left = k.let(count % height)
        for size in (4, 2, 1):
            if size < height and (not isinstance(rows, int) or rows % height & size):
                k.branch(left % (2 * size) >= size, partial(multiply, count - left % (2 * size), size))

        whole = isinstance(columns, int) and columns % width == 0
        filled = width if whole else k.let(least(columns - panel * width, width))
        with k.loop(0, count) as row:

            def write(column: Expr, span: int) -> None:
                offset = (base + row) * columns + panel * width + column
                out.store(
                    offset,
                    finish(results.load(row * width + column, span), offset, panel * width + column, span),
                )

            k.spans(filled, write)
