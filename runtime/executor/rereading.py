"""Lets a model with recurrent state go back to any token: from a snapshot, it reads the tokens again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import islice

import numpy as np

from ..engines import Chunk
from ..format.state import RewindLimits, Snapshots

TOKENS = "tokens"  # their name in an export
_MOST_JOINED = 16  # tokens that are read again in the pass of a single token


class Rereader:
    """Keeps each slot's tokens, and follows the snapshots that its engines take."""

    def __init__(self, limits: RewindLimits, slots: int) -> None:
        self._limits, self.snapshots = limits, Snapshots(slots)
        self.tokens: list[list[int]] = [[] for _ in range(slots)]

    def resume_point(self, slot: int, position: int) -> int:
        """The last position, up to that one, from which the engines can go on."""
        held = self.snapshots.held[slot]
        return max([0, *(each for each in held if each <= position and self._limits.allows(slot, each))])

    def split(
        self, ids: Sequence[int], chunks: Sequence[Chunk]
    ) -> tuple[list[tuple[int, int, list[int]]], list[int], list[Chunk]]:
        """What must be read first, as slots, positions and tokens; and then the pass's own ids and chunks.

        A single token takes the few before it along. A draft does not, since it needs a snapshot of its own.
        """
        first, joined_ids, joined, given = [], [], [], iter(ids)
        for chunk in chunks:
            start = self.resume_point(chunk.slot, chunk.position)
            missing = self.tokens[chunk.slot][start : chunk.position]
            if chunk.count == 1 and 0 < len(missing) <= _MOST_JOINED:
                joined_ids += missing
                joined.append(Chunk(chunk.slot, start, len(missing) + 1, chunk.keep))
            else:
                first += [(chunk.slot, start, missing)] if missing else []
                joined.append(chunk)
            joined_ids += islice(given, chunk.count)
        return first, joined_ids, joined

    def note(self, ids: Sequence[int], chunks: Sequence[Chunk]) -> None:
        given = iter(ids)
        for chunk in chunks:
            self.tokens[chunk.slot][chunk.position :] = islice(given, chunk.count)
            self.snapshots.note(chunk.slot, chunk.position, chunk.count, chunk.keep)

    def fork(self, source: int, target: int) -> None:
        self.tokens[target] = list(self.tokens[source])
        self.snapshots.fork(source, target)

    def free(self, slot: int) -> None:
        self.tokens[slot] = []
        self.snapshots.free(slot)

    def restore(self, slot: int, state: Mapping[str, np.ndarray], length: int) -> None:
        self.tokens[slot] = state[TOKENS][:length].tolist() if length else []
        self.snapshots.restore(slot, state, length)
