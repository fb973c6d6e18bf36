"""What each slot's cache still holds, so that the next turn of a conversation reads only its new tokens."""

import weakref
from collections.abc import Iterable, Sequence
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
        self._answers: dict[int, TokenSequence] = {}  # by slot, the longest unused first
        self._clients = weakref.WeakKeyDictionary[TokenSequence, int]()

    def assign(self, answers: Iterable[TokenSequence], client: int) -> None:
        """Only a client's own prompts continue from its answers: what is skipped tells what was asked."""
        self._clients.update(dict.fromkeys(answers, client))

    def note(self, slot: int, answer: TokenSequence) -> None:
        self.forget(slot)
        self._answers[slot] = answer

    def forget(self, slot: int) -> None:
        self._answers.pop(slot, None)

    def place(self, new: TokenSequence, free: Sequence[int]) -> Place:
        """A prompt takes over the slot that it continues. It copies one that it only begins like."""
        readable = np.array(new.request.prompt[:-1])  # the last token must run, for its logits
        shared = {
            slot: _shared(readable, answer)
            for slot, answer in self._answers.items()
            if self._clients.get(answer) == self._clients.get(new)
        }
        source = max(shared, key=lambda slot: (shared[slot], slot in free), default=free[0])
        tokens = shared.get(source, 0)
        if tokens and source in free and 2 * tokens >= len(self._answers[source].request.prompt):
            return Place(source, source, tokens)
        empty = (slot for slot in free if slot not in self._answers)
        slot = next(iter([*empty, *(slot for slot in self._answers if slot in free)]))
        return Place(slot, source, tokens if tokens >= _LEAST_COPIED or slot == source else 0)


def _shared(prompt: np.ndarray, answer: TokenSequence) -> int:
    held = np.array([*answer.request.prompt, *answer.ids][: min(answer.position, len(prompt))])
    differs = np.flatnonzero(held != prompt[: len(held)])
    return int(differs[0]) if len(differs) else len(held)
