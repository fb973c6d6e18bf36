"""Holds a stage's recurrent states, which its engine updates in place, and their snapshots."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..format.state import LIVE, SNAPSHOT_POSITIONS, RecurrentState, Snapshots
from .chunk import Chunk
from .pages import release


class RecurrentBuffers:
    def __init__(
        self,
        specs: Sequence[RecurrentState],
        slots: int,
        reserve: Callable[[Sequence[int]], np.ndarray],
    ) -> None:
        self._specs, self.snapshots = specs, Snapshots(slots)
        # For each of a slot's copies, a buffer for each spec. A snapshot takes memory once it is written.
        self._copies = [[reserve((slots, *spec.shape)) for spec in specs] for _ in self.snapshots.held[0]]
        self.live = self._copies[LIVE]

    def begin(self, chunk: Chunk) -> None:
        """Brings the slot's live state to the chunk. It counts as lost until `end`, as a pass may fail."""
        slot, position = chunk.slot, chunk.position
        if not position:
            for buffer in self.live:
                buffer[slot] = 0
        elif (source := self.snapshots.held[slot].index(position)) != LIVE:
            self._copy((source, slot), (LIVE, slot))
        if (taken := self.snapshots.note(slot, position, chunk.count, chunk.keep)) is not None:
            self._copy((LIVE, slot), (taken, slot))
        self.snapshots.held[slot][LIVE] = 0

    def end(self, chunk: Chunk) -> None:
        self.snapshots.held[chunk.slot][LIVE] = chunk.end

    def free(self, slot: int) -> None:
        self.snapshots.free(slot)
        release((buffer for buffers in self._copies for buffer in buffers), slot)

    def fork(self, source: int, target: int) -> None:
        for copy, position in enumerate(self.snapshots.held[source]):
            if position:
                self._copy((copy, source), (copy, target))
        self.snapshots.fork(source, target)

    def export(self, slot: int) -> dict[str, np.ndarray]:
        held = self.snapshots.held[slot]
        state = {
            spec.name_of(copy): buffer[slot].copy()
            for copy, position in enumerate(held)
            if position
            for spec, buffer in zip(self._specs, self._copies[copy], strict=True)
        }
        return state | {SNAPSHOT_POSITIONS: np.array(held, np.int64)}

    def restore(self, slot: int, state: Mapping[str, np.ndarray], length: int) -> None:
        """Takes an export as it was after `length` tokens. A ValueError leaves the slot as it is."""
        parts = {}
        for copy, source in self.snapshots.sources_in(state, length).items():
            for spec, buffer in zip(self._specs, self._copies[copy], strict=True):
                if np.shape(given := state.get(spec.name_of(source), ())) != spec.shape:
                    raise ValueError(f"it lacks {spec.name_of(source)}={list(spec.shape)}")
                parts[copy, spec.key] = buffer, given
        for buffer, given in parts.values():
            buffer[slot] = given
        self.snapshots.restore(slot, state, length)

    def _copy(self, source: tuple[int, int], target: tuple[int, int]) -> None:
        """Each is a copy and a slot."""
        for old, new in zip(self._copies[source[0]], self._copies[target[0]], strict=True):
            new[target[1]] = old[source[1]]
