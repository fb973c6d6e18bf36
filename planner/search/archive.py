"""The plans that a search has met: their Pareto front, and the choice among them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from qplan.data.target import Objective
from qplan.planner.arithmetic import ONE, Arithmetic, Number
from qplan.planner.cost.predictor import Estimate, Predictor
from qplan.planner.placement import Layout, devices_in, routes_of
from qplan.planner.search.front import Candidate, Staircase, Surface

# The weight of the sum beside the maximum, as in the augmented Chebyshev distance. The maximum alone would
# give up a tenth of the speed for a thousandth of the energy.
_TIE_BREAK = 0.05
_PENALTY = 10.0  # for each unit of overflow or excess: a walk may cross such plans, but does not stay


@dataclass(frozen=True)
class Goal:
    """How to choose from the front."""

    weights: Objective
    efficient_only: bool = False  # pass over any plan that another beats on both energy and time
    cautious: bool = False  # a gain must pass the model's error to buy a device or much time

    @property
    def three_way(self) -> bool:
        """Whether utilisation alone can keep a plan in the running."""
        return bool(self.weights.utilization) and not self.efficient_only

    @cached_property
    def guide(self) -> Objective:
        """Weights to steer by. Utilisation must not lure the search to plans that it may not select."""
        return self.weights if self.three_way else replace(self.weights, utilization=0.0)


class Archive:
    """Keeps the plans that fit and that no other dominates. Each is evaluated once.

    A plan that misses a limit never displaces one that meets them all.
    """

    def __init__(self, predictor: Predictor, goal: Goal) -> None:
        self.predictor, self.goal = predictor, goal
        self.seen: dict[Layout, Candidate] = {}
        self.admissions = 0
        # Of every plan that fits, and of those that also meet the limits.
        self.efficient, self.passing = Staircase(), Staircase()
        self.surface = Surface()  # of those that pass, where utilisation counts
        self._kept = (Surface(), self.surface) if goal.three_way else (self.efficient, self.passing)
        self._ideal: tuple[float, float, float] | None = None

    @property
    def front(self) -> list[Candidate]:
        every, passing = self._kept
        return [*passing.plans, *(plan for plan in every.plans if plan.excess)]

    @property
    def ideal(self) -> tuple[float, float, float]:
        """The front's best value of each objective."""
        if self._ideal is None:
            plans, idle = self.efficient.plans, self._kept[0].least_underutilization
            self._ideal = plans[0].energy_j, plans[-1].time_s, idle
        return self._ideal

    def visit(self, layout: Layout, known: Sequence[float] = ()) -> Candidate:
        """`known` is its estimate, if a batch has made one."""
        if (plan := self.seen.get(layout)) is None:
            plan = self.seen[layout] = Candidate._make(
                (*(known or self.predictor.estimate(routes_of(layout))), layout)
            )
            if not plan.overflow:
                fronts = [self._kept[0]] if plan.excess else self._kept
                if any([front.add(plan) for front in fronts]):  # noqa: C419, as each must be offered it
                    self.admissions, self._ideal = self.admissions + 1, None
                if self.goal.three_way:
                    for front in [self.efficient] if plan.excess else [self.efficient, self.passing]:
                        front.add(plan)
        return plan

    def distance(self, plan: Candidate | Estimate, weights: Objective, ops: Arithmetic = ONE) -> Number:
        """Weighted Chebyshev distance from the front's best value of each objective.

        Energy and time count as shares of their best. Scaling by the front's range would instead blow a
        0.1% difference up to the size of a tenfold one.
        """
        energy_j, time_s, underutilization = self.ideal
        energy = weights.energy * (plan.energy_j / energy_j - 1.0)
        time = weights.latency * (plan.time_s / time_s - 1.0)
        idle = weights.utilization * (plan.underutilization - underutilization)
        return ops.max(ops.max(energy, time), idle) + _TIE_BREAK * (energy + time + idle)

    def height(self, plan: Candidate | Estimate, weights: Objective, ops: Arithmetic = ONE) -> Number:
        """What a search descends. The logarithm lets one temperature serve near the front and far from it."""
        distance = ops.max(-0.9, self.distance(plan, weights, ops)) if self.admissions else 0.0
        return ops.log1p(distance) + ops.log1p(_PENALTY * (plan.overflow + plan.excess))

    def ranked(self, weights: Objective, among: Sequence[Candidate] | None = None) -> list[Candidate]:
        """The front, best first, whether or not a plan meets the limits; or these passing plans alone."""
        if among is not None:
            return sorted(among, key=self._order(weights, among))
        return sorted(self.front, key=self._order(weights, self.passing.plans))

    def leader(self, weights: Objective) -> Candidate:
        """The best plan that passes, or else the nearest miss."""
        if not (passing := self._kept[1].plans):
            return self.nearest_miss()
        return min(passing, key=self._order(weights, self.passing.plans))

    def _order(
        self, weights: Objective, passing: Sequence[Candidate]
    ) -> Callable[[Candidate], tuple[bool, float, Candidate]]:
        """Unless the user gave the weights, a split must earn its place in energy and time alone."""
        if not (weights.utilization and self.goal.efficient_only):
            return lambda plan: (False, self.distance(plan, weights), plan)
        guide, alone = self.goal.guide, (p for p in passing if len(devices_in(p.layout)) == 1)
        bar = min((self.distance(plan, guide) for plan in alone), default=math.inf)
        return lambda plan: (self.distance(plan, guide) > bar, self.distance(plan, weights), plan)

    def nearest_miss(self) -> Candidate:
        return min(self.seen.values(), key=lambda plan: (plan.overflow, plan.excess))
