"""The placements that a search may visit: where it starts, and the moves between them."""

import math
import random
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise, permutations

from qplan.planner.pins import Pin
from qplan.planner.placement import Placement, repeats_only_at_ends

_PACKING_ORDERS = 24  # every order of four devices

Move = Callable[[Placement], Iterable[Placement]]


@dataclass(frozen=True)
class Space:
    """Runs of layers, one for each device in use; one device may hold both ends. A pin narrows it."""

    layer_count: int
    devices: tuple[str, ...]
    fits: Callable[[Placement], bool]  # also of a placement that covers only the first layers
    pin: Pin | None = None

    @property
    def moves(self) -> list[tuple[Move, float]]:
        """Each with how often to try it. A move yields all its results; `legal` has the last word."""
        published: list[tuple[Move, float]] = [(self._by_one, 3), (self._by_two, 2), (self._to_midpoint, 1)]
        if self.pin:
            return [*published, (self.transfer, 3)]
        return [
            *published,
            (self.transfer, 3),
            (_reorder, 2),
            (self._replace, 2),
            (self._add, 2),
            (_empty, 1),
        ]

    def legal(self, moved: Placement) -> Placement | None:
        """`moved` with empty stages dropped and neighbours merged, or `None` if it lies outside the space."""
        stages: list[tuple[str, int]] = []
        for device, layers in moved:
            if layers < 0 or (self.pin and not layers):
                return None
            if stages and stages[-1][0] == device:
                stages[-1] = device, stages[-1][1] + layers
            elif layers:
                stages.append((device, layers))
        return tuple(stages) if repeats_only_at_ends([device for device, _ in stages]) else None

    def seeds(self, rng: random.Random) -> Iterator[Placement]:
        """Every single device, an even split, and each device filled in turn, for tight memories."""
        if self.pin:
            yield self._even(self.pin)
            yield self._packed(self.pin)
            return
        yield from (((device, self.layer_count),) for device in self.devices)
        yield self._even(tuple((device, None) for device in self.devices[: self.layer_count]))
        orders: Iterable[Sequence[str]] = permutations(self.devices)
        if math.factorial(len(self.devices)) > _PACKING_ORDERS:
            orders = (rng.sample(self.devices, len(self.devices)) for _ in range(_PACKING_ORDERS))
        for order in orders:
            packed = self._packed(tuple((device, None) for device in order))
            yield packed
            if len(packed) > 1:  # tied weights are held once if one device has both ends
                yield self._wrapped(order)

    def _even(self, pin: Pin) -> Placement:
        spare = self.layer_count - sum(layers or 0 for _, layers in pin)
        open_count = sum(layers is None for _, layers in pin)
        shares = ((spare + i) // open_count for i in range(open_count))
        return tuple((device, layers or next(shares)) for device, layers in pin)

    def _packed(self, pin: Pin) -> Placement:
        """Each open stage takes all that fits; the last takes the rest, whether or not it fits."""
        least = 1 if self.pin else 0
        spare = self.layer_count - sum(layers or least for _, layers in pin)
        last_open = max((i for i, (_, layers) in enumerate(pin) if layers is None), default=None)
        placed: Placement = ()
        for i, (device, layers) in enumerate(pin):
            if layers is None:
                layers = least + spare
                if i != last_open:
                    layers = max(least, self._most_that_fit(placed, device, layers))
                spare -= layers - least
            placed += ((device, layers),) if layers else ()
        return placed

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
        return bisect_left(range(1, limit + 1), True, key=lambda n: not self.fits((*before, (device, n))))

    def _open(self, placement: Placement) -> list[int]:
        """The stages whose size may change."""
        return [i for i in range(len(placement)) if not (self.pin and self.pin[i][1])]

    def _by_one(self, placement: Placement) -> Iterator[Placement]:
        return (_shift(placement, i, j, n) for i, j in pairwise(self._open(placement)) for n in (1, -1))

    def _by_two(self, placement: Placement) -> Iterator[Placement]:
        return (_shift(placement, i, j, n) for i, j in pairwise(self._open(placement)) for n in (2, -2))

    def _to_midpoint(self, placement: Placement) -> Iterator[Placement]:
        for i, j in pairwise(self._open(placement)):
            yield _shift(placement, i, j, (placement[i][1] - placement[j][1]) // 2)

    def transfer(self, placement: Placement) -> Iterator[Placement]:
        """Layers from any stage to any other; those between slide along."""
        for i, j in permutations(self._open(placement), 2):
            yield from (_shift(placement, i, j, n) for n in _strides(placement[i][1]))

    def _replace(self, placement: Placement) -> Iterator[Placement]:
        """An unused device takes over from a used one, or the model's two ends are joined or parted."""
        (first, head), (last, tail) = placement[0], placement[-1]
        yield from (((new, head), *placement[1:]) for new in (last, *self._unused(placement)))
        yield from ((*placement[:-1], (new, tail)) for new in (first, *self._unused(placement)))
        for old in dict(placement):
            for new in self._unused(placement):
                yield tuple((new if device == old else device, layers) for device, layers in placement)

    def _add(self, placement: Placement) -> Iterator[Placement]:
        """A new stage from either side of an old one: on an unused device, or joining the two ends."""
        unused, last = self._unused(placement), len(placement) - 1
        for i, (device, layers) in enumerate(placement):
            before, after = placement[:i], placement[i + 1 :]
            for n in _strides(layers):
                kept = device, layers - n
                for new in unused + [placement[-1][0]] * (i == 0 < last):
                    yield (*before, (new, n), kept, *after)
                for new in unused + [placement[0][0]] * (i == last > 0):
                    yield (*before, kept, (new, n), *after)
                if last == 0:
                    yield from (((device, layers - n - 1), (new, n), (device, 1)) for new in unused)

    def _unused(self, placement: Placement) -> list[str]:
        used = dict(placement)
        return [device for device in self.devices if device not in used]


def _reorder(placement: Placement) -> Iterator[Placement]:
    """Two stages trade places, or only devices."""
    for i, j in combinations(range(len(placement)), 2):
        (a, m), (b, n) = placement[i], placement[j]
        for first, second in (((b, n), (a, m)), ((b, m), (a, n))):
            yield (*placement[:i], first, *placement[i + 1 : j], second, *placement[j + 1 :])


def _empty(placement: Placement) -> Iterator[Placement]:
    return (_shift(placement, i, j, placement[i][1]) for i, j in permutations(range(len(placement)), 2))


def _shift(placement: Placement, giver: int, taker: int, layers: int) -> Placement:
    stages = list(placement)
    stages[giver] = stages[giver][0], stages[giver][1] - layers
    stages[taker] = stages[taker][0], stages[taker][1] + layers
    return tuple(stages)


def _strides(layers: int) -> list[int]:
    """1, 2, 4, ... below `layers`: any distance takes only a few moves."""
    return [1 << power for power in range((layers - 1).bit_length())]
