"""Prefix caching: what each slot still holds, so that a chat's next turn reads only its new tokens.

A window or a convolution rewinds only a little way, and a recurrence only to the last piece of its prompt. So
an earlier prefix is lost. When a prompt wants such a prefix, it is read once more and kept as a snapshot: an
idle slot that stops just there.
"""

import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..format.image_tokens import ImageTokens
from .sequence import TokenSequence

_LEAST_COPIED = 32  # tokens; fewer are as quick to compute again
_WHOLE = sys.maxsize


class Place(NamedTuple):
    slot: int
    source: int  # the slot that holds the prefix
    tokens: int
    snapshot: int = 0  # the length of a longer prefix, which an earlier prompt shared but no slot can resume


class _Entry(NamedTuple):
    sequence: TokenSequence
    most: int  # of its tokens that the slot holds: fewer than all in a snapshot


class PrefixCache:
    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}  # by slot, the longest unused first
        self._clients = weakref.WeakKeyDictionary[TokenSequence, int]()

    def assign(self, sequences: Iterable[TokenSequence], client: int) -> None:
        """Keeps clients apart: how quickly a prompt is read would tell one what another had asked."""
        self._clients.update(dict.fromkeys(sequences, client))

    def note(self, slot: int, sequence: TokenSequence, snapshot: int = _WHOLE) -> None:
        """The slot holds the sequence as it grows, or a `snapshot` of that many of its tokens."""
        self.forget(slot)
        self._entries[slot] = _Entry(sequence, snapshot)

    def forget(self, slot: int) -> None:
        self._entries.pop(slot, None)

    def place(
        self, new: TokenSequence, free: Sequence[int], resume_point: Callable[[int, int], int]
    ) -> Place:
        """Chooses a prompt's slot. It takes over one that it continues, and copies one that it begins like.

        `resume_point(slot, position)` falls short where the slot's state cannot go back to just there.
        """
        readable = np.array(new.request.prompt[:-1])  # the last token must run, for its logits
        shared = {
            slot: _shared(readable[: entry.most], new.request.images, entry.sequence)
            for slot, entry in self._entries.items()
            if self._clients.get(entry.sequence) == self._clients.get(new)
        }
        usable = {
            slot: point
            for slot, tokens in shared.items()
            if (point := resume_point(slot, tokens)) or not tokens
        }
        source = max(usable, key=lambda slot: (usable[slot], slot in free), default=free[0])
        tokens, longest = usable.get(source, 0), max(shared.values(), default=0)
        snapshot = longest if longest >= tokens + _LEAST_COPIED else 0
        if tokens and (entry := self._entries[source]).most != _WHOLE:
            self.note(source, *entry)  # a snapshot is copied, and the last to be overwritten
        elif tokens and source in free and 2 * tokens >= len(entry.sequence.request.prompt):
            return Place(source, source, tokens, snapshot)
        slot = self.least_useful(free)
        return Place(slot, source, tokens if tokens >= _LEAST_COPIED or slot == source else 0, snapshot)

    def least_useful(self, free: Sequence[int]) -> int:
        """An empty slot, or else the one that has been unused for longest."""
        empty = (slot for slot in free if slot not in self._entries)
        return next(iter([*empty, *(slot for slot in self._entries if slot in free)]))


def _shared(prompt: np.ndarray, images: ImageTokens, sequence: TokenSequence) -> int:
    """How many tokens they begin alike with. All images have the same ids, so their pixels decide."""
    held = np.array([*sequence.request.prompt, *sequence.ids][: min(sequence.position, len(prompt))])
    differs = np.flatnonzero(held != prompt[: len(held)])
    ours, theirs = ({(at, x.content) for at, x in each.items()} for each in (images, sequence.request.images))
    return min([len(held), *differs[:1].tolist(), *(at for at, _ in ours ^ theirs)])
