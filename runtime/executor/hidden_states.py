"""Keeps the hidden states that a decoder's last stage returns, for a multi-token prediction head to read."""

import copy
from collections.abc import Sequence

import numpy as np

from ..engines import Chunk
from ..engines.base import Arrays
from ..format.token_inputs import HIDDEN

OUTPUT = f"out.{HIDDEN}"
FIRST, RECENT = 4, 252  # rows of a sequence: those that attention leans on, and the latest


class HiddenRows:
    """One sequence's first rows, and a ring of its recent ones."""

    def __init__(self, width: int) -> None:
        self._rows = np.empty((FIRST + RECENT, width), np.float32)
        self._first = 0  # how many of the first rows it has
        self._recent = range(0)

    def note(self, position: int, rows: np.ndarray) -> None:
        """These replace whatever it held from `position` on."""
        stop = position + len(rows)
        positions = np.arange(position, stop)
        kept = (positions < FIRST) | (positions >= stop - RECENT)
        self._rows[_places(positions[kept])] = rows[kept]
        continues = self._recent.start <= position <= self._recent.stop
        self._recent = range(max(self._recent.start if continues else position, stop - RECENT), stop)
        if position <= self._first:
            self._first = min(stop, FIRST)

    def has(self, position: int) -> bool:
        """Whether it has that row, and every later one."""
        return position in self._recent

    def held(self, stop: int) -> list[int]:
        """The positions before `stop` that it has, in order."""
        return [*range(min(self._first, self._recent.start)), *range(self._recent.start, stop)]

    def take(self, positions: Sequence[int]) -> np.ndarray:
        return self._rows[_places(np.asarray(positions))]


class HiddenStates:
    """Those of every slot, for a model or a head that returns them."""

    def __init__(self) -> None:
        self.rows: dict[int, HiddenRows] = {}  # by slot

    def note(self, chunks: Sequence[Chunk], live: Arrays) -> None:
        """After a pass, whose results are in `live`."""
        hidden, end = live[OUTPUT][0], 0
        for chunk in chunks:
            if chunk.slot not in self.rows:
                self.rows[chunk.slot] = HiddenRows(hidden.shape[1])
            self.rows[chunk.slot].note(chunk.position, hidden[end : (end := end + chunk.count)])

    def fork(self, source: int, target: int) -> None:
        self.free(target)
        if source in self.rows:
            self.rows[target] = copy.deepcopy(self.rows[source])

    def free(self, slot: int) -> None:
        self.rows.pop(slot, None)


def _places(positions: np.ndarray) -> np.ndarray:
    return np.where(positions < FIRST, positions, FIRST + (positions - FIRST) % RECENT)
