"""Quality scores by model and precision: from a table, or from what `qplan eval --json` printed."""

import codecs
import csv
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from qplan.data.formats import FORMATS, FormatName
from qplan.errors import QplanError
from qplan.evaluation.screening.table import CURE, ScoreRow, read_table

_MOST_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Scores:
    values: Mapping[tuple[str, str], float] = field(default_factory=dict)
    name: str | None = None
    higher_is_better: bool = True
    models: Mapping[str, str] = field(default_factory=dict)  # where each is first named
    notes: tuple[str, ...] = ()

    def of(self, names: Sequence[str], weights: FormatName) -> float | None:
        keys = ((name.casefold(), precision) for precision in (weights, "") for name in names)
        return next((self.values[key] for key in keys if key in self.values), None)

    def unused(self, names: Collection[str]) -> list[str]:
        """A note for each model that is scored under none of these names, as a misspelt one is."""
        known = {name.casefold() for name in names}
        return [
            f"{place}: {model!r:.80} is none of the models, so its score is not used"
            for model, place in self.models.items()
            if model.casefold() not in known
        ]


def read_scores(paths: Sequence[Path]) -> Scores:
    notes: list[str] = []
    rows = [row for path in paths for row in _rows(path, notes)]
    known: dict[tuple[str, str], ScoreRow] = {}
    for row in rows:
        if row.name != rows[0].name:
            raise QplanError(
                f"{row.place}: it gives {row.name:.60}, and {rows[0].place} gives {rows[0].name:.60};"
                " score every candidate on one task"
            )
        if row.weights and row.weights not in FORMATS:
            choices = ", ".join(FORMATS)
            raise QplanError(
                f"{row.place}: {row.weights!r:.40} is no precision; use {choices}, or none for all"
            )
        if (first := known.setdefault((row.model.casefold(), row.weights), row)).value != row.value:
            raise QplanError(f"{row.place}: {first.place} gives {row.model!r:.80} another score; keep one")
    values = {key: row.value for key, row in known.items()}
    models = {row.model: row.place for row in reversed(rows)}
    return Scores(values, rows[0].name, rows[0].higher_is_better, models, (*notes,)) if rows else Scores()


def _rows(path: Path, notes: list[str]) -> list[ScoreRow]:
    try:
        with path.open("rb") as file:
            raw = file.read(_MOST_BYTES + 1)
        if len(raw) > _MOST_BYTES:
            raise QplanError(f"{path}: it has over {_MOST_BYTES >> 20} MiB; {CURE}")
        text = raw.decode("utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
        is_json, lines = text.lstrip().startswith("{"), re.split(r"\r\n?|\n", text)
        rows = list(_evaluations(text, path) if is_json else read_table(lines, path, notes))
    except OSError as error:
        raise QplanError(f"{path}: {error.strerror}; --scores takes a readable file") from None
    except (UnicodeDecodeError, csv.Error):
        raise QplanError(f"{path}: it is no table in UTF-8; {CURE}") from None
    if not rows:
        raise QplanError(f"{path}: it holds no score; {CURE}")
    return rows


def _evaluations(text: str, path: Path) -> Iterator[ScoreRow]:
    """One after another, as `>>` leaves them."""
    rest, decoder = text.strip(), json.JSONDecoder()
    while rest:
        try:
            data, end = decoder.raw_decode(rest)
            if (data["format"], data["version"]) != ("qplan-eval", 1):
                raise ValueError
            score, rest = data["score"], rest[end:].lstrip()
            value, name = float(score["value"]), f"{score['name']} on {data['task']}"
            given = str(data["model"]), str(data["weights"]), value, name, bool(score["higher_is_better"])
        except (ValueError, LookupError, TypeError, RecursionError, OverflowError):
            raise QplanError(f"{path}: it is not version 1 of `qplan eval --json`; run that again") from None
        if not math.isfinite(value):
            raise QplanError(f"{path}: {value} is not a score; evaluate {given[0]!r:.80} again")
        yield ScoreRow(str(path), *given)
