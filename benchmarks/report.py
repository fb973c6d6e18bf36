"""Ratios with their spread, as Markdown tables."""

import statistics
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from race import Rates

MIB = 2**20


@dataclass(frozen=True)
class Result:
    key: str  # names the file of its raw figures
    markdown: str
    raw: object


def table(title: str, header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return f"{title}\n\n" + "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, and the quartiles."""
    if len(values) == 1:
        return f"{values[0]:.{digits}f} (one round)"
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{median:.{digits}f} ({low:.{digits}f}–{high:.{digits}f})"


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """Taken within each round."""
    return spread([a / b for a, b in zip(ours, theirs, strict=True)])


def fastest(rates: Rates, names: Collection[str]) -> str:
    """By the median, among those that did not retire."""
    return max(names, key=lambda name: (len(rates[name]), statistics.median(rates[name])))


def figure(rates: Rates, name: str) -> str:
    """The median, marked if the contestant retired early."""
    if name not in rates:
        return ""
    retired = len(rates[name]) < max(map(len, rates.values()))
    return f"{statistics.median(rates[name]):.1f}{'*' * retired}"


def mib(size_bytes: float) -> str:
    return f"{size_bytes / MIB:.0f}"
