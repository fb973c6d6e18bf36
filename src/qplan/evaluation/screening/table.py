"""A table of scores, as people type it and as spreadsheets save it."""

import csv
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from qplan.errors import QplanError

# Whether more is better, by the score's column.
_COLUMNS = {"score": True, "accuracy": True, "perplexity": False, "loss": False, "error": False}
CURE = f"give columns model, weights and one of {', '.join(_COLUMNS)}, or the output of `qplan eval --json`"
_TOTALS = re.compile(
    r"((grand |sub-? ?)?tota(l|ls|le|al)|sum(me|ma|a)?|gesamt(summe|ergebnis)?"
    r"|overall|average|avg|mean|median|mittelwert|moyenne|media)?\W*",
    re.IGNORECASE,
)
# By decimal mark. The other mark, a space or an apostrophe may stand between thousands.
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?(?=[.,]?\d)(\d*|[1-9]\d{{0,2}}([{other}\s']\d{{3}})+)([{mark}]\d*)?(e[-+]?\d+)?\s*%?",
        re.IGNORECASE,
    )
    for mark, other in (".,", ",.")
}


class ScoreRow(NamedTuple):
    place: str
    model: str
    weights: str  # empty: at any precision
    value: float
    name: str  # of what it measures
    higher_is_better: bool


def read_table(lines: Sequence[str], path: Path, notes: list[str]) -> Iterator[ScoreRow]:
    """Lines above the header are passed over. Adds to `notes` each row of totals, which is left out."""
    start, delimiter = _header(lines)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    filled = (cells for cells in ([cell.strip() for cell in row] for row in reader) if any(cells))
    header = [cell.lower() for cell in next(filled, [])]
    measures = [column for column in header if column in _COLUMNS]
    if header.count("model") != 1 or len(measures) != 1 or {"precision", "weight"} & {*header}:
        raise QplanError(f"{path}:{start + max(1, reader.line_num)}: its columns are {header!r:.120}; {CURE}")
    (name,), rows = measures, {}
    for cells in filled:
        place, row = f"{path}:{start + reader.line_num}", dict(zip(header, cells, strict=False))
        if (model := row.get("model")) is not None and _TOTALS.fullmatch(model):
            what = f"{model!r:.40} sums up other rows" if model else "it names no model"
            notes.append(f"{place}: {what}, so it is left out")
        elif len(cells) < len(header) or any(cells[len(header) :]):
            raise QplanError(f"{place}: it has {len(cells)} cells under {len(header)} columns; give each one")
        else:
            rows[place] = row
    certain = {marks[0] for row in rows.values() if len(marks := _marks(row[name])) == 1}
    for place, row in rows.items():
        value = _number(row[name], place, certain, delimiter)
        yield ScoreRow(place, row["model"], row.get("weights", "").lower(), value, name, _COLUMNS[name])


def _header(lines: Sequence[str]) -> tuple[int, str]:
    """The index of the first line with a `model` column and a score's, and its delimiter."""
    for index, line in enumerate(lines):
        delimiter = max(",;\t", key=line.count)
        cells = {cell.strip(' "').lower() for cell in line.split(delimiter)}
        if "model" in cells and cells & _COLUMNS.keys():
            return index, delimiter
    return 0, max(",;\t", key=next(filter(str.strip, lines), "").count)


def _marks(text: str) -> list[str]:
    """The decimal marks under which it is a number."""
    return [mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(text)]


def _number(text: str, place: str, certain: set[str], delimiter: str) -> float:
    """`certain`: the decimal marks that the column's other cells show. They settle one such as 1,234."""
    marks = _marks(text)
    if marks[1:] and (own := re.search("[.,]", text)):
        usual = {"."} | ({","} if delimiter == ";" else set())
        if own[0] not in (certain or usual):
            raise QplanError(
                f"{place}: {text!r:.40} could be thousands or a fraction; write it without the mark,"
                " or with one more decimal"
            )
        marks = [own[0]]
    value = math.nan
    if marks:
        plain = re.sub(rf"[^-+\deE{marks[0]}]", "", text).replace(",", ".")
        value = float(plain) / (100 if text.endswith("%") else 1)
    if not math.isfinite(value):
        raise QplanError(f"{place}: {text!r:.40} is not a score; write a number, such as 0.62")
    return value
