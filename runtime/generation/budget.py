"""Keeps a batch within the cache memory that the plan counts: a full context for each planned request.

On a CPU a slot takes memory only for the tokens that it has held, so many short sequences fit in that space.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from ..engines import on_cpu
from ..format.manifest import Manifest
from ..format.state import StateSpec

_SLACK = 32  # tokens charged to a slot beyond its own: for partly used pages, and for a draft


def slots_within(manifest: Manifest, planned: int, wanted: int) -> int:
    """How many slots to load. On a GPU or a stateless graph each takes its whole context, so no extra fit."""
    stages = [stage for stage in manifest.stages if stage.caches]
    lazy = all(on_cpu(stage) and "graphs" not in stage.options for stage in stages)
    return max(planned, wanted) if lazy else planned


class CacheBudget:
    """Charges each slot for the most that it has held since it was freed. A rewind frees nothing.

    A charge is a share of one full sequence's bytes, counted in tokens of the context. A short sequence's
    share is more than its tokens', where a window or a convolution takes as much for it as for a long one.
    """

    def __init__(self, manifest: Manifest, sequences: int) -> None:
        self._limit, self._context = sequences * manifest.max_context, manifest.max_context
        devices = manifest.deployment.devices if manifest.deployment else {}
        by_host: defaultdict[str | None, Counter[StateSpec]] = defaultdict(Counter)
        for stage in manifest.stages:  # layers repeat, and every step asks for sizes
            host = devices[stage.device].host if devices else None
            by_host[host].update(replace(spec, key="") for spec in stage.caches)
        self._hosts = [(specs, _bytes(specs, self._context)) for specs in by_host.values() if specs]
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
        """On the host where it is the greatest share."""
        held = min(self._context, tokens + _SLACK)
        return max([-(-self._context * _bytes(specs, held) // full) for specs, full in self._hosts] or [held])

    def _charge(self, slot: int, tokens: int) -> int:
        return max(self._held.get(slot, 0), self._size(tokens))


def _bytes(specs: Counter[StateSpec], tokens: int) -> int:
    return sum([count * spec.bytes_at(tokens) for spec, count in specs.items()])
