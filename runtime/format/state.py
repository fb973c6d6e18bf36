"""What each layer keeps of a sequence between passes: its size, its exported form, and how far it rewinds.

The compiler describes a layer's state once. The planner charges that description, the manifest stores it, and
the engines and the scheduler act on it. This file needs only the standard library, since all of them read it.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

T = TypeVar("T")
Layout = dict[str, tuple[int, ...]]  # the shape of each exported tensor, by name
# Tokens that a bounded state keeps beyond those that it reads: for a rejected draft, or retokenised text.
REWIND = 128
RING_BLOCK = 128  # a ring is whole blocks of this many rows, each of which its kernel reads as one run
# The copies of a recurrent state: itself, and its snapshots from before a prompt's piece and a draft.
LIVE, PROMPT, DRAFT = _COPIES = range(3)
SNAPSHOT_POSITIONS = "snapshots"  # in an export: how many tokens each copy has read
_FLOAT_BYTES = 4


@dataclass(frozen=True)
class StateSpec(ABC):
    """One layer's state for one sequence."""

    key: str  # the same whichever stage or engine holds it

    @abstractmethod
    def bytes_at(self, context: int) -> int:
        """Held by its engine, for a sequence of `context` tokens."""

    @abstractmethod
    def layout(self, tokens: int) -> Layout:
        """The tensors that carry `tokens` tokens of it between engines."""

    @property
    def rewind(self) -> int | None:
        """How many tokens a sequence of any length can go back. None: all of them."""
        return None

    def earliest(self, length: int) -> int:
        """The first position from which a sequence that has reached `length` can go on."""
        return 0

    @property
    def names(self) -> list[str]:
        """Of all the tensors that an export of it may have."""
        return [*self.layout(0)]

    def exported_bytes(self, length: int) -> int:
        return _FLOAT_BYTES * sum(map(math.prod, self.layout(length).values()))


@dataclass(frozen=True)
class RowState(StateSpec):
    """State with a row for each token. It is exported as float32, with the tokens on the last axis but one.

    An export holds the rows from `first_row` on. If that is not 0, the tensor `start_name` states it.
    """

    token_bytes: int  # as its engine holds them, scales included

    @property
    @abstractmethod
    def lookback(self) -> int | None:
        """How many earlier rows a token reads. None: all of them."""

    @property
    def most_rows(self) -> int | None:
        """That its engine holds. None: one for every token."""
        return None

    @property
    def start_name(self) -> str:
        return f"{self.key}.start"

    @property
    def names(self) -> list[str]:
        return [*super().names, self.start_name]

    @property
    def rewind(self) -> int | None:
        return None if self.most_rows is None else min(REWIND, self.most_rows - (self.lookback or 0))

    def bytes_at(self, context: int) -> int:
        return self.token_bytes * min(context, self.most_rows or context)

    def earliest(self, length: int) -> int:
        return 0 if length <= (self.most_rows or length) else length - (self.rewind or 0)

    def first_row(self, position: int) -> int:
        """The oldest row that the token at `position` reads."""
        return 0 if self.lookback is None else max(0, position - self.lookback)

    def exported_bytes(self, length: int) -> int:
        return super().exported_bytes(length - self.first_row(self.earliest(length)))

    def start_in(self, state: Mapping[str, Any]) -> int:
        """The position of the first row in an export."""
        return int(state[self.start_name].item()) if self.start_name in state else 0


@dataclass(frozen=True)
class KvCache(RowState):
    """An attention's keys, with rope applied, and its values."""

    kv_heads: int
    head_size: int
    window: int | None  # a token sees this many, itself included

    @property
    def lookback(self) -> int | None:
        return None if self.window is None else self.window - 1

    def layout(self, tokens: int) -> Layout:
        return {f"{self.key}.{part}": (self.kv_heads, tokens, self.head_size) for part in ("keys", "values")}


@dataclass(frozen=True)
class FullCache(KvCache):
    """Holds every token. A window, if it has one, only masks the older ones."""

    kind: Literal["full"] = "full"


@dataclass(frozen=True)
class WindowCache(KvCache):
    """Holds the last `capacity` tokens: the window, and room for a pass and a rewind."""

    capacity: int
    kind: Literal["window"] = "window"

    @property
    def most_rows(self) -> int:
        return self.capacity


@dataclass(frozen=True)
class ConvState(RowState):
    """The last inputs of a causal convolution."""

    width: int
    lags: tuple[int, ...]  # how many tokens back it reads
    kind: Literal["convolution"] = "convolution"

    @staticmethod
    def of(key: str, width: int, lags: Iterable[int]) -> ConvState:
        """The runtime holds it as float32, around any engine."""
        return ConvState(key, _FLOAT_BYTES * width, width, tuple(lags))

    @property
    def lookback(self) -> int:
        return max(self.lags)

    @property
    def most_rows(self) -> int:
        return self.lookback + REWIND

    def layout(self, tokens: int) -> Layout:
        return {f"{self.key}.rows": (tokens, self.width)}


@dataclass(frozen=True)
class CrossState(StateSpec):
    """One of an encoder's results, such as a cross-attention's keys. `key` names the stage's input for it.

    It does not change as the sequence grows, and it is exported as it is.
    """

    shape: tuple[int, ...]  # for the encoder's longest input
    item_bytes: int
    kind: Literal["cross"] = "cross"

    def bytes_at(self, context: int) -> int:
        return self.item_bytes * math.prod(self.shape)

    def layout(self, tokens: int) -> Layout:
        return {self.key: self.shape}


