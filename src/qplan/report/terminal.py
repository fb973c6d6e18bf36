"""Draws a document as text. Nothing depends on colour: it reads the same through a pipe."""

import io
from collections.abc import Iterator

import rich.box
import rich.table
import rich.text
from rich.console import Console, Group, RenderableType
from rich.padding import Padding

from qplan.data.text import visible
from qplan.report import chart
from qplan.report.document import (
    Block,
    Code,
    Document,
    Figure,
    Hyperlink,
    Items,
    Keyed,
    Lane,
    Lanes,
    Paragraph,
    Piece,
    Plot,
    Row,
    Table,
    Text,
    Tiles,
    joined,
    measured,
    predicted,
)

_COLOURS = ("blue", "yellow", "green", "magenta", "cyan", "red", "bright_green", "bright_magenta")
_FILLS = {"weights": "█", "second_copy": "▚", "cache": "▓", "scratch": "▒", "engine": "░", "draft": "▞"}
_MARKS = {"dot": "●○", "diamond": "◆◇", "square": "■□", "ring": "@@", "cross": "xx"}  # solid, hollow
_PLOT_COLUMNS, _WIDE_COLUMNS, _GUTTER, _ROW_PX = 27, 68, 9, 22


def draw(document: Document, width: int, styled: bool) -> str:
    buffer = io.StringIO()
    console = Console(
        file=buffer, width=width, force_terminal=styled, color_system="auto" if styled else None
    )
    console.print(_text([document.title], "bold"), _text([document.subtitle]), sep="\n")
    console.print(_text([predicted("1 ms"), " is predicted; ", measured("1 ms"), " is measured."]))
    for block in document.lead:
        console.print(Padding(_block(block, width), (1, 0, 0, 0)))
    for section in document.sections:
        basis = {"predicted": " (predicted, not measured)", "measured": " (measured)", None: ""}
        console.line()
        console.rule(_text([section.title + basis[section.basis]], "bold"), align="left", style="dim")
        for block in section.blocks:
            if not (isinstance(block, Table) and block.folded):
                console.print(Padding(_block(block, width - 2), (1, 0, 0, 2)))
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _block(block: Block, width: int) -> RenderableType:
    match block:
        case Paragraph():
            return _text(block.text)
        case Items():
            return _grid([[_text(["-"]), _text(item)] for item in block.items], gap=1)
        case Tiles():
            return _grid(
                [[_text([t.label]), _text([t.figure]), _text(joined(t.remarks))] for t in block.tiles]
            )
        case Lanes():
            return Group(*_lanes(block, width))
        case Table():
            return _table(block)
        case Plot():
            return _plot(block, min(width - _GUTTER - 1, _WIDE_COLUMNS))
        case Row():
            plots = [each for each in block.blocks if isinstance(each, Plot)]
            if len(plots) == len(block.blocks):
                drawn = [_plot(each, min(width - _GUTTER - 1, _PLOT_COLUMNS)) for each in plots]
                across = max(1, (width + 3) // (_PLOT_COLUMNS + _GUTTER + 4))
                return _grid([drawn[i : i + across] for i in range(0, len(drawn), across)], gap=3, between=1)
            return _grid([[_block(each, width)] for each in block.blocks], between=1)


def _text(text: Text, style: str = "") -> rich.text.Text:
    return rich.text.Text.assemble(*map(_piece, text), style=style, overflow="fold")


def _piece(piece: Piece) -> tuple[str, str]:
    match piece:
        case Figure(text, "predicted"):
            return f"~{visible(text)}", "italic"
        case Figure(text):
            return f"[{visible(text)}]", "bold"
        case Keyed(text, paint, shape):
            glyph = _glyph(piece) if shape else _FILLS.get(paint)
            return f"{glyph} {visible(text)}" if glyph else visible(text), _colour(paint)
        case Code(text):
            return visible(text), ""
        case Hyperlink(text, href):
            return visible(f"{text} ({href})"), ""
    return visible(piece), ""


def _glyph(key: Keyed) -> str:
    return _MARKS[key.shape or "dot"][key.hollow]


def _colour(paint: str) -> str:
    return _COLOURS[int(paint[-1])] if paint.startswith("device") else ""


def _grid(rows: list[list[RenderableType]], gap: int = 2, between: int = 0) -> rich.table.Table:
    grid = rich.table.Table.grid(padding=(between, gap, 0, 0), collapse_padding=False)
    for row in rows:
        grid.add_row(*row)
    return grid


def _table(table: Table) -> RenderableType:
    drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in table.head:
        drawn.add_column(_text([heading]), overflow="fold")
    for row in table.rows:
        drawn.add_row(*map(_text, row))
    return Group(_text([table.title], "bold"), drawn) if table.title else drawn


def _lanes(lanes: Lanes, width: int) -> Iterator[RenderableType]:
    if lanes.title:
        yield _text([lanes.title], "bold") + _text([": ", *lanes.remark] if lanes.remark else [])
    label, bar = width // 5, width * 2 // 5
    for lane in lanes.lanes:
        grid = _grid([[_text(lane.label), _bar(lane, bar), _text(lane.value)]])
        grid.columns[0].width, grid.columns[1].width = label, bar
        yield grid
        if lane.remark:
            yield Padding(_text(lane.remark, "dim"), (0, 0, 0, label + 2))


def _bar(lane: Lane, columns: int) -> rich.text.Text:
    cells = [("·", "dim")] * columns
    for segment in sorted(lane.segments, key=lambda each: each.size):  # in a shared cell, the larger shows
        start = min(columns - 1, round(segment.start * columns))
        stop = min(columns, max(start + 1, round((segment.start + segment.size) * columns)))
        cells[start:stop] = [(_FILLS.get(segment.paint, "█"), _colour(segment.paint))] * (stop - start)
    return rich.text.Text.assemble(*cells)


def _plot(plot: Plot, columns: int) -> RenderableType:
    rows, laid = plot.height_px // _ROW_PX + 1, chart.lay_out(plot)
    cells = [[(" ", "")] * columns for _ in range(rows)]

    def cell(x: float, y: float) -> tuple[int, int]:
        return min(rows - 1, int(y * rows)), min(columns - 1, int(x * columns))

    for (x0, y0), (x1, y1) in laid.lines:
        for along in (step / columns for step in range(columns + 1)):
            row, column = cell(x0 + (x1 - x0) * along, y0 + (y1 - y0) * along)
            cells[row][column] = ("·", "dim")
    for mark in laid.marks:
        row, column = cell(mark.x, mark.y)
        cells[row][column] = (_glyph(mark.key), _colour(mark.key.paint))
    for mark, point in reversed(list(zip(laid.marks, plot.points, strict=True))):
        if point.label:
            row, column = cell(mark.x, mark.y)
            _write(cells[row], column, point.label)

    up = {cell(0, at)[0]: text for at, text in laid.y_ticks}
    lines = [
        rich.text.Text.assemble(f"{up.get(row, ''):>{_GUTTER - 1}} {'┤' if row in up else '│'}", *line)
        for row, line in enumerate(cells)
    ]
    axis, under = ["─"] * columns, ""
    for at, text in laid.x_ticks:
        axis[column := cell(at, 0)[1]] = "┬"
        under = f"{under} ".ljust(_GUTTER + 1 + min(column - len(text) // 2, columns - len(text))) + text
    ends = [f"{'':{_GUTTER}}└{''.join(axis)}", under, plot.x.title.rjust(_GUTTER + 1 + columns)]
    title = [_text(plot.title, "bold")] if plot.title else []
    return Group(
        *title, _text([plot.y.title]), *lines, *(_text([end]) for end in ends), *map(_text, plot.caption)
    )


def _write(line: list[tuple[str, str]], column: int, label: str) -> None:
    """Beside the mark in `column`, on whichever side has room. Each character must take one cell."""
    text = f" {chart.shortened(ascii(label)[1:-1], 14)} "
    for start in (column + 1, column - len(text)):
        room = line[start : start + len(text)] if start >= 0 else []
        if len(room) == len(text) and all(glyph in " ·" and style != "none" for glyph, style in room):
            line[start : start + len(text)] = [(character, "none") for character in text]
            return
