"""Branch and bound over the whole space. What a bound cannot rule out, the predictor costs in batches."""

from collections.abc import Iterator
from functools import cache, lru_cache

import numpy as np

from qplan.data.groups import devices_of
from qplan.data.pins import Pin
from qplan.errors import QplanError
from qplan.planner.arithmetic import MANY, Array, Number
from qplan.planner.cost.pipelining import Pipelining
from qplan.planner.placement import Route, Shape, has_group
from qplan.planner.search.archive import Archive
from qplan.planner.search.batch import Rows, offer, routes_in, take
from qplan.planner.search.front import SAME, Staircase, is_new
from qplan.planner.search.space import Space

MOST_DEVICES = 6
MOST_LAYERS = 256
MOST_PLANS = 10_000_000  # whole or partial, that no bound rules out
_BATCH_ROWS = 8192  # that stay in the processor's cache
_BATCH_COST = 1000  # a batch takes as long as this many plans, however few it has
_MOST_TABLES = 128  # of a site's cost for every run of layers, that are kept
_NEVER = 1e30  # the cost of a stage that does not fit; infinity times a weight of 0 is no number
_BOTH = -1  # in place of the index of a phase, where all are placed alike
_CURE = "use --search pgsam, or narrow the search with --split, --prefill or --decode"

Order = tuple[str, ...]


def check_size(space: Space) -> None:
    if space.layer_count > MOST_LAYERS or (len(space.devices) > MOST_DEVICES and not all(space.pins)):
        raise QplanError(
            f"--search exact: it takes up to {MOST_LAYERS} layers on {MOST_DEVICES} devices, and this is"
            f" {space.layer_count} on {len(space.devices)}; {_CURE}"
        )


def exact(space: Space, archive: Archive, most_plans: int = MOST_PLANS) -> None:
    """Completes the archive's front, and adds the plan that its goal ranks first.

    The plans that it already holds make this quicker, and do not change the answer.
    """
    check_size(space)
    with np.errstate(invalid="ignore", divide="ignore"):  # part of a plan may have no work at all
        batches = list(_Tree(space, archive, most_plans).leaves())
    for shape, stored in batches:
        found = offer(archive, shape, rows := stored.astype(np.intp))
        if archive.goal.three_way:
            take(archive, shape, rows, found, np.argmin(found.underutilization + (found.overflow > 0)))
    for shape, stored in (
        batches if archive.goal.three_way and archive.front else ()
    ):  # now the ideal is known
        found = offer(archive, shape, rows := stored.astype(np.intp))
        distance = archive.distance(found, archive.goal.weights, MANY)
        fails = (found.overflow > 0) | (found.excess > SAME)
        take(archive, shape, rows, found, np.argmin(np.where(fails, np.inf, distance)))


