"""The ways to change one phase's placement. Each yields all its results; the space has the last word."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, pairwise, permutations

from qplan.data.groups import devices_of
from qplan.data.pins import Pin
from qplan.planner.placement import Placement, devices_in

Move = Callable[[Placement], Iterable[Placement]]


@dataclass(frozen=True)
class Moves:
    devices: tuple[str, ...]
    groups: tuple[str, ...]
    pin: Pin | None

    @property
    def resizing(self) -> list[tuple[Move, float]]:
        """Each with how often to try it. The first three are the published ones."""
        return [(self._by_one, 3), (self._by_two, 2), (self._to_midpoint, 1), (self._transfer, 3)]

    @property
    def reshaping(self) -> list[tuple[Move, float]]:
        moves: list[tuple[Move, float]] = [(_reorder, 3), (self._replace, 2), (self._add, 3), (_empty, 2)]
        return [] if self.pin else moves + [(self._regroup, 3)] * bool(self.groups)

    def open(self, stages: int) -> list[int]:
        """The stages whose size may change."""
        return [i for i in range(stages) if not (self.pin and self.pin[i][1])]

    def _by_one(self, placement: Placement) -> Iterator[Placement]:
        return (_shift(placement, i, j, n) for i, j in pairwise(self.open(len(placement))) for n in (1, -1))

    def _by_two(self, placement: Placement) -> Iterator[Placement]:
        return (_shift(placement, i, j, n) for i, j in pairwise(self.open(len(placement))) for n in (2, -2))

    def _to_midpoint(self, placement: Placement) -> Iterator[Placement]:
        for i, j in pairwise(self.open(len(placement))):
            yield _shift(placement, i, j, (placement[i][1] - placement[j][1]) // 2)

    def _transfer(self, placement: Placement) -> Iterator[Placement]:
        """A half or a quarter of any stage to any other; those between slide along."""
        for i, j in permutations(self.open(len(placement)), 2):
            yield from (_shift(placement, i, j, n) for n in (placement[i][1] // 2, placement[i][1] // 4) if n)

    def _replace(self, placement: Placement) -> Iterator[Placement]:
        """An unused site takes over from a used one, or the model's two ends are joined or parted."""
        (first, head), (last, tail), unused = placement[0], placement[-1], self._unused(placement)
        yield from (((new, head), *placement[1:]) for new in (last, *unused))
        yield from ((*placement[:-1], (new, tail)) for new in (first, *unused))
        for old in dict(placement):
            for new in unused:
                yield tuple((new if device == old else device, layers) for device, layers in placement)

    def _add(self, placement: Placement) -> Iterator[Placement]:
        """A new stage from either side of an old one: on an unused site, or joining the two ends."""
        unused, last = self._unused(placement), len(placement) - 1
        for i, (device, layers) in enumerate(placement):
            before, after = placement[:i], placement[i + 1 :]
            for n in sorted({1, layers // 2} - {0, layers}):
                kept = device, layers - n
                for new in unused + [placement[-1][0]] * (i == 0 < last):
                    yield (*before, (new, n), kept, *after)
                for new in unused + [placement[0][0]] * (i == last > 0):
                    yield (*before, kept, (new, n), *after)
                if last == 0:
                    yield from (((device, 1), (new, n), (device, layers - n - 1)) for new in unused)
        for turn in (1, -1) if len(dict(placement)) == len(placement) > 1 else ():
            # One end's device takes the other end too, behind a single layer on its old device or a new one.
            *rest, (old, layers) = placement[::turn]
            for new in (old, *unused):
                longer = (*rest, (new, 1), (rest[0][0], layers - 1))
                yield (longer if layers > 1 else _shift(longer, last - 1, last + 1, 1))[::turn]
        if len(dict(placement)) == len(placement):  # the embedding and the head go to another device together
            for new in unused:
                yield _shift(_shift(((new, 0), *placement, (new, 0)), 1, 0, 1), last + 1, last + 2, 1)

    def _regroup(self, placement: Placement) -> Iterator[Placement]:
        """A site takes devices from the others, or from among the unused; or it gives some up.

        Those that it gives up are left unused, or take the second half of its layers.
        """
        for old in dict(placement):
            had = frozenset(devices_of(old))
            for wanted, new in self._sites.items():
                if wanted == had or wanted.isdisjoint(had):
                    continue
                left = [
                    (self._less(site, wanted) if site != old else new, layers) for site, layers in placement
                ]
                if all(
                    site is not None for site, _ in left
                ):  # one that has no device left hands its layers on
                    at = next(i for i, (site, _) in enumerate(placement) if site == old)
                    gained = sum(layers for site, layers in left if not site)
                    stages = [
                        (site, layers + gained * (i == at)) for i, (site, layers) in enumerate(left) if site
                    ]
                    yield tuple(stages)
                if wanted < had and (rest := self._less(old, wanted)):
                    at, layers = next((i, n) for i, (site, n) in enumerate(placement) if site == old)
                    halves = (new, layers - layers // 2), (rest, layers // 2)
                    yield (*placement[:at], *halves, *placement[at + 1 :])

    def _less(self, site: str, devices: frozenset[str]) -> str | None:
        """The site of its other devices: "" if it has none, and None if they form no group."""
        return self._sites.get(rest) if (rest := frozenset(devices_of(site)) - devices) else ""

    @cached_property
    def _sites(self) -> dict[frozenset[str], str]:
        return {frozenset(devices_of(site)): site for site in (*self.devices, *self.groups)}

    def _unused(self, placement: Placement) -> list[str]:
        used = devices_in((placement,))
        return [site for devices, site in self._sites.items() if used.isdisjoint(devices)]


def _reorder(placement: Placement) -> Iterator[Placement]:
    """Two stages trade places, or only devices; one goes elsewhere; or the order turns round, as a ring."""
    for i, j in combinations(range(len(placement)), 2):
        (a, m), (b, n) = placement[i], placement[j]
        before, between, after = placement[:i], placement[i + 1 : j], placement[j + 1 :]
        yield (*before, (b, n), *between, (a, m), *after)
        yield tuple((b if device == a else a if device == b else device, k) for device, k in placement)
        if between:
            yield (*before, *between, (b, n), (a, m), *after)
            yield (*before, (b, n), (a, m), *between, *after)
    yield placement[::-1]
    ring = placement
    if len(placement) > 1 and placement[0][0] == placement[-1][0]:
        ring = ((placement[0][0], placement[0][1] + placement[-1][1]), *placement[1:-1])
    for i, (device, layers) in enumerate(ring):
        for head in sorted({0, 1, layers}):
            yield ((device, head), *ring[i + 1 :], *ring[:i], (device, layers - head))


def _empty(placement: Placement) -> Iterator[Placement]:
    return (_shift(placement, i, j, placement[i][1]) for i, j in permutations(range(len(placement)), 2))


def _shift(placement: Placement, giver: int, sampler: int, layers: int) -> Placement:
    stages = list(placement)
    stages[giver] = stages[giver][0], stages[giver][1] - layers
    stages[sampler] = stages[sampler][0], stages[sampler][1] + layers
    return tuple(stages)
