"""The terms of the pass: which part of a tensor each member holds, and how it computes that part."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch.fx import Node
from torch.fx.node import map_aggregate

from qplan.passes.program import Dim, value


@dataclass(frozen=True, eq=False)
class Sharding:
    """The places along one axis that each member holds, in their order. Members may overlap, or hold none.

    An axis of size `n * tokens` has the length `n`, and the places repeat along it.
    """

    dim: int
    held: np.ndarray  # bool [members, length]
    # If the axis is that of each token's choices of experts: those choices. `held` then marks experts. Every
    # member keeps the whole axis, and only the rows of the experts that it holds mean anything.
    chosen: Node | None = None

    @staticmethod
    def of(dim: int, length: int, spans: Sequence[range], chosen: Node | None = None) -> Sharding:
        held = np.zeros((len(spans), length), bool)
        for own, span in zip(held, spans, strict=True):
            own[span.start : span.stop] = True
        return Sharding(dim, held, chosen)

    @property
    def length(self) -> int:
        return self.held.shape[1]

    @property
    def is_partition(self) -> bool:
        """Whether each place is with just one member."""
        return bool((self.held.sum(0) == 1).all())

    def places(self, rank: int) -> np.ndarray:
        return np.flatnonzero(self.held[rank])

    def count(self, rank: int) -> int:
        return int(self.held[rank].sum())

    def on(self, dim: int) -> Sharding:
        return replace(self, dim=dim)

    def sizes(self, node: Node, rank: int) -> list[Any]:
        """Of a member's part of the node's value."""
        sizes = [*value(node).shape]
        if self.chosen is None:
            sizes[self.dim] = sizes[self.dim] // self.length * self.count(rank)
        return sizes


def union(first: Sharding | None, second: Sharding | None) -> Sharding | None:
    """What serves both readers of a tensor. None is the whole of it, on every member."""
    if first is None or second is None or (first.dim, first.chosen) != (second.dim, second.chosen):
        return None
    held = first.held | second.held
    return None if held.all() else replace(first, held=held)


def static_factor(size: Dim) -> int:
    """The `length` of an axis of this size."""
    return size if isinstance(size, int) else max(1, int(size.as_coeff_Mul()[0]))


@dataclass(frozen=True)
class Portion:
    """In a call's arguments, the member's own part of a tensor."""

    source: Node
    sharding: Sharding


@dataclass(frozen=True)
class Renumbered:
    """In a call's arguments, ids of rows or experts, counted from the first one that the member holds."""

    ids: Node
    sharding: Sharding


@dataclass(frozen=True)
class ByRank:
    """In a call's arguments, one that differs among the members."""

    of: Callable[[int], Any]


@dataclass(frozen=True)
class ShardedCall:
    """What each member computes in place of a node. An argument that is a plain node is read whole."""

    target: Any
    args: tuple[Any, ...]
    result: Sharding | None  # None: a partial sum, which has the node's whole shape
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    kv_heads: int | None = None  # of an operator whose neighbouring heads share their keys

    def reads(self) -> Iterator[tuple[Node, Sharding | None]]:
        items: list[Any] = []
        map_aggregate((self.args, dict(self.kwargs)), items.append)
        for item in items:
            if isinstance(item, Portion):
                yield item.source, item.sharding
            elif isinstance(item, Renumbered):
                yield item.ids, None
            elif isinstance(item, Node):
                yield item, None
