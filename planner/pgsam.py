"""Pareto-guided simulated annealing with momentum (QEIL v2, arXiv 2602.06057). See docs/method.md."""

import math
import random
from dataclasses import dataclass
from functools import partial
from itertools import cycle

from qplan.data.target import OBJECTIVES
from qplan.planner.archive import Archive, Candidate, Goal
from qplan.planner.placement import Placement
from qplan.planner.space import Space

_PENALTY = 10.0  # for each unit of overflow or excess: the walk may cross such plans, but does not stay


@dataclass(frozen=True)
class Schedule:
    iterations: int = 500  # published
    momentum: float = 0.3  # published
    hottest: float = 0.3  # temperatures are in units of distance: 0.01 is about 1% of energy or latency
    coldest: float = 0.003
    leg: int = 25  # iterations before the walk returns to the archive
    orders: int = 8  # device orders whose boundaries are settled afterwards, for each goal


THOROUGH = Schedule(iterations=4000, hottest=3.0, coldest=0.03, leg=100, orders=64)


def pgsam(space: Space, archive: Archive, goal: Goal, seed: int, schedule: Schedule = Schedule()) -> None:
    """Fills `archive`. The same seed gives the same front."""
    rng = random.Random(seed)
    for placement in filter(None, map(space.legal, space.seeds(rng))):
        archive.visit(placement)
    # Distances are measured from the least energy and the least latency, so those two are sought as well.
    goals = [goal, Goal(OBJECTIVES["energy"]), Goal(OBJECTIVES["latency"])]
    _anneal(space, archive, goals, schedule, rng)
    _descend(space, archive, goals)
    for each in goals:
        _settle(space, archive, each, schedule.orders)
    _descend(space, archive, goals)


def _anneal(
    space: Space, archive: Archive, goals: list[Goal], schedule: Schedule, rng: random.Random
) -> None:
    moves, frequencies = zip(*space.moves, strict=True)
    cooling = schedule.coldest / schedule.hottest
    velocity = 0.0
    for start, goal in zip(range(0, schedule.iterations, schedule.leg), cycle(goals)):
        current = archive.leader(goal)
        for iteration in range(start, min(start + schedule.leg, schedule.iterations)):
            results = list(rng.choices(moves, frequencies)[0](current.placement))
            if not results or (placement := space.legal(rng.choice(results))) is None:
                continue
            admissions = archive.admissions
            proposal = archive.visit(placement)
            improved = archive.admissions > admissions
            velocity = schedule.momentum * (velocity + improved)
            temperature = schedule.hottest * cooling ** (iteration / schedule.iterations) * (1.0 + velocity)
            rise = _height(archive, goal, proposal) - _height(archive, goal, current)
            if rise <= 0 or rng.random() < math.exp(-rise / temperature):
                current = proposal


def _height(archive: Archive, goal: Goal, candidate: Candidate) -> float:
    """What the walk descends. The logarithm lets one temperature serve near the front and far from it."""
    distance = max(0.0, archive.distance(candidate, goal.guide)) if archive.front else 0.0
    return math.log1p(distance) + math.log1p(_PENALTY * (candidate.overflow + candidate.excess))


def _settle(space: Space, archive: Archive, goal: Goal, orders: int) -> None:
    """Moves the boundaries downhill in the most promising device orders.

    A new order seldom looks good until its boundaries have moved, and a walk rarely stays that long.
    """
    height = partial(_height, archive, goal)
    best_by_order: dict[tuple[str, ...], Candidate] = {}
    for plan in sorted(archive.seen.values(), key=height):
        best_by_order.setdefault(tuple(device for device, _ in plan.placement), plan)
    for plan in list(best_by_order.values())[:orders]:
        previous = None
        while plan is not previous:
            nearby = [archive.visit(p) for p in map(space.legal, space.transfer(plan.placement)) if p]
            previous, plan = plan, min([plan, *nearby], key=height)


def _descend(space: Space, archive: Archive, goals: list[Goal]) -> None:
    """Tries every move on each goal's leader, until no move gives a new leader."""
    expanded: set[Placement] = set()
    while fresh := [p for goal in goals if (p := archive.leader(goal).placement) not in expanded]:
        expanded.add(fresh[0])
        for move, _ in space.moves:
            for placement in filter(None, map(space.legal, move(fresh[0]))):
                archive.visit(placement)
