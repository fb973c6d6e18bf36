"""Local search from where annealing ends: a new shape seldom looks good until its stages are resized."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, zip_longest

import numpy as np

from qplan.data.target import Objective
from qplan.planner.arithmetic import MANY
from qplan.planner.cost.predictor import Estimate
from qplan.planner.placement import Layout, Shape, shape_of
from qplan.planner.search.archive import Archive
from qplan.planner.search.batch import offer, take
from qplan.planner.search.space import Space
from qplan.planner.search.sweep import around

_SHAPES = 5  # off the front, that a round resizes for each goal
_FRONT_SHAPES = 8  # and on it
_PATIENCE = 3  # rounds that add nothing
_STARTS = 3  # of the front's plans of one shape, from which a round resizes
_PLANS_A_BATCH = 20  # single plans that take as long as one batch


class Polish:
    """Reshapes the leaders and resizes the best shapes, until the front settles or `batches` are spent."""

    def __init__(self, space: Space, archive: Archive, goals: Sequence[Objective], batches: int) -> None:
        self._space, self._archive, self._goals, self._left = space, archive, goals, float(batches)
        self._reshaped: set[Layout] = set()
        self._resized: set[Layout] = set()
        self._surveyed: set[Shape] = set()

    def run(self) -> None:
        archive, stale = self._archive, 0
        every_goal = (archive.goal.weights, *self._goals)
        while self._left > 0 and stale < _PATIENCE:
            before = archive.admissions or archive.nearest_miss()
            self._resize(archive.leader(weights).layout for weights in every_goal)
            self._reshape(archive.leader(weights).layout for weights in every_goal)
            self._resize(self._promising(self._resized))
            fresh = _by_shape(plan.layout for plan in archive.front if plan.layout not in self._resized)
            self._resize(
                each for group in sorted(fresh, key=len)[: -_FRONT_SHAPES - 1 : -1] for each in group
            )
            if stale:  # look further from the leaders
                self._reshape(self._promising(self._reshaped)[: _SHAPES * stale])
            groups = sorted(_by_shape(plan.layout for plan in archive.front), key=len, reverse=True)
            self._reshape(islice((g[len(g) // 2] for g in groups if self._reshaped.isdisjoint(g)), 2))
            stale = stale + 1 if before == (archive.admissions or archive.nearest_miss()) else 0

    def _reshape(self, layouts: Iterable[Layout]) -> None:
        space, archive = self._space, self._archive
        for layout in layouts:
            if layout not in self._reshaped and self._left > 0:
                self._reshaped.add(layout)
                known = len(archive.seen)
                for neighbour in (*space.reshaped(layout), *space.untied(layout)):
                    archive.visit(neighbour)
                self._left -= (len(archive.seen) - known) / _PLANS_A_BATCH

    def _resize(self, layouts: Iterable[Layout]) -> None:
        """From each, and on from the best plan that this gives for each goal."""
        archive = self._archive
        for group in _by_shape(each for each in dict.fromkeys(layouts) if each not in self._resized):
            shape, starts = shape_of(group[0]), group[:: 1 + (len(group) - 1) // _STARTS]
            self._resized.update(group if len(group) > 2 * _STARTS or max(map(len, shape)) == 1 else ())
            while starts and self._left > 0 and max(map(len, shape)) > 1:
                far = shape not in self._surveyed
                self._surveyed.add(shape)
                self._resized.update(starts)
                self._left -= 1
                rows = np.concatenate(
                    [around(self._space, each, far=far and not i) for i, each in enumerate(starts)]
                )
                found = offer(archive, shape, rows)
                lowest = {np.argmin(archive.height(found, weights, MANY)): 0 for weights in self._goals}
                best = (take(archive, shape, rows, found, index).layout for index in lowest)
                starts = [each for each in best if each not in self._resized and shape_of(each) == shape]

    def _promising(self, done: set[Layout]) -> list[Layout]:
        """For each goal, the lowest plan of each of the lowest shapes, unless it is `done`."""
        plans = list(self._archive.seen.values())
        figures, found = Estimate(*np.array([plan[:-1] for plan in plans]).T), []
        for weights in self._goals:
            order = np.argsort(self._archive.height(figures, weights, MANY), kind="stable").tolist()
            lowest = _first_of_each_shape(plans[index].layout for index in order)
            found.append(list(islice((each for each in lowest if each not in done), _SHAPES)))
        return list(dict.fromkeys(layout for layouts in zip_longest(*found) for layout in layouts if layout))


def _first_of_each_shape(layouts: Iterable[Layout]) -> Iterator[Layout]:
    met: set[Shape] = set()
    for layout in layouts:
        if (shape := shape_of(layout)) not in met and max(map(len, shape)) > 1:
            met.add(shape)
            yield layout


def _by_shape(layouts: Iterable[Layout]) -> list[list[Layout]]:
    groups = defaultdict(list)
    for layout in layouts:
        groups[shape_of(layout)].append(layout)
    return list(groups.values())
