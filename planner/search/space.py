"""The plans that a search may visit: where it starts, and which are next to which."""

import math
import random
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, permutations, product

from qplan.data.groups import devices_of
from qplan.data.pins import Pin
from qplan.planner.placement import (
    Layout,
    Placement,
    devices_in,
    has_group,
    joined,
    repeats_only_at_ends,
    spans,
)
from qplan.planner.search.moves import Moves
from qplan.planner.search.pins import honours

_PACKING_ORDERS = 24  # every order of four devices
_RETIE = 0.1  # the share of proposals that tie the phases, or move one of two that are tied


@dataclass(frozen=True)
class Space:
    """In each phase, a run of layers for each site in use; one site may hold both ends.

    No cache moves into a group or out of it, so a plan that has one places both phases alike.
    """

    layer_count: int
    devices: tuple[str, ...]
    fits: Callable[[Placement], bool]  # also of a placement that covers only the first layers
    pins: tuple[Pin | None, ...] = (None,)  # one if the phases are tied; else prefill's and decode's
    groups: tuple[str, ...] = ()  # the sites that it may use beside single devices

    @cached_property
    def moves(self) -> list[Moves]:
        return [Moves(self.devices, self.groups, pin) for pin in self.pins]

    def moves_of(self, layout: Layout) -> list[Moves]:
        """For each of its placements. Tied phases move as the pinned one may."""
        return self.moves if len(layout) > 1 else [max(self.moves, key=lambda moves: moves.pin is not None)]

    def legal(self, moved: Layout) -> Layout | None:
        """`moved` with empty stages dropped and neighbours merged, or `None` if it lies outside the space."""
        first = _tidy(moved[0])
        last = _tidy(moved[1]) if len(moved) > 1 else first
        if not first or not last or not (honours(first, self.pins[0]) and honours(last, self.pins[-1])):
            return None
        if first != last and self.groups and has_group(site for site, _ in (*first, *last)):
            return None
        return joined(first, last)

    def seeds(self, rng: random.Random) -> Iterator[Layout]:
        """Every single device and pair of them, an even split, and for tight memories each filled in turn.

        Also every group, and pipelines of groups.
        """
        if any(self.pins):
            found: Iterable[Layout] = product(*(self._seeds(pin, rng) for pin in self.pins))
        else:
            alone = [((device, self.layer_count),) for device in self.devices]
            pairs = permutations(alone, 2) if len(self.pins) > 1 else ()
            found = [*((placement,) for placement in self._seeds(None, rng)), *pairs]
        return filter(None, map(self.legal, found))

    def proposal(self, layout: Layout, rng: random.Random) -> Layout | None:
        """One random move away."""
        if len(self.pins) > 1 and rng.random() < _RETIE:
            if len(layout) > 1:
                return self.legal((rng.choice(layout),))
            layout *= 2
        phase = rng.randrange(len(layout))
        own = self.moves_of(layout)[phase]
        moves, frequencies = zip(*own.resizing, *own.reshaping, strict=True)
        results = list(rng.choices(moves, frequencies)[0](layout[phase]))
        return self.legal(_with(layout, phase, rng.choice(results))) if results else None

    def reshaped(self, layout: Layout) -> Iterator[Layout]:
        """Every plan that is one change of devices, of their order, or of the tie between phases away."""
        found = [
            _with(layout, phase, result)
            for phase, moves in enumerate(self.moves_of(layout))
            for move, _ in moves.reshaping
            for result in move(layout[phase])
        ]
        if len(self.pins) > 1:
            first, last = layout[0], layout[-1]
            alone = [((device, self.layer_count),) for device in self.devices]
            found += _together(layout, self.devices)
            found += [(each, last) for each in _spliced(first, last)]
            found += [(first, each) for each in _spliced(last, first)]
            found += [(first,), (last,), (last, first), *product(alone, [last]), *product([first], alone)]
        return filter(None, map(self.legal, dict.fromkeys(found)))

    def untied(self, layout: Layout) -> Iterator[Layout]:
        """Every plan in which one of two tied phases has been reshaped alone."""
        return self.reshaped(layout * 2) if len(layout) < len(self.pins) else iter(())

    def packed(self, order: Pin, least: int = 0) -> Placement:
        """Each open stage takes all that fits, and at least `least`; the last takes the rest, fit or not."""
        spare = self.layer_count - sum(layers or least for _, layers in order)
        last_open = max((i for i, (_, layers) in enumerate(order) if layers is None), default=None)
        placed: Placement = ()
        for i, (device, layers) in enumerate(order):
            if layers is None:
                layers = least + spare
                if i != last_open:
                    layers = max(least, self._most_that_fit(placed, device, layers))
                spare -= layers - least
            placed += ((device, layers),) if layers else ()
        return placed

    def _seeds(self, pin: Pin | None, rng: random.Random) -> Iterator[Placement]:
        if pin:
            yield from (self._even(pin), self.packed(pin, least=1))
            return
        yield from (((device, self.layer_count),) for device in self.devices)
        yield self._even(tuple((device, None) for device in self.devices[: self.layer_count]))
        orders: Iterable[Sequence[str]] = permutations(self.devices)
        if math.factorial(len(self.devices)) > _PACKING_ORDERS:
            orders = (rng.sample(self.devices, len(self.devices)) for _ in range(_PACKING_ORDERS))
        for order in orders:
            packed = self.packed(tuple((device, None) for device in order))
            yield packed
            if len(packed) > 1:  # tied weights are held once if one device has both ends
                yield self._wrapped(order)
        for group in self.groups:
            yield ((group, self.layer_count),)
            for sites in self._beside(group):
                yield from (self._even(pin := tuple((site, None) for site in sites)), self.packed(pin))

    def _beside(self, group: str) -> Iterator[list[str]]:
        """It, and then as many more groups of its size as there are; and those with the other devices."""
        sites = [group]
        for others in (
            [each for each in self.groups if len(devices_of(each)) == len(devices_of(group))],
            self.devices,
        ):
            for site in others:
                if all(set(devices_of(site)).isdisjoint(devices_of(each)) for each in sites):
                    sites = [*sites, site]
            if 1 < len(sites) <= self.layer_count:
                yield sites

    def _even(self, pin: Pin) -> Placement:
        spare = self.layer_count - sum(layers or 0 for _, layers in pin)
        open_count = sum(layers is None for _, layers in pin)
        shares = ((spare + i) // open_count for i in range(open_count))
        return tuple((device, layers or next(shares)) for device, layers in pin)

    def _wrapped(self, order: Sequence[str]) -> Placement:
        """The first device takes the first layer, the others all that fits, and the first the rest."""
        placed: Placement = ((order[0], 1),)
        spare = self.layer_count - 2
        for device in order[1:]:
            layers = self._most_that_fit(placed, device, spare)
            placed += ((device, layers),) if layers else ()
            spare -= layers
        return (*placed, (order[0], 1 + spare))

    def _most_that_fit(self, before: Placement, device: str, limit: int) -> int:
        if limit and self.fits((*before, (device, limit))):
            return limit
        return bisect_left(range(1, limit), True, key=lambda n: not self.fits((*before, (device, n))))


def _with(layout: Layout, phase: int, placement: Placement) -> Layout:
    return (*layout[:phase], placement, *layout[phase + 1 :])


def _spliced(own: Placement, other: Placement) -> Iterator[Placement]:
    """`own`, but as `other` before or after one of that one's boundaries, so that those stages are shared."""
    for i, (_, cut, _) in enumerate(spans(other)[1:], 1):
        yield (*other[:i], *((d, stop - max(start, cut)) for d, start, stop in spans(own) if stop > cut))
        yield (*((d, min(stop, cut) - start) for d, start, stop in spans(own) if start < cut), *other[i:])


def _together(layout: Layout, devices: Sequence[str]) -> Iterator[Layout]:
    """Changes to both phases at once, which keep their shared stages shared."""
    yield tuple(placement[::-1] for placement in layout)
    if len(layout) > 1 and min(map(len, layout)) > 1 and layout[0][0] == layout[1][0]:
        # Their shared first stage joins the second. Its device may take the end too, for tied weights.
        merged = [((rest[0][0], head[1] + rest[0][1]), *rest[1:]) for head, *rest in layout]
        wrapped = [(*each[:-1], (each[-1][0], each[-1][1] - 1), (each[0][0], 1)) for each in merged]
        yield from product(*zip(merged, wrapped, strict=True))
    used = devices_in(layout)
    for a, b in combinations(devices, 2):
        if a in used or b in used:
            trade = {a: b, b: a}
            yield tuple(tuple((trade.get(d, d), layers) for d, layers in placement) for placement in layout)


def _tidy(moved: Placement) -> Placement | None:
    stages: list[tuple[str, int]] = []
    for device, layers in moved:
        if layers < 0:
            return None
        if stages and stages[-1][0] == device:
            stages[-1] = device, stages[-1][1] + layers
        elif layers:
            stages.append((device, layers))
    return tuple(stages) if repeats_only_at_ends([device for device, _ in stages]) else None
