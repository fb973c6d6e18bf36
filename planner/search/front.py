"""Sets of plans of which none dominates another."""

import math
from bisect import bisect_left, bisect_right
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qplan.planner.arithmetic import Array, Number
from qplan.planner.placement import Layout

SAME = 1e-9  # figures this close are equal: they are one sum, taken in another order
_CELL = 0.01


class Candidate(NamedTuple):
    """An `Estimate`, with its plan."""

    energy_j: float
    time_s: float
    underutilization: float
    overflow: float
    excess: float
    layout: Layout


class Staircase:
    """In energy and time, most frugal first."""

    def __init__(self) -> None:
        self.plans: list[Candidate] = []
        self._energies: list[float] = []
        self._times = [math.inf]  # entry i is the least time among the first i plans

    def add(self, new: Candidate) -> bool:
        if self._times[bisect_right(self._energies, new.energy_j * (1 + SAME))] <= new.time_s * (1 + SAME):
            return False
        first = last = bisect_left(self._energies, new.energy_j * (1 - SAME))
        while last < len(self.plans) and self.plans[last].time_s >= new.time_s * (1 - SAME):
            last += 1
        self.plans[first:last], self._energies[first:last] = [new], [new.energy_j]
        self._times[first + 1 : last + 1] = [new.time_s]
        return True

    def fastest_within(self, energy_j: float) -> Candidate | None:
        """Of the plans that take less energy than this."""
        count = bisect_left(self._energies, energy_j)
        return self.plans[count - 1] if count else None

    @property
    def least_underutilization(self) -> float:
        return min([plan.underutilization for plan in self.plans])

    def corners(self) -> Array:
        """Energies and times, as two rows. A plan is new if it is below both in some column."""
        return np.array([[*self._energies, math.inf], self._times]) * (1 - SAME)


class Surface:
    """In energy, time and under-utilisation."""

    def __init__(self) -> None:
        self.plans: list[Candidate] = []
        self.points = np.zeros((3, 0))

    def add(self, new: Candidate) -> bool:
        energy_j, time_s, idle = self.points
        slack_j, slack_s = new.energy_j * SAME, new.time_s * SAME
        above = energy_j - new.energy_j, time_s - new.time_s, idle - new.underutilization
        if ((above[0] <= slack_j) & (above[1] <= slack_s) & (above[2] <= SAME)).any():
            return False
        kept = (above[0] < -slack_j) | (above[1] < -slack_s) | (above[2] < -SAME)
        for index in np.flatnonzero(~kept)[::-1]:
            del self.plans[index]
        self.plans.append(new)
        self.points = np.column_stack([self.points[:, kept], new[:3]])
        return True

    @property
    def least_underutilization(self) -> float:
        return float(self.points[2].min())

    def sample_of_new(self, points: Array) -> NDArray[np.intp]:
        """The columns that extend it on a grid of energy and utilisation. A whole surface has too many."""
        energy_j, time_s, idle = np.concatenate([self.points, points], axis=1)
        rows = 1 + np.minimum(np.log(energy_j / energy_j.min()) / _CELL, 1 / _CELL).astype(np.intp)
        columns = 1 + (idle / _CELL).astype(np.intp)
        fastest_s = np.full((rows.max() + 1, columns.max() + 1), np.inf)
        np.minimum.at(fastest_s, (rows, columns), time_s)
        fastest_s = np.minimum.accumulate(np.minimum.accumulate(fastest_s, axis=0), axis=1)
        beside_s = np.minimum(fastest_s[rows - 1, columns], fastest_s[rows, columns - 1])
        new = np.flatnonzero((time_s == fastest_s[rows, columns]) & (time_s < beside_s * (1 - SAME)))
        _, first = np.unique(time_s[new], return_index=True)
        return new[first][new[first] >= len(self.plans)] - len(self.plans)


def is_new(corners: Array, energy_j: Number, time_s: Number) -> Number:
    return time_s < corners[1][np.searchsorted(corners[0, :-1], energy_j, side="right")]
