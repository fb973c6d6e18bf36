"""Many plans of one shape, costed at once. A row holds where each stage stops, phase after phase."""

from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from qplan.planner.arithmetic import MANY
from qplan.planner.cost.predictor import Estimate
from qplan.planner.placement import Layout, Route, Shape, joined
from qplan.planner.search.archive import Archive
from qplan.planner.search.front import SAME, Candidate, Staircase, is_new

Rows = NDArray[np.intp]


def row_of(layout: Layout) -> list[int]:
    return [stop for placement in layout for stop in accumulate(layers for _, layers in placement)]


def layout_at(shape: Shape, row: Rows) -> Layout:
    stops = iter(row.tolist())
    edges = [pairwise([0, *(next(stops) for _ in order)]) for order in shape]
    return joined(
        *(
            tuple((device, stop - start) for device, (start, stop) in zip(order, own, strict=True))
            for order, own in zip(shape, edges, strict=True)
        )
    )


def routes_in(shape: Shape, rows: Rows) -> list[Route]:
    columns = iter(np.ascontiguousarray(rows.T))
    routes: list[Route] = []
    for order in shape:
        stops = [next(columns) for _ in order]
        routes.append(list(zip(order, [0, *stops], stops, strict=False)))
    return routes


def offer(archive: Archive, shape: Shape, rows: Rows) -> Estimate:
    """Costs every row, and brings into the archive those that extend its front."""
    energy_j, time_s, idle, overflow, excess = archive.predictor.estimate(routes_in(shape, rows), MANY)
    found = Estimate(energy_j, time_s, idle, overflow, excess + np.zeros(len(rows)))
    for front, allowed in ((archive.passing, SAME), (archive.efficient, np.inf)):
        for index in extending(front, found, allowed):
            take(archive, shape, rows, found, index)
    if archive.goal.three_way and len(passing := np.flatnonzero((overflow == 0) & (excess == 0))):
        for index in passing[archive.surface.sample_of_new(np.stack(found[:3])[:, passing])]:
            take(archive, shape, rows, found, index)
    return found


def extending(front: Staircase, found: Estimate, allowed_excess: float) -> Rows:
    """The indices of the plans that fit, and that neither `front` nor another of them dominates."""
    energy_j, time_s, _, overflow, excess = found
    new = np.flatnonzero(
        (overflow == 0) & (excess <= allowed_excess) & is_new(front.corners(), energy_j, time_s)
    )
    if not len(new):
        return new
    new = new[np.lexsort((time_s[new], energy_j[new]))]
    fastest_before_s = np.minimum.accumulate(np.concatenate(([np.inf], time_s[new[:-1]])))
    return new[time_s[new] < fastest_before_s * (1 - SAME)]


def take(archive: Archive, shape: Shape, rows: Rows, found: Estimate, index: np.intp) -> Candidate:
    """Brings one row into the archive. One that only just misses a limit is judged again, alone."""
    known = () if 0 < found.excess[index] <= SAME else [column.item(index) for column in found]
    return archive.visit(layout_at(shape, rows[index]), known)
