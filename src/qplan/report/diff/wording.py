"""A comparison as tables, for a terminal or for a pull request."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from qplan.data.text import counted, visible
from qplan.data.units import format_bytes, format_joules, format_seconds, format_watts
from qplan.report.diff.changes import Change, DiffFindings

_FORMATS: dict[str, Callable[[float], str]] = {
    "s": format_seconds,
    "J": format_joules,
    "W": format_watts,
    "B": format_bytes,
    "1/s": "{:.3g}/s".format,
}
_NAMES = {"kl": "KL divergence", "top1": "top-1 agreement", "error": "relative error"}
# Together they keep the text under GitHub's 65,536 characters for a comment.
_MOST_ROWS, _MOST_CHARACTERS = 30, 100

Quote = Callable[[str], str]  # for text that a user chose


class DiffTable(NamedTuple):
    title: str
    rows: Sequence[Sequence[str]]  # the first is the head


def verdict(result: DiffFindings) -> str:
    if result.passed:
        return "no change is past its threshold"
    return f"past the threshold: {', '.join(result.failures)}"


def tables(result: DiffFindings, quote: Quote, mark: str) -> Iterator[DiffTable]:
    """The figures, moves and settings that differ. `mark` goes before each prediction."""
    head = ["figure", "old", "new", "change", "threshold", "result"]
    for basis, title in (("predicted", "Predicted, not measured"), ("measured", "Measured against fp32")):
        own = mark if basis == "predicted" else ""
        if rows := [_row(each, quote, own) for each in result.changes if each.basis == basis]:
            yield DiffTable(title, [head, *_first(rows)])
    if moves := [[m.phase, _span(m.layers, quote), quote(m.old), quote(m.new)] for m in result.moves]:
        yield DiffTable("Placement", [["phase", "layers", "from", "to"], *_first(moves)])
    if others := [[quote(x) if x else "none" for x in (d.name, d.old, d.new)] for d in result.differences]:
        yield DiffTable("Also different", [["setting", "old", "new"], *_first(others)])


def remarks(result: DiffFindings) -> list[str]:
    return [*([] if result.moves else ["no layer has moved"]), *result.notes]


def as_markdown(result: DiffFindings) -> str:
    lines = [f"### qplan diff {'passed' if result.passed else 'failed'}", "", _sentence(verdict(result))]
    # A pair of tildes would strike through what lies between them.
    for title, (head, *rows) in tables(result, _code, "≈"):
        lines += [
            "",
            f"**{title}**",
            "",
            *(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows)),
        ]
    lines += ["", *(f"- {_sentence(remark)}" for remark in remarks(result))]
    return "\n".join(lines).rstrip() + "\n"


def _row(change: Change, quote: Quote, mark: str) -> list[str]:
    form = "{:.1%}".format if change.name == "top1" else _FORMATS.get(change.unit, "{:.3g}".format)
    name = _NAMES.get(change.name, change.name.replace("_", " "))
    return [
        name if change.device is None else f"{name} on {quote(change.device)}",
        *("none" if side is None else mark + form(side) for side in (change.old, change.new)),
        _step(change),
        change.threshold or "",
        "FAIL" if change.failed else "ok" if change.threshold else "",
    ]


def _step(change: Change) -> str:
    if change.old is None or change.new is None:
        return ""
    if not (step := change.new - change.old):
        return "same"
    if change.name == "top1":
        return f"{100 * step:+.1f} points"
    return f"{step / change.old:+.1%}" if change.basis == "predicted" and change.old else f"{step:+.3g}"


def _span(layers: Sequence[str], quote: Quote) -> str:
    first, last = quote(layers[0]), quote(layers[-1])
    return first if len(layers) == 1 else f"{first} to {last} ({counted(len(layers), 'layer')})"


def _first(rows: list[list[str]]) -> list[list[str]]:
    rest = [f"and {len(rows) - _MOST_ROWS} more; --json has them all", *[""] * (len(rows[0]) - 1)]
    return rows if len(rows) <= _MOST_ROWS else [*rows[:_MOST_ROWS], rest]


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def _code(text: str) -> str:
    """Inside a code span nothing is markup, a link or a mention. A bar would still end the cell."""
    text = visible(text).replace("|", r"\x7c")
    text = text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 1] + "…"
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if len(fence) > 1 or not text else f"`{text}`"
