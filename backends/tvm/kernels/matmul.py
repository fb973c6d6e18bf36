"""Matmuls over packed weights, with the norm before them and the pointwise steps after them.

A convolution is the same matmul, with each output pixel a row that is gathered from the input in place.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from qplan.backends.tvm.kernels import amx, amx_pairs, floats, halves, pairs, rotated, staged
from qplan.backends.tvm.kernels.builder import Buffer, Expr, Kernel, ceil_div, least
from qplan.backends.tvm.kernels.functions import ACTIVATIONS, snap
from qplan.backends.tvm.kernels.integers import integer_tile, round_rows
from qplan.backends.tvm.kernels.norm import Norm, norm
from qplan.backends.tvm.packing import Layout, run_length

BLOCK_TILES = 8  # row tiles that share a panel while it is in the L2 cache


class Matrix(NamedTuple):
    packed: Any
    layout: Layout
    bias: Any = None
    params: Any = None  # the scale and zero point of its input, if that is an integer activation
    scales: Any = None  # one for each row, if its products are in 16 bits, or for each run if it is rotated


class MatmulStep(NamedTuple):
    """An activation; "Snap", with a scale and a zero point; or "Add" or "Mul", with a tensor of the result's
    shape, or a Matrix that multiplies the same input."""

    kind: str
    operand: Any = None


@dataclass(frozen=True)
class _Rows:
    """Row `r` is the items at `start(r) + sum(step * move)`: floats, or the records of rounded groups."""

    items: Buffer
    start: Callable[[Expr], Expr]
    depth: Sequence[Expr]
    moves: Sequence[Expr]
    split: amx_pairs.Split | None = None  # the same, for AMX


Input = _Rows | rotated.Rounded


def linear(
    k: Kernel, x: Buffer, how: Norm | None, matrix: Matrix, steps: Sequence[MatmulStep], out: Buffer
) -> None:
    def read(layout: Layout) -> Input:
        if layout.run:
            return rotated.round_rows(k, x, how, layout, amx.ROWS if k.isa.tiles else 1)
        return as_rows(k, *items_of(k, x, how, layout, matrix.params), layout, x.shape[-1])

    _multiply(k, read, matrix, steps, out, math.prod(x.shape[:-1]))


def batched(k: Kernel, a: Buffer, packed: Buffer, out: Buffer) -> None:
    *batch, rows, size = a.shape
    source = _Rows(a, lambda row: row * size, [size], [1])
    one_stream = replace(packed, shape=(1, math.prod(packed.shape[:-1]), k.isa.panel))
    _multiply(k, lambda _: source, Matrix(one_stream, Layout("fp32")), (), out, rows, math.prod(batch))


def convolution(
    k: Kernel,
    x: Buffer,
    matrix: Matrix,
    steps: Sequence[MatmulStep],
    geometry: Sequence[Sequence[int]],
    out: Buffer,
) -> None:
    """Channels last, on an input that is already padded."""
    window, strides, dilations = geometry

    def read(layout: Layout) -> _Rows:
        items, size = items_of(k, x, None, layout, matrix.params)
        pitches = [math.prod(x.shape[dim + 1 : -1]) * size for dim in range(len(x.shape) - 1)]

        def corner(row: Expr) -> Expr:
            offset = 0
            for count, stride, pitch in reversed([*zip(out.shape[1:-1], strides, pitches[1:], strict=True)]):
                offset, row = offset + row % count * stride * pitch, row // count
            return offset + row * pitches[0]

        moves = [dilation * pitch for dilation, pitch in zip(dilations, pitches[1:], strict=True)]
        if dilations[-1] == 1:  # a row of the window is then one run of memory
            return _Rows(items, corner, [*window[:-1], window[-1] * size], [*moves[:-1], 1])
        return _Rows(items, corner, [*window, size], [*moves, 1])

    _multiply(k, read, matrix, steps, out, math.prod(out.shape[:-1]))


def items_of(
    k: Kernel, x: Buffer, how: Norm | None, layout: Layout, params: Buffer | None
) -> tuple[Buffer, Expr]:
    """The input as weights in this layout need it, and the number of items in its last axis."""
    if layout == halves.LAYOUT:
        records = halves.round_rows(k, x, how)
        return records, records.shape[1]
    if layout.integer or layout.paired:
        records = pairs.round_rows(k, x, how) if layout.paired else round_rows(k, x, how, layout, params)
        return records, records.shape[1]
    if how is None:
        return x, x.shape[-1]
    normalised = k.workspace(*x.shape)
    norm(k, x, how, 1, normalised)
    return normalised, x.shape[-1]


def splits(k: Kernel, layout: Layout, columns: int) -> bool:
    """Whether many rows by such a matrix go to amx_pairs.py."""
    return k.isa.tiles and layout.paired and run_length(columns) % amx_pairs.STEP == 0


def as_rows(k: Kernel, items: Buffer, size: Expr, layout: Layout, columns: int) -> Input:
    """From what `items_of` gives, for a matrix with that many columns."""
    split = amx_pairs.split_rows(k, items) if splits(k, layout, columns) else None
    return _Rows(items, lambda row: row * size, [size], [1], split)


def matrices_of(matrix: Matrix, steps: Sequence[MatmulStep]) -> list[Matrix]:
    """All that multiply one input."""
    return [matrix, *(step.operand for step in steps if isinstance(step.operand, Matrix))]


def tile_height(k: Kernel, on_amx: bool) -> int:
    return amx.ROWS if k.isa.tiles and on_amx else k.isa.tile_rows


def filled(k: Kernel, columns: Expr, panel: Expr) -> Expr:
    """How many of a panel's columns are the result's."""
    width = k.isa.panel
    return (
        width
        if isinstance(columns, int) and columns % width == 0
        else k.let(least(columns - panel * width, width))
    )


def products(
    k: Kernel,
    sources: Mapping[Layout, Input],
    matrices: Sequence[Matrix],
    panel: Expr,
    rows: Expr,
    block: amx.Block,
    height: int,
) -> list[Buffer]:
    """A block of at most BLOCK_TILES tiles by one panel of each matrix. `rows` decides which tiles pay."""
    results = [k.local(height * BLOCK_TILES * k.isa.panel) for _ in matrices]
    for item, result in zip(matrices, results, strict=True):
        own = block if item is matrices[0] else block._replace(ahead=lambda _: None)
        _block(k, sources[item.layout], item._replace(params=matrices[0].params), panel, rows, own, result)
    return results


def _multiply(
    k: Kernel,
    read: Callable[[Layout], Input],
    matrix: Matrix,
    steps: Sequence[MatmulStep],
    out: Buffer,
    rows: Expr,
    batches: Expr = 1,
) -> None:
    width, columns = k.isa.panel, out.shape[-1]
    panels, matrices = ceil_div(columns, width), matrices_of(matrix, steps)
    others = [operand for kind, operand in steps if kind != "Snap" and isinstance(operand, Buffer)]
    sources = {layout: read(layout) for layout in dict.fromkeys(item.layout for item in matrices)}
    height = tile_height(k, any(isinstance(x, rotated.Rounded) or x.split for x in sources.values()))
    tiles = ceil_div(rows, height)
    blocks = ceil_div(tiles, BLOCK_TILES)
    with k.parallel(k.let(batches * blocks * panels)) as task:
        panel, block, batch = (
            k.let(part) for part in (task % panels, task // panels % blocks, task // panels // blocks)
        )
        # Blocks differ by at most one tile, so that the threads' shares are even.
        first = k.let(block * tiles // blocks * height)
        count = k.let(least((block + 1) * tiles // blocks * height, rows) - first)
        base = k.let(batch * rows + first)

        def fetch(row: Expr) -> None:
            """A panel's rows lie far apart, so the hardware sees no stream in them."""
            for tensor in (out, *others):
                tensor.fetch((base + row) * columns + panel * width, width)

        own = amx.Block(base, count, fetch)
        results = products(k, sources, matrices, batch * panels + panel, rows, own, height)
        own_columns = filled(k, columns, panel)
        with k.loop(0, count) as row:

            def write(lane: Expr, span: int) -> None:
                column = panel * width + lane
                offset = (base + row) * columns + column
                found = [
                    biased(result.load(row * width + lane, span), item.bias, column, span)
                    for item, result in zip(matrices, results, strict=True)
                ]
                out.store(offset, finish(k, found, steps, offset, span))

            k.spans(own_columns, write)


