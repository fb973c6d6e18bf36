"""Trains the telemetry path and its gate, on runs measured in other conditions than the baseline."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from qplan.planner.arithmetic import Array
from qplan.planner.fitting import NINETY_PERCENT, descend
from qplan.runtime.telemetry.gate import SIGNALS, distance, slowdown

MOVED = 0.15  # a signal that moved less is noise in its reading, and teaches nothing
_NOISE = 0.15  # of a disturbed run, as a share
_DOUBTS = {**dict.fromkeys(SIGNALS, 1.5), "bias": 1.5, "slope": 8.0}
# Heat or a lower clock speeds nothing up. `load` is free, as it only bends `crowding`'s curve.
_LEAST = {name: 0.0 for name in SIGNALS if name != "load"}
_LEARNED_DOUBT = 0.2  # of those, for a figure that earlier runs have trained
_EARLIER_CONDITIONS = 2  # what the earlier doubt weighs


class Observation(NamedTuple):
    moved: Mapping[str, float]  # the signals
    slowdown: float  # its time, over the same request's in the baseline


def train(
    prior: Mapping[str, float], learned: Mapping[str, float], runs: Sequence[Observation]
) -> dict[str, float]:
    """The figures of `learned`, and those that `runs` tell of. `prior` is the whole gate before them."""
    names = [name for name in SIGNALS if any(abs(run.moved[name]) >= MOVED for run in runs)]
    if not names:
        return dict(learned)
    doubts = {
        name: _DOUBTS[name] * (_LEARNED_DOUBT if name in learned else 1) for name in (*names, "bias", "slope")
    }

    def fitted(seen: Sequence[Observation]) -> dict[str, float]:
        def gate_at(point: Array) -> dict[str, float]:
            steps = zip(doubts.items(), point.tolist(), strict=True)
            gate = {name: prior[name] + step * doubt for (name, doubt), step in steps}
            return {**prior, **{name: max(gate[name], _LEAST.get(name, -math.inf)) for name in gate}}

        return gate_at(descend(lambda point: _errors(gate_at(point), seen) / _NOISE, len(doubts)))

    # Each condition is predicted without its own runs.
    squares = [prior["doubt"] ** 2] * (_EARLIER_CONDITIONS if learned else 1)
    for moved in {tuple(run.moved.items()): run.moved for run in runs}.values():
        if distance(moved) >= MOVED:
            blind = fitted([run for run in runs if run.moved != moved])
            errors = _errors(blind, [run for run in runs if run.moved == moved])
            squares.append(float(np.mean(np.square(NINETY_PERCENT * errors / distance(moved)))))
    gate, doubt = fitted(runs), min(10.0, math.sqrt(sum(squares) / len(squares)))
    return {**learned, **{name: gate[name] for name in doubts}, "doubt": doubt}


def _errors(gate: Mapping[str, float], runs: Sequence[Observation]) -> Array:
    return np.log([slowdown(gate, run.moved) / run.slowdown for run in runs])
