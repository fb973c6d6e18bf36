"""Finds the short final answer in a text, in one spelling, so that two texts can be seen to agree."""

import re
import unicodedata
from collections.abc import Callable

_NUMBER = r"(?<![\w.,])-?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)"
_ANNOUNCED = r"(?i:answer(?:\s+is)?)[\s:*]{0,8}"
_MARKED_NUMBER = re.compile(rf"(?:####|\\boxed\{{|{_ANNOUNCED})[\s:*$\\(]{{0,8}}({_NUMBER})")
# "A" and "I" begin sentences too, so a letter counts only where no word follows it.
_LETTER = r"[(*]{0,3}([A-Z])(?![\w'\u2019-]|\.\w)(?:(?<![AI])|(?! +[a-z]))"
_CHOICES = tuple(
    re.compile(f"{before}{_LETTER}")
    for before in (
        rf"{_ANNOUNCED}(?i:option |choice )?",
        r"\A\s*",
        r"(?i:option|choice)\s+",
        r"\((?=[A-Z]\))",
    )
)
_WORD = re.compile(r"[^\W_]+")


def words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def _number(text: str, ended: bool) -> str | None:
    """The one marked as the answer, or else the last. In a text that was cut off, the last is only a step."""
    text = re.sub(r"[-\u2212][$€£]?(?=\d)", "-", text)
    marked = [match[1] for match in _MARKED_NUMBER.finditer(text) if ended or match.end() < len(text)]
    found = marked or (re.findall(_NUMBER, text) if ended else [])
    if not found:
        return None
    whole, _, fraction = found[-1].replace(",", "").lstrip("-").partition(".")
    size = f"{whole.lstrip('0') or 0}.{fraction.rstrip('0')}".rstrip(".")
    return f"-{size}" if found[-1].startswith("-") and size != "0" else size


def _choice(text: str, _: bool) -> str | None:
    return next((match[1] for pattern in _CHOICES if (match := pattern.search(text))), None)


def _first_word(text: str, _: bool) -> str | None:
    return next(iter(words(text)), None)


def _last_line(text: str, ended: bool) -> str | None:
    """From after "answer is" or "answer:", if it has those."""
    line = next((line for line in reversed(text.splitlines()) if words(line)), "")
    return " ".join(words(re.split(r"(?i)\banswer(?: is\b|\**:)", line)[-1])) or None if ended else None


# Each takes a text, and whether it ended by itself.
KINDS: dict[str, Callable[[str, bool], str | None]] = {
    "none": lambda text, ended: None,
    "number": _number,
    "choice": _choice,
    "word": _first_word,
    "line": _last_line,
}