def _block(
    k: Kernel, source: Input, matrix: Matrix, panel: Expr, rows: Expr, block: amx.Block, results: Buffer
) -> None:
    """A block of the matmul's `rows`, by one panel."""
    if isinstance(source, rotated.Rounded):
        weights = rotated.Panel(k, matrix.packed, matrix.scales, matrix.layout, panel, rows == 1)
        on_vectors = partial(_by_tiles, k, partial(rotated.tile, k, source, weights), rows, block, results)
        if staged.suits(k.isa, matrix.layout):
            on_vectors = partial(staged.multiply, k, source, weights, block, results)
        k.branch(
            k.isa.tiles and rows >= amx.LEAST_ROWS,
            lambda: amx.multiply(k, source, weights, block, results),
            on_vectors,
        )
        return
    by_vectors = partial(_by_tiles, k, partial(_tile, k, source, matrix, panel), rows, block, results)
    if source.split is None:
        by_vectors()
    else:
        on_amx = partial(
            amx_pairs.multiply, k, source.split, matrix.packed, matrix.scales, panel, block, results
        )
        k.branch(rows >= amx_pairs.LEAST_ROWS, on_amx, by_vectors)


def _by_tiles(
    k: Kernel, tile: Callable[[Expr, int], Buffer], rows: Expr, block: amx.Block, results: Buffer
) -> None:
    """Rows past the last whole tile take smaller ones."""
    lanes, height, width, (base, count, ahead) = k.isa.lanes, k.isa.tile_rows, k.isa.panel, block

    def multiply(row: Expr, size: int) -> None:
        for offset in range(size):
            ahead(row + offset)
        sums = tile(base + row, size)
        for offset in range(0, size * width, lanes):
            results.store(row * width + offset, sums.load(offset, lanes))

    with k.loop(0, count // height) as number:
        multiply(number * height, height)
    left = k.let(count % height)
    for size in (4, 2, 1):
        if size < height and (not isinstance(rows, int) or rows % height & size):
            k.branch(left % (2 * size) >= size, partial(multiply, count - left % (2 * size), size))


def _tile(k: Kernel, source: _Rows, matrix: Matrix, panel: Expr, first: Expr, size: int) -> Buffer:
    lanes, width, packed = k.isa.lanes, k.isa.panel, matrix.packed
    starts = [k.let(source.start(first + row)) for row in range(size)]

    def position(*steps: Expr) -> Expr:
        offset = panel
        for step, count in zip(steps, source.depth, strict=True):
            offset = offset * count + step
        return offset

    def item(row: int, *steps: Expr) -> Expr:
        return starts[row] + sum(step * move for step, move in zip(steps, source.moves, strict=True))

    def unit(number: Expr) -> Expr:
        offset = packed.unit(number)
        packed.stream(offset, width, reused=size == k.isa.tile_rows)
        return offset

    def words(run: Expr, word: Expr) -> list[Expr]:
        offset = unit(position(run) * (source.items.shape[2] - 1) + word)
        return [packed.load(offset + column, lanes) for column in range(0, width, lanes)]

    def weights(*steps: Expr) -> list[Expr]:
        return floats.vectors(k, packed, matrix.layout, unit(position(*steps)))

    if matrix.layout == halves.LAYOUT:
        return halves.tile(k, size, source.items, item, packed, matrix.scales, panel)
    if matrix.layout.integer:
        return integer_tile(
            k, size, source.depth, source.items, item, packed, matrix.layout, position, matrix.params
        )
    if matrix.layout.paired:
        return pairs.pair_tile(
            k,
            size,
            source.items,
            item,
            words,
            packed.shape[0],
            lambda column: matrix.scales.load(panel * width + column, lanes),
        )
    load = source.items.load
    return k.tile(size, width // lanes, source.depth, lambda *at: load(item(*at)), weights, packed.shape[0])


def biased(sums: Expr, bias: Buffer | None, column: Expr, span: int) -> Expr:
    return sums if bias is None else sums + bias.load(column, span)


def finish(k: Kernel, sums: list[Expr], steps: Sequence[MatmulStep], offset: Expr, span: int) -> Expr:
    value, *siblings = sums
    for kind, operand in steps:
        if operand is None:
            value = ACTIVATIONS[kind](k.let(value))
        elif kind == "Snap":
            value = snap(value, operand.load(0), operand.load(1))
        else:
            other = siblings.pop(0) if isinstance(operand, Matrix) else operand.load(offset, span)
            value = value + other if kind == "Add" else value * other
    return value