@dataclass(frozen=True)
class RecurrentState(StateSpec):
    """A float32 tensor of fixed size, which each token updates in place.

    An engine can go back only to a snapshot of it. The executor reads the tokens again from there, so it sets
    no limit on rewinding.
    """

    shape: tuple[int, ...]
    kind: Literal["recurrent"] = "recurrent"

    @property
    def live_bytes(self) -> int:
        return _FLOAT_BYTES * math.prod(self.shape)

    @property
    def names(self) -> list[str]:
        return [*map(self.name_of, _COPIES), SNAPSHOT_POSITIONS]

    def name_of(self, copy: int) -> str:
        return f"{self.key}.{copy}"

    def bytes_at(self, context: int) -> int:
        return len(_COPIES) * self.live_bytes

    def layout(self, tokens: int) -> Layout:
        """An export also has the snapshots that there are."""
        return {self.name_of(LIVE): self.shape}


# A manifest tells them apart by `kind`.
StoredState = FullCache | WindowCache | ConvState | CrossState | RecurrentState


def ring_row(position: Any, capacity: int) -> Any:
    """Where a ring holds a position, which is a number or a kernel's expression.

    A sequence starts in the ring's last block, so that a short verification wraps around a ring of any size.
    """
    return (position + (capacity - RING_BLOCK)) % capacity


def own_state(specs: Iterable[StateSpec], state: Mapping[str, T]) -> dict[str, T]:
    """Those of an export's tensors that belong to these specs."""
    return {name: state[name] for spec in specs for name in spec.names if name in state}


class Snapshots:
    """Tracks the positions at which each slot's recurrent state is held.

    They follow from the chunks alone, so the executor and every engine agree on them without a message.
    """

    def __init__(self, slots: int) -> None:
        self.held = [[0 for _ in _COPIES] for _ in range(slots)]  # by copy; 0 for none

    def allows(self, slot: int, position: int) -> bool:
        return not position or position in self.held[slot]

    def note(self, slot: int, position: int, count: int, keep: int) -> int | None:
        """For a pass of `count` tokens that keeps `keep` rows. Returns the snapshot to take before it."""
        held = self.held[slot] = [each if each <= position else 0 for each in self.held[slot]]
        held[LIVE] = position + count
        if count == 1 or not position or position in held:
            return None
        taken = DRAFT if keep > 1 else PROMPT
        held[taken] = position
        return taken

    def fork(self, source: int, target: int) -> None:
        self.held[target] = list(self.held[source])

    def free(self, slot: int) -> None:
        self.held[slot] = [0 for _ in _COPIES]

    def restore(self, slot: int, state: Mapping[str, Any], length: int) -> None:
        """After an import."""
        self.free(slot)
        for copy, source in self.sources_in(state, length).items():
            self.held[slot][copy] = int(state[SNAPSHOT_POSITIONS][source])

    @staticmethod
    def sources_in(state: Mapping[str, Any], length: int) -> dict[int, int]:
        """For each copy that a slot has once it imports `length` tokens, the export's copy that it takes."""
        held = [*state.get(SNAPSHOT_POSITIONS, ())]
        if not length:
            return {}
        if len(held) != len(_COPIES) or length not in held:
            raise ValueError(f"it has no snapshot of its recurrent state at position {length}")
        return {copy: copy for copy in _COPIES if 0 < held[copy] <= length} | {LIVE: held.index(length)}


class RewindLimits:
    """Tracks how far back each slot's sequence can be resumed, with all of these states intact."""

    def __init__(self, specs: Iterable[StateSpec], slots: int) -> None:
        self._specs = list(specs)
        # Each kind once, since layers repeat and `note` runs at every step.
        self.bounded = [*{replace(spec, key="") for spec in self._specs if spec.rewind is not None}]
        self.earliest = [0] * slots

    def allows(self, slot: int, position: int) -> bool:
        """A sequence can always start again from 0."""
        return not 0 < position < self.earliest[slot]

    def note(self, slot: int, position: int, end: int) -> None:
        """After a pass from `position` to `end`. A rewind does not bring overwritten rows back."""
        earliest = self.earliest[slot] if position else 0
        for spec in self.bounded:
            earliest = max(earliest, spec.earliest(end))
        self.earliest[slot] = earliest

    def fork(self, source: int, target: int) -> None:
        self.earliest[target] = self.earliest[source]

    def free(self, slot: int) -> None:
        self.earliest[slot] = 0

    def restore(self, slot: int, state: Mapping[str, Any], length: int) -> None:
        """After an import."""
        self.earliest[slot] = self.earliest_in(state, length)

    def earliest_in(self, state: Mapping[str, Any], length: int) -> int:
        """Once the first `length` tokens of an export are imported. Past `length` if it lacks needed rows."""
        limits = [spec.earliest(length) for spec in self.bounded]
        for spec in self._specs:
            if length and isinstance(spec, RowState) and (start := spec.start_in(state)):
                limits.append(length + 1 if spec.lookback is None else start + spec.lookback)
        return max(limits, default=0)
