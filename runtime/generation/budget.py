"""Keeps a batch within the cache memory that the plan counts: a full context for each planned request.

On a CPU a slot takes memory only for the tokens that it has held, so many short answers fit in that space.
"""

from collections.abc import Collection, Mapping

from ..format.manifest import CPUS, Manifest

_SLACK = 32  # tokens charged to a slot beyond its own: for partly used pages, and for a draft


def slots_within(manifest: Manifest, planned: int, wanted: int) -> int:
    """A GPU's slot and a stateless graph's take their whole context, so those get only the planned ones."""
    stages = [stage for stage in manifest.stages if stage.caches]
    lazy = all(stage.runs_on in CPUS and "graphs" not in stage.options for stage in stages)
    return max(planned, wanted) if lazy else planned


class CacheBudget:
    """Charges each slot for the most tokens that it has held since it was freed. A rewind frees nothing."""

    def __init__(self, sequences: int, context: int) -> None:
        self._limit, self._context = sequences * context, context
        self._held: dict[int, int] = {}  # by slot, the longest unused first

    def fits(self, wanted: Mapping[int, int], new: int | None = None) -> bool:
        """Whether these slots can hold that many tokens each, beside a `new` one, once the rest are freed."""
        total = sum(self._charge(slot, tokens) for slot, tokens in wanted.items())
        return total + (0 if new is None else self._size(new)) <= self._limit

    def is_oversized(self, slot: int, tokens: int) -> bool:
        return self._held.get(slot, 0) > self._size(tokens)

    def claim(self, wanted: Mapping[int, int], idle: Collection[int]) -> list[int]:
        """Returns those of the `idle` slots that must be freed first."""
        for slot, tokens in wanted.items():
            charge = self._charge(slot, tokens)
            self.release(slot)
            self._held[slot] = charge
        excess, evicted = sum(self._held.values()) - self._limit, []
        for slot in self._held if excess > 0 else ():
            if excess > 0 and slot in idle and slot not in wanted:
                evicted.append(slot)
                excess -= self._held[slot]
        return evicted

    def release(self, slot: int) -> None:
        self._held.pop(slot, None)

    def _size(self, tokens: int) -> int:
        return min(self._context, tokens + _SLACK)

    def _charge(self, slot: int, tokens: int) -> int:
        return max(self._held.get(slot, 0), self._size(tokens))
