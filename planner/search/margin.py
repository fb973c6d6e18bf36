"""The default objective's last step: a gain within the model's error buys no device, and little time.

Plans with fewer devices may lie just behind the Pareto front, so this keeps a front for each number of them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Literal, NamedTuple

from qplan.planner.placement import Layout, devices_in, shape_of
from qplan.planner.search.archive import Archive
from qplan.planner.search.batch import extending, offer, take
from qplan.planner.search.front import SAME, Candidate, Staircase
from qplan.planner.search.space import Space
from qplan.planner.search.sweep import around

# Against measurements, modelled power errs by 18% to 23%, and time by 7% (decode) to 26% (prefill).
MODEL_ERROR = 0.2
LARGE_LOSS = 0.1  # of time
_MOST_ROUNDS = 8


class Objection(NamedTuple):
    """Why a plan is passed over: it gains less than `needed` on `rival`, which is simpler or much faster."""

    rival: Candidate
    price: Literal["device", "time"]
    needed: float


class Margin:
    """Judges the plans of an archive that fit and meet the limits. It never objects to all of them."""

    def __init__(self, space: Space, archive: Archive) -> None:
        self._space, self._archive, self._read = space, archive, 0
        # By the number of devices: the front, and the part of it whose devices all pay.
        self._fronts: defaultdict[int, Staircase] = defaultdict(Staircase)
        self._earned: dict[int, Staircase] = {}
        self._update()

    def ranked(self) -> list[Candidate]:
        """The plans that nothing objects to, best first."""
        worthy = Staircase()
        for front in self._earned.values():
            for plan in front.plans:
                if not any(self._too_slow(plan, self._fastest)):
                    worthy.add(plan)
        return self._archive.ranked(self._archive.goal.weights, worthy.plans)

    def objection(self, plan: Candidate, chosen: Candidate) -> Objection | None:
        """What speaks against `plan`: beside the chosen plan if anything does, or else beside another."""
        if _gain(plan, chosen) < MODEL_ERROR and self._devices(chosen) < self._devices(plan):
            return Objection(chosen, "device", MODEL_ERROR)
        others = chain(
            self._too_slow(plan, [chosen]), self._too_many(plan), self._too_slow(plan, self._fastest)
        )
        return next(others, None)

    def refine(self) -> None:
        """Searches round the best plan and its rivals, which the search for the front had no use for."""
        space, archive, done = self._space, self._archive, set[Layout]()
        for _ in range(_MOST_ROUNDS):
            if not (ranked := self.ranked()) or (best := ranked[0]).layout in done:
                return
            done.add(best.layout)
            for neighbour in (*space.reshaped(best.layout), *space.untied(best.layout)):
                archive.visit(neighbour)
            self._update()
            starts = [best]
            for count, front in self._fronts.items():
                if count <= self._devices(best) + 1:
                    starts.append(min(front.plans, key=lambda p: archive.distance(p, archive.goal.guide)))
                    starts.append(min(front.plans, key=lambda p: _gain(best, p)))
            for plan in dict.fromkeys(starts):
                self._resize(plan)
            self._update()

    def _resize(self, plan: Candidate) -> None:
        if max(map(len, shape := shape_of(plan.layout))) > 1:
            rows = around(self._space, plan.layout, far=True)
            found = offer(self._archive, shape, rows)
            for index in extending(self._fronts[self._devices(plan)], found, SAME):
                take(self._archive, shape, rows, found, index)

    def _update(self) -> None:
        """Takes in the plans that the archive has met since."""
        seen = self._archive.seen
        for plan in islice(seen.values(), self._read, None):
            if not (plan.overflow or plan.excess):
                self._fronts[self._devices(plan)].add(plan)
        self._read, self._earned = len(seen), {}
        for count in sorted(self._fronts):
            self._earned[count] = Staircase()
            for plan in self._fronts[count].plans:
                if not any(self._too_many(plan)):
                    self._earned[count].add(plan)

    def _too_many(self, plan: Candidate) -> Iterator[Objection]:
        """It must clearly beat each simpler plan that earns its own devices.

        Over the other simpler plans, half of one device's even share is enough. The eighth board of a
        pipeline can add only an eighth, and yet eight are twice as fast as four.
        """
        count = self._devices(plan)
        for fronts, needed in ((self._earned, MODEL_ERROR), (self._fronts, min(MODEL_ERROR, 0.5 / count))):
            for fewer in sorted(each for each in fronts if each < count):
                rival = fronts[fewer].fastest_within(plan.energy_j / (1 - needed))
                if rival and _gain(plan, rival) < needed:
                    yield Objection(rival, "device", needed)

    def _too_slow(self, plan: Candidate, rivals: Iterable[Candidate]) -> Iterator[Objection]:
        """A large loss of time needs a clear saving of energy, and one that outweighs it."""
        weights = self._archive.goal.weights
        for rival in rivals:
            if (loss := plan.time_s / rival.time_s - 1) > LARGE_LOSS:
                even = 1 - 1 / (1 + loss * weights.latency / weights.energy)
                if _gain(plan, rival) < (needed := max(MODEL_ERROR, even)):
                    yield Objection(rival, "time", needed)

    @property
    def _fastest(self) -> list[Candidate]:
        """The rivals in time. Along a whole front, every plan would have a like one that is faster."""
        return [front.plans[-1] for front in self._earned.values() if front.plans]

    def _devices(self, plan: Candidate) -> int:
        """Of the phases that the user left to the search."""
        phases = zip((plan.layout[0], plan.layout[-1]), self._space.pins, strict=False)
        return len(devices_in(tuple(placement for placement, pin in phases if not pin)))


def _gain(plan: Candidate, rival: Candidate) -> float:
    """The larger of the shares of the rival's energy and time that it saves."""
    return 1 - min(plan.energy_j / rival.energy_j, plan.time_s / rival.time_s)
