"""The matmuls of a mixture of experts. They read only the experts that some token has chosen.

A *choice* is one token's use of one expert. The choices are sorted by expert, so that each expert's rows lie
together, and matmul.py's tiles multiply them. A row's result does not depend on its neighbours, and a token's
results are summed in the order of its choices, so its bits are the same in any pass.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tvm import tirx

from qplan.backends.tvm.kernels import amx, amx_pairs, matmul, rotated
from qplan.backends.tvm.kernels.builder import Buffer, Expr, Kernel, ceil_div, index, least
from qplan.backends.tvm.kernels.matmul import MatmulStep, Matrix
from qplan.backends.tvm.packing import Layout

_CHOICES_WORTH_THREADS = 64  # to copy their rows
_TOKENS_WORTH_THREADS = 4  # to sum their results


class Routing(NamedTuple):
    chosen: Any  # [..., k] ids
    experts: int  # that the weights hold; any other id gives zeros


class _Sorted(NamedTuple):
    """The choices as rows, with those of each expert together."""

    rows: Buffer  # by choice; -1 if its expert is not among the weights'
    choices: Buffer  # by row
    blocks: Buffer  # [blocks, 3]: an expert, the first row and the number of rows of each task
    block_count: Expr
    row_count: Expr


def expert_linear(
    k: Kernel, x: Buffer, routing: Routing, matrix: Matrix, steps: Sequence[MatmulStep], out: Buffer
) -> None:
    columns, matrices = out.shape[-1], matmul.matrices_of(matrix, steps)

    def write(choice: Expr, column: Expr, products: list[Expr]) -> None:
        offset, span = choice * columns + column, products[0].ty.dtype.lanes
        out.store(offset, matmul.finish(k, products, steps, offset, span))

    order = _multiply(k, x, routing, matrices, out, write)

    def clear(choice: Expr) -> None:
        k.spans(columns, lambda column, span: write(choice, column, [_zeros(span)] * len(matrices)))

    with k.loop(0, order.rows.shape[0]) as choice:
        k.branch(order.rows.load(choice) < 0, lambda: clear(choice))


def expert_sum(
    k: Kernel,
    x: Buffer,
    routing: Routing,
    shares: Buffer,
    matrix: Matrix,
    steps: Sequence[MatmulStep],
    out: Buffer,
) -> None:
    columns, (*tokens, count) = out.shape[-1], shares.shape
    parts = k.workspace(math.prod(shares.shape), columns)

    def write(choice: Expr, column: Expr, products: list[Expr]) -> None:
        parts.store(choice * columns + column, products[0])

    order = _multiply(k, x, routing, [matrix], parts, write)

    def add_up(token: Expr) -> None:
        def add(column: Expr, span: int) -> None:
            total = k.local(span)
            total.store(0, _zeros(span))
            with k.loop(token * count, (token + 1) * count) as choice:
                term = parts.load(choice * columns + column, span) * shares.load(choice)
                k.branch(order.rows.load(choice) >= 0, lambda: total.store(0, term + total.load(0, span)))
            offset = token * columns + column
            out.store(offset, matmul.finish(k, [total.load(0, span)], steps, offset, span))

        k.spans(columns, add, k.isa.tile_vectors)

    k.each(math.prod(tokens), _TOKENS_WORTH_THREADS, add_up)


def _multiply(
    k: Kernel,
    x: Buffer,
    routing: Routing,
    matrices: Sequence[Matrix],
    out: Buffer,
    write: Callable[[Expr, Expr, list[Expr]], None],
) -> _Sorted:
    """Calls `write(choice, column, products)` for each vector of each row of `out`.

    `x` has a row for each token, or for each choice. Each expert's weights are whole panels.
    """
    (*outer, count), columns, width = routing.chosen.shape, out.shape[-1], k.isa.panel
    tokens, panels = math.prod(outer), ceil_div(columns, width)
    layouts = dict.fromkeys(item.layout for item in matrices)
    splits = any(matmul.splits(k, layout, x.shape[-1]) for layout in layouts)
    height = matmul.tile_height(k, splits or any(layout.run for layout in layouts))
    # amx_pairs.py wants an expert's rows to begin a tile.
    order = _sort(k, routing, height, splits and tokens >= amx_pairs.LEAST_ROWS)
    repeats = count if len(x.shape) == len(routing.chosen.shape) else 1
    sources = {layout: _read(k, x, layout, order, repeats) for layout in layouts}
    with k.parallel(k.let(order.block_count * panels)) as task:
        panel = k.let(task % panels)
        expert, base, rows = (k.let(order.blocks.load(task // panels * 3 + part)) for part in range(3))

        def fetch(row: Expr) -> None:
            out.fetch(order.choices.load(base + row) * columns + panel * width, width)

        block, tall = amx.Block(base, rows, fetch), k.let(least(rows, tokens))
        results = matmul.products(k, sources, matrices, k.let(expert * panels + panel), tall, block, height)
        with k.loop(0, rows) as row:
            choice = k.let(order.choices.load(base + row))

            def each(lane: Expr, span: int) -> None:
                column = panel * width + lane
                found = [
                    matmul.biased(
                        result.load(row * width + lane, span), item.bias, expert * columns + column, span
                    )
                    for item, result in zip(matrices, results, strict=True)
                ]
                write(choice, column, found)

            k.spans(matmul.filled(k, columns, panel), each)
    return order


def _sort(k: Kernel, routing: Routing, height: int, aligned: Expr) -> _Sorted:
    """A counting sort. An expert's rows are cut into even blocks of whole tiles, each `height` rows high."""
    chosen, experts = routing
    choices, most = math.prod(chosen.shape), height * matmul.BLOCK_TILES
    used, slack = least(choices, experts), 0 if aligned is False else amx.SIDE - 1
    found = _Sorted(
        k.workspace(choices, dtype="int64"),
        k.workspace(choices + used * slack, dtype="int64"),
        k.workspace(used + choices // most, 3, dtype="int64"),
        (totals := k.local(2, "int64")).load(0),
        totals.load(1),
    )
    cursors = k.local(experts, "int64")  # each expert's count, and then its next row
    for buffer in (cursors, totals):
        with k.loop(0, buffer.shape[0]) as at:
            buffer.store(at, index(0))

    def each_choice(then: Callable[[Expr, Expr], None]) -> None:
        with k.loop(0, choices) as choice:
            expert = k.let(chosen.load(choice))
            found.rows.store(choice, index(-1))
            k.branch(tirx.all(expert >= 0, expert < experts), lambda: then(choice, expert))

    def lay_out(expert: Expr) -> None:
        count, start = k.let(cursors.load(expert)), k.let(found.row_count)
        tiles = k.let(ceil_div(count, height))
        blocks = k.let(ceil_div(tiles, matmul.BLOCK_TILES))
        with k.loop(0, blocks) as block:
            low, high = (k.let(least(edge * tiles // blocks * height, count)) for edge in (block, block + 1))
            for part, number in enumerate((expert, start + low, high - low)):
                found.blocks.store((found.block_count + block) * 3 + part, number)
        cursors.store(expert, start)
        totals.store(0, found.block_count + blocks)
        totals.store(1, start + count)
        k.branch(aligned, lambda: totals.store(1, ceil_div(found.row_count, amx.SIDE) * amx.SIDE))

    def place(choice: Expr, expert: Expr) -> None:
        row = k.let(cursors.load(expert))
        found.rows.store(choice, row)
        found.choices.store(row, choice)
        cursors.store(expert, row + 1)

    each_choice(lambda _, expert: cursors.store(expert, cursors.load(expert) + 1))
    with k.loop(0, experts) as expert:
        k.branch(cursors.load(expert) > 0, lambda: lay_out(expert))
    each_choice(place)
    return found


def _read(k: Kernel, x: Buffer, layout: Layout, order: _Sorted, repeats: int) -> matmul.Input:
    """Each row of `x` is rounded once, and copied to the rows of `repeats` choices."""
    if layout.run:
        return rotated.Rounded._make(_gathered(k, rotated.round_rows(k, x, None, layout, 1), order, repeats))
    items, size = matmul.items_of(k, x, None, layout, None)
    items = replace(x, shape=(math.prod(x.shape[:-1]), size)) if items is x else items
    (rows,) = _gathered(k, [items], order, repeats)
    return matmul.as_rows(k, rows, size, layout, x.shape[-1])


def _gathered(k: Kernel, sources: Sequence[Buffer], order: _Sorted, repeats: int) -> list[Buffer]:
    """AMX reads whole tiles, so there is room for one past the last row."""
    room = order.row_count + amx.ROWS
    targets = [k.workspace(room, *each.shape[1:], dtype=each.dtype) for each in sources]

    def copy(choice: Expr, source: Buffer, target: Buffer) -> None:
        size = math.prod(source.shape[1:])
        start, to = k.let(choice // repeats * size), k.let(order.rows.load(choice) * size)
        k.spans(size, lambda at, span: target.store(to + at, source.load(start + at, span)))

    def copy_all(choice: Expr) -> None:
        for pair in zip(sources, targets, strict=True):
            copy(choice, *pair)

    k.each(
        order.rows.shape[0],
        _CHOICES_WORTH_THREADS,
        lambda choice: k.branch(order.rows.load(choice) >= 0, lambda: copy_all(choice)),
    )
    return [replace(each, shape=(order.row_count, *each.shape[1:])) for each in targets]


def _zeros(span: int) -> Expr:
    zero = tirx.const(0.0, "float32")
    return zero if span == 1 else tirx.Broadcast(zero, span)
