"""Reads the samples of a quantised compile, and deals them out to calibration and to the quality report.

sample_text.txt was written by a language model for this purpose. Its people, places and figures are invented.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from qplan.data.inputs import Axis, Input
from qplan.errors import QplanError, first_line
from qplan.passes.eager import Arrays

T = TypeVar("T")
SEQUENCE_TOKENS, MOST_SEQUENCES, MOST_PROBES = 256, 48, 2
_BUILT_IN = Path(__file__).with_name("sample_text.txt")
_ROUND = 6  # of so many cases in a row, one is for the report, and one may be a probe
_MOST_CHARACTERS = 2**20


@dataclass(frozen=True)
class Samples:
    """Cases that the model takes. Nothing that is reported on has had a say in the weights."""

    origin: str
    calibration: Sequence[Arrays]  # empty where the cases are random, and so say nothing of real ones
    probes: Sequence[Arrays]  # for measuring sensitivity
    report: Sequence[Arrays]

    @property
    def held_out(self) -> Sequence[Arrays]:
        """The report's cases, unless they are random."""
        return self.report if self.calibration else ()


def deal(cases: Sequence[Arrays], file: Path | None, model: str) -> Samples:
    """Parts the cases of `file`, or of the built-in text, by their use."""
    cases = distinct(cases)  # a repeated one would be both calibrated and reported on
    if len(cases) < 2:
        raise QplanError(
            f"{file or model}: it gives the model {len(cases)} distinct inputs, and calibration and the"
            " quality report need one each at least; give --samples more"
        )
    probed = range(4, len(cases), _ROUND)[:MOST_PROBES]
    rest = [case for index, case in enumerate(cases) if index % _ROUND != 1 and index not in probed]
    probes = [cases[index] for index in probed] or rest[:1]
    origin = (file.resolve() if file.is_dir() else file).name if file else "built-in, model-written text"
    return Samples(origin, rest, probes, cases[1::_ROUND])


def at_random(cases: Sequence[Arrays], origin: str) -> Samples:
    """Random cases calibrate nothing."""
    return Samples(origin, (), cases[:MOST_PROBES], cases[MOST_PROBES:])


def distinct(cases: Sequence[Arrays]) -> list[Arrays]:
    return list({b"".join(array.tobytes() for array in case.values()): case for case in cases}.values())


def spread(items: Sequence[T], most: int) -> list[T]:
    """At most so many of the items, at even distances."""
    count = min(most, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def read_text(file: Path | None) -> str:
    """The start of the file, or else the built-in text."""
    file = file or _BUILT_IN
    try:
        with file.open(encoding="utf-8-sig") as stream:
            return stream.read(_MOST_CHARACTERS)
    except OSError as error:
        raise QplanError(f"{file}: {error.strerror}; give --samples a text file or an .npz") from error
    except UnicodeDecodeError as error:
        raise QplanError(f"{file}: it is neither UTF-8 text nor a whole .npz; save it as one") from error


def read_arrays(file: Path) -> Arrays:
    try:
        with np.load(file, allow_pickle=False) as archive:
            return {name: np.asarray(archive[name]) for name in archive}
    except Exception as error:  # zipfile, zlib and numpy each have their own
        raise QplanError(
            f"{file}: it cannot be read ({first_line(error)}); write it with numpy.savez"
        ) from error


def passages(tokenizer_json: str, text: str, spec: Input) -> list[np.ndarray]:
    """Token ids for the input `spec`: runs of equal length, each between the tokenizer's special tokens."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(tokenizer_json)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    ids, word = tokenizer.encode(text, add_special_tokens=False).ids, tokenizer.encode("a")
    plain = [index for index, special in enumerate(word.special_tokens_mask) if not special]
    before, after = (word.ids[: plain[0]], word.ids[plain[-1] + 1 :]) if plain else ([], [])
    (batch, _), (shortest, longest) = ((d.low, d.high) if isinstance(d, Axis) else (d, d) for d in spec.shape)
    added = len(before) + len(after)
    length = max(shortest, min(longest, SEQUENCE_TOKENS, max(2, len(ids) // (_ROUND * batch)) + added))
    own = max(1, length - added)
    starts = spread(range(0, len(ids) - own + 1, own), MOST_SEQUENCES * batch)
    rows = np.array([[*before, *ids[start : start + own], *after][:length] for start in starts], np.int64)
    return [rows[start : start + batch] for start in range(0, len(rows) - batch + 1, batch)]