class _Tree:
    """Places the last phase and then the first, a stage at a time, for many plans at once.

    The predictor bounds the stages placed so far. Dynamic programming bounds the rest, as the least sum of
    what each stage would cost alone, for several mixes of energy and time.
    """

    def __init__(self, space: Space, archive: Archive, most_plans: int) -> None:
        self._space, self._predictor, self._most = space, archive.predictor, most_plans
        self._spent, self._edges = 0, np.arange(space.layer_count + 1)
        # Nothing bounds utilisation, so where it counts, no plan that fits is ruled out.
        self._staircase = (Staircase() if archive.goal.three_way else archive.passing).corners()
        corners = np.minimum(self._staircase, _NEVER / 1e9)
        shares = np.array([0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0])
        scale = archive.ideal if archive.front else (1.0, 1.0)
        self._mixes = np.stack([shares / scale[0], (1 - shares) / scale[1]])  # [energy or time, mix]
        self._corners = corners.T @ self._mixes  # [corner, mix]
        self._alone, self._ahead = lru_cache(_MOST_TABLES)(self._cost_alone), cache(self._cost_ahead)

    def leaves(self) -> Iterator[tuple[Shape, np.ndarray]]:
        start, space = np.zeros((1, 0), np.intp), self._space
        if len(space.pins) == 1 or (space.groups and not any(space.pins)):
            for order in self._orders(_BOTH):
                if len(space.pins) == 1 or has_group(order):  # the others are among the pairs below
                    yield from (
                        ((order,), _packed(rows)) for rows in self._grow(_BOTH, order, (), start, 0.0)
                    )
        if len(space.pins) == 1:
            return
        prompts = [(order, self._ahead(0, self._pipelining(0, order), order)[0]) for order in self._orders(0)]
        least = np.min([cost for _, cost in prompts], axis=0)
        for last in self._orders(1):
            if not (found := list(self._grow(1, last, (), start, least))):
                continue
            placed = np.concatenate(found)
            routes = [(), *routes_in((last,), placed)]
            cost = self._mixed(*self._predictor.least(routes, len(set(last)), None, "additive", MANY))
            for first, ahead in prompts:
                if len(hopeful := placed[self._may_be_new(cost + ahead)]):
                    for rows in self._grow(0, first, last, hopeful, 0.0):
                        yield (first, last), _packed(np.roll(rows, -len(last), axis=1))

    def _orders(self, phase: int) -> list[Order]:
        if pin := self._space.pins[phase]:
            return [tuple(site for site, _ in pin)]
        sites = (*self._space.devices, *(self._space.groups if phase == _BOTH else ()))
        orders: list[Order] = [(site,) for site in sites]
        for order in orders:  # which grows as it is read
            used = {name for site in order for name in devices_of(site)}
            orders += [(*order, site) for site in sites if used.isdisjoint(devices_of(site))]
        orders += [(*order, order[0]) for order in orders if len(order) > 1]
        return [order for order in orders if len(order) <= self._space.layer_count]

    def _pipelining(self, phase: int, order: Order) -> Pipelining | None:
        return None if phase == 1 else self._predictor.pipelining(order)

    def _grow(
        self, phase: int, order: Order, decode: Order, rows: Rows, later: Array | float
    ) -> Iterator[Rows]:
        """`rows` hold the stops of `decode`, if it is placed, and then of the first stages of `order`."""
        done, piped = rows.shape[1] - len(decode), self._pipelining(phase, order)
        if not (done or decode or self._may_be_new(self._ahead(phase, piped, order)[:1] + later).any()):
            return
        here = rows[:, -1] if done else np.zeros(len(rows), np.intp)
        ahead = self._ahead(phase, piped, order[done + 1 :], order[done]) + later
        open_stops = (self._alone(phase, piped, order[done], done)[:, :, 0] < _NEVER) & (ahead[:, 0] < _NEVER)
        parents = max(1, _BATCH_ROWS // max(1, open_stops.sum(axis=1)[here].max()))
        for first in range(0, len(rows), parents):
            parent, stop = np.nonzero(open_stops[here[first : first + parents]])
            if not len(stop):
                continue
            grown = np.column_stack([rows[first + parent], stop])
            self._spend(len(grown) + _BATCH_COST)
            placed, partial = routes_in((decode, order[: done + 1]), grown)
            routes: list[Route] = [partial, placed] if decode else _routes(phase, partial)
            given = routes, len(set(decode or order)), piped
            energy_j, time_s, overflow = self._predictor.least(*given, "tight", MANY)
            hopeful = (overflow == 0) & is_new(self._staircase, energy_j, time_s)
            if piped:
                energy_j, time_s, _ = self._predictor.least(*given, "additive", MANY)
            cost = self._mixed(energy_j[hopeful], time_s[hopeful], 0.0) + ahead[stop[hopeful]]
            if len(grown := grown[hopeful][self._may_be_new(cost)]):
                yield from (
                    [grown] if done + 1 == len(order) else self._grow(phase, order, decode, grown, later)
                )

    def _cost_alone(self, phase: int, piped: Pipelining | None, site: str, index: int) -> Array:
        """By start, stop and mix, as stage `index` of its phase."""
        pin: Pin | None = self._space.pins[phase]
        if index and not pin:
            return self._alone(phase, piped, site, 0)
        start, stop = np.triu_indices(len(self._edges), 1)
        if pin and pin[index][1]:
            start, stop = (each[stop - start == pin[index][1]] for each in (start, stop))
        routes = _routes(phase, [(site, start, stop)])
        energy_j, time_s, overflow = self._predictor.least(routes, 1, piped, "additive", MANY)
        adds = not self._predictor.target.overlapped  # the times of stages that overlap do not add
        cost = np.full((len(self._edges), len(self._edges), self._mixes.shape[1]), _NEVER)
        cost[start, stop] = self._mixed(energy_j * adds, time_s * adds, overflow)
        return cost

    def _cost_ahead(
        self, phase: int, piped: Pipelining | None, order: Order, before: str | None = None
    ) -> Array:
        """By start and mix: the least that the layers from there on can cost on `order`, after `before`."""
        if not order:
            return np.where(self._edges == self._space.layer_count, 0.0, _NEVER)[:, None] + 0 * self._mixes[0]
        if before:
            return self._ahead(phase, piped, order) + self._crossing(phase, piped, before, order[0])
        index = len(pin) - len(order) if (pin := self._space.pins[phase]) else 0
        rest = self._ahead(phase, piped, order[1:], order[0])
        return (self._alone(phase, piped, order[0], index) + rest).min(axis=1)

    def _crossing(self, phase: int, piped: Pipelining | None, a: str, b: str) -> Array | float:
        predictor, leaders = self._predictor, (devices_of(a)[0], devices_of(b)[0])
        if predictor.target.overlapped:
            return 0.0
        linked_s = time_s = 0.0
        for part, table in enumerate(predictor.workflow.tables(1, piped)):
            if phase in (_BOTH, part):
                seconds = predictor.runs[part] * predictor.workflow.crossing_s(
                    table, *leaders, self._edges, MANY
                )
                linked_s += seconds
                time_s += piped.least_s(seconds, ()) if piped and not part else seconds
        return self._mixed(
            time_s * predictor.idle_w + linked_s * predictor.constants.link_power_w, time_s, 0.0
        )

    def _mixed(self, energy_j: Number, time_s: Number, overflow: Number) -> Array:
        cost = np.column_stack([energy_j, time_s]) @ self._mixes
        return cost + _NEVER * (np.asarray(overflow) > 0)[..., None]

    def _may_be_new(self, cost: Array) -> Number:
        """Whether any corner of the staircase lies above every one of a row's bounds."""
        hopeful = np.ones((len(cost), len(self._corners)), bool)
        for mix, corners in enumerate(self._corners.T):
            hopeful &= cost[:, mix, None] < corners
        return hopeful.any(axis=1)

    def _spend(self, plans: int) -> None:
        self._spent += plans
        if self._spent > self._most:
            raise QplanError(f"--search exact: over {self._most:,} plans are too close to rule out; {_CURE}")


def _routes(phase: int, route: Route) -> list[Route]:
    return [route] if phase == _BOTH else [(), route] if phase else [route, ()]


def _packed(rows: Rows) -> np.ndarray:
    return rows.astype(np.uint16)
