"""Prefix caching: what each slot still holds, so that a chat's next turn reads only its new tokens."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .sequence import TokenSequence

_LEAST_COPIED = 32  # tokens; fewer are as quick to compute again


class Place(NamedTuple):
    slot: int
    source: int  # the slot that holds the prefix
    tokens: int


class PrefixCache:
    def __init__(self) -> None:
        self._sequences: dict[int, TokenSequence] = {}  # by slot, the longest unused first
        self._clients = weakref.WeakKeyDictionary[TokenSequence, int]()

    def assign(self, sequences: Iterable[TokenSequence], client: int) -> None:
        """Keeps clients apart: how quickly a prompt is read would tell one what another had asked."""
        self._clients.update(dict.fromkeys(sequences, client))

    def note(self, slot: int, sequence: TokenSequence) -> None:
        self.forget(slot)
        self._sequences[slot] = sequence

    def forget(self, slot: int) -> None:
        self._sequences.pop(slot, None)

    def place(self, new: TokenSequence, free: Sequence[int], can_resume: Callable[[int, int], bool]) -> Place:
        """Chooses a prompt's slot. It takes over one that it continues, and copies one that it begins like.

        `can_resume(slot, position)` is false where a window or a convolution has moved on too far.
        """
        readable = np.array(new.request.prompt[:-1])  # the last token must run, for its logits
        shared = {
            slot: _shared(readable, sequence)
            for slot, sequence in self._sequences.items()
            if self._clients.get(sequence) == self._clients.get(new)
        }
        shared = {slot: tokens for slot, tokens in shared.items() if can_resume(slot, tokens)}
        source = max(shared, key=lambda slot: (shared[slot], slot in free), default=free[0])
        tokens = shared.get(source, 0)
        if tokens and source in free and 2 * tokens >= len(self._sequences[source].request.prompt):
            return Place(source, source, tokens)
        empty = (slot for slot in free if slot not in self._sequences)
        slot = next(iter([*empty, *(slot for slot in self._sequences if slot in free)]))
        return Place(slot, source, tokens if tokens >= _LEAST_COPIED or slot == source else 0)


def _shared(prompt: np.ndarray, sequence: TokenSequence) -> int:
    held = np.array([*sequence.request.prompt, *sequence.ids][: min(sequence.position, len(prompt))])
    differs = np.flatnonzero(held != prompt[: len(held)])
    return int(differs[0]) if len(differs) else len(held)
