"""The plans that a search has met: their Pareto front, and the choice among them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from qplan.data.target import Objective
from qplan.planner.placement import Placement

_TIE_BREAK = 1e-3  # the weight of the sum beside the maximum, as in the augmented Chebyshev distance


class Candidate(NamedTuple):
    energy_j: float
    latency_s: float
    underutilization: float
    overflow: float  # memory beyond capacity; 0 if it fits
    excess: float  # beyond the limits; 0 if it meets them
    placement: Placement


@dataclass(frozen=True)
class Goal:
    """How to choose from the front."""

    weights: Objective
    efficient_only: bool = False  # pass over any plan that another beats on both energy and latency

    @cached_property
    def guide(self) -> Objective:
        """Weights to steer by. Utilisation must not lure the search to plans that it may not select."""
        return replace(self.weights, utilization=0.0) if self.efficient_only else self.weights


ANY_PASSING = Goal(Objective(0.0, 0.0, 0.0, name=None))  # only memory and the limits steer the search


class Archive:
    """Keeps the plans that fit in memory and that no other dominates. Each is evaluated once.

    A plan that misses a limit never displaces one that meets them all.
    """

    def __init__(self, evaluate: Callable[[Placement], Candidate]) -> None:
        self._evaluate = evaluate
        self.seen: dict[Placement, Candidate] = {}
        self.front: list[Candidate] = []
        self.admissions = 0
        self._ideal = (math.inf, math.inf, math.inf)

    def visit(self, placement: Placement) -> Candidate:
        if (candidate := self.seen.get(placement)) is None:
            candidate = self.seen[placement] = self._evaluate(placement)
            if not candidate.overflow:
                self._admit(candidate)
        return candidate

    def distance(self, candidate: Candidate, weights: Objective) -> float:
        """Weighted Chebyshev distance from the best value of each objective.

        Energy and latency count as shares of their best. Scaling by the front's range would instead blow a
        0.1% difference up to the size of a tenfold one.
        """
        energy_j, latency_s, underutilization = self._ideal
        terms = (
            weights.energy * (candidate.energy_j / energy_j - 1.0),
            weights.latency * (candidate.latency_s / latency_s - 1.0),
            weights.utilization * (candidate.underutilization - underutilization),
        )
        return max(terms) + _TIE_BREAK * sum(terms)

    def ranked(self, goal: Goal) -> list[Candidate]:
        """The front, best first, whether or not a plan meets the limits."""
        plans = _efficient(self.front) if goal.efficient_only else self.front
        return sorted(
            plans, key=lambda plan: (self.distance(plan, goal.weights), plan.energy_j, plan.latency_s)
        )

    def leader(self, goal: Goal) -> Candidate:
        """The best plan that passes, or else the nearest miss."""
        return next((plan for plan in self.ranked(goal) if not plan.excess), None) or self.nearest_miss()

    def nearest_miss(self) -> Candidate:
        return min(self.seen.values(), key=lambda plan: (plan.overflow, plan.excess))

    def _admit(self, new: Candidate) -> None:
        energy_j, latency_s, idle, _, excess, _ = new
        for e, t, u, _, x, _ in reversed(self.front):  # the newest are the likeliest to be near
            if e <= energy_j and t <= latency_s and u <= idle and (excess or not x):
                return
        self.front = [
            old
            for old in self.front
            if old.energy_j < energy_j
            or old.latency_s < latency_s
            or old.underutilization < idle
            or (excess and not old.excess)
        ]
        self.front.append(new)
        self.admissions += 1
        best_j, best_s, best_idle = self._ideal
        self._ideal = min(best_j, energy_j), min(best_s, latency_s), min(best_idle, idle)


def _efficient(plans: Iterable[Candidate]) -> list[Candidate]:
    """The front in energy and latency alone."""
    kept = []
    fastest_s = fastest_passing_s = math.inf
    for plan in sorted(plans):
        if plan.latency_s < (fastest_s if plan.excess else fastest_passing_s):
            kept.append(plan)
            fastest_s = min(fastest_s, plan.latency_s)
            if not plan.excess:
                fastest_passing_s = plan.latency_s
    return kept
