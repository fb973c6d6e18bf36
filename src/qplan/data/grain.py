"""How a tensor-parallel group divides a layer. The compiler cuts by these, and the planner costs by them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from qplan.data.groups import apportion


@dataclass(frozen=True)
class Grain:
    """Where an axis may be cut between members. Its last unit may be short."""

    length: int
    unit: int  # such as the columns of one KV head's queries
    fine: int  # such as those of one query head. It divides `unit`, and serves when members outnumber units

    @property
    def units(self) -> int:
        return -(-self.length // self.unit)

    def spans(self, shares: Sequence[float]) -> list[range]:
        """Each member's part of the axis, which may be empty."""
        if self.units >= len(shares) or self.fine == self.unit:
            return _dealt(range(self.length), self.unit, shares)
        found = []
        for number, (first, last) in enumerate(pairwise(_teams(self.units, shares))):
            whole = range(self.length)[number * self.unit : (number + 1) * self.unit]
            found += _dealt(whole, self.fine, shares[first:last])
        return found

    def parts(self, shares: Sequence[float]) -> list[float]:
        """The fraction that each member computes."""
        return [len(span) / self.length for span in self.spans(shares)]

    def state_parts(self, shares: Sequence[float]) -> list[float]:
        """The fraction of a KV cache that each member holds. Those that share a unit each hold all of it."""
        return [max(part, self.unit / self.length) if part else 0.0 for part in self.parts(shares)]


def _dealt(whole: range, unit: int, shares: Sequence[float]) -> list[range]:
    edges = accumulate(apportion(-(-len(whole) // unit), shares), initial=0)
    return [whole[start * unit : stop * unit] for start, stop in pairwise(edges)]


def _teams(count: int, shares: Sequence[float]) -> list[int]:
    """The edges of so many runs of members, none empty, whose shares are about equal."""
    before, edges = [*accumulate(shares, initial=0.0)], [0]
    for team in range(1, count):
        allowed = range(edges[-1] + 1, len(shares) - (count - team) + 1)
        edges.append(min(allowed, key=lambda edge: abs(before[edge] - before[-1] * team / count)))
    return [*edges, len(shares)]
