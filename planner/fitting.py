"""Fits the constants of a layer's time to measured runs. With few runs they stay near what is assumed."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qplan.data.rates import CostModel, Rates
from qplan.planner.arithmetic import Array
from qplan.planner.cost.timing import Load, layer_seconds

_NOISE = 0.05  # of a run, as a share; one that errs by more pulls no harder (Huber's loss)
_STEP, _SETTLED, _MOST_STEPS = 1e-5, 1e-4, 60
_DOUBTS = {
    "compute_efficiency": 1.5,  # a target may state one peak for every precision
    "unhidden": 0.7,
    **dict.fromkeys(("bandwidth_efficiency", "operator_s", "stage_s"), 1.0),
    **dict.fromkeys(("attention_cost", "cache_cost", "activation_cost"), 1.0),
}
_PHASES_DIFFER = 0.5
_ANOTHER_DEVICE = {**dict.fromkeys(_DOUBTS, 0.3), "operator_s": 0.7}  # once their level is matched
_SAME_DEVICE = dict.fromkeys(_DOUBTS, 0.1)
_EARLIER_REQUESTS = 8  # what the margin of the same device's earlier calibration weighs
# Assumed: the error that comes from a model's being unlike those timed, if they are several, and if not.
_OTHER_MODELS, _ONE_MODEL = 0.05, 0.2
_WIDEST = 1000.0
NINETY_PERCENT = 1.8  # Student's t, for about ten requests


class Run(NamedTuple):
    """One phase of a whole model on one device."""

    load: Load
    peak_flops: float
    bandwidth_bytes_s: float
    seconds: float  # as measured

    def predicted_s(self, rates: Rates) -> float:
        by_pass = layer_seconds(self.load, rates, self.peak_flops, self.bandwidth_bytes_s).sum(axis=1)
        return float(self.load.counts @ (by_pass + rates.stage_s))


class TimedRequest(NamedTuple):
    """By phase, the median of its rounds."""

    model: str
    runs: Mapping[str, Run]


def fit(prior: Rates, doubts: Mapping[str, float], runs: Sequence[Run]) -> Rates:
    """The likeliest rates. `doubts` names those that may move, each with the deviation of its logarithm."""
    return _fit_together({"": prior}, doubts, {"": runs})[""]


def _fit_together(
    priors: Mapping[str, Rates], doubts: Mapping[str, float], runs: Mapping[str, Sequence[Run]]
) -> dict[str, Rates]:
    """Every phase's rates move by the same factors."""

    def rates_at(point: Array) -> dict[str, Rates]:
        factors = [*zip(doubts, np.exp(point * [*doubts.values()]).tolist(), strict=True)]
        return {
            p: replace(each, **{k: getattr(each, k) * f for k, f in factors}) for p, each in priors.items()
        }

    def errors(point: Array) -> Array:
        rates = rates_at(point)
        return np.log([run.predicted_s(rates[p]) / run.seconds for p in priors for run in runs[p]]) / _NOISE

    return rates_at(descend(errors, len(doubts)))


def descend(errors: Callable[[Array], Array], size: int) -> Array:
    """Gauss-Newton on reweighted errors, with a standard normal prior on the point."""

    def loss(point: Array) -> float:
        off = np.abs(errors(point))
        return float(np.where(off < 1, off**2, 2 * off - 1).sum() + point @ point)

    point, unit = np.zeros(size), np.eye(size)
    for _ in range(_MOST_STEPS):
        found, before = errors(point), loss(point)
        slopes = np.array([(errors(point + _STEP * each) - found) / _STEP for each in unit])
        weighted = slopes / np.maximum(1.0, np.abs(found))
        step = -np.linalg.solve(weighted @ slopes.T + unit, weighted @ found + point)
        step /= max(1.0, np.abs(step).max())
        while np.abs(step).max() > _SETTLED and loss(point + step) >= before:
            step /= 2
        if np.abs(step).max() <= _SETTLED:
            break
        point = point + step
    return point


def calibrate(
    assumed: Rates,
    requests: Sequence[TimedRequest],
    earlier: Mapping[str, CostModel] | None = None,
    same_device: bool = False,
) -> dict[str, CostModel]:
    """A cost model for each phase, starting from the `earlier` ones if there are any.

    The margin comes from how well each request is predicted without it.
    """
    prior = replace(assumed, activation_cost=1.0, unhidden=0.3)  # a logarithm cannot leave 0
    priors = {phase: earlier[phase].rates if earlier else prior for phase in requests[0].runs}
    doubts = _DOUBTS if not earlier else _SAME_DEVICE if same_device else _ANOTHER_DEVICE

    def fitted(seen: Sequence[TimedRequest]) -> dict[str, Rates]:
        return _heads(_levelled(priors, seen) if earlier and not same_device else priors, doubts, seen)

    without = [fitted([other for other in requests if other is not each]) for each in requests]
    several = (earlier and same_device) or len({each.model for each in requests}) > 1
    unlike = _OTHER_MODELS if several else _ONE_MODEL
    models = {}
    for phase, rates in fitted(requests).items():
        squares = [
            unlike**2 + math.log(each.runs[phase].seconds / each.runs[phase].predicted_s(blind[phase])) ** 2
            for each, blind in zip(requests, without, strict=True)
        ]
        least = 0.0
        if earlier and same_device:
            deviation = math.log1p(earlier[phase].margin) / NINETY_PERCENT
            squares += [deviation**2] * _EARLIER_REQUESTS
            least = min(deviation, _ONE_MODEL)  # more runs of one model say no more of the others
        deviation = max(least, math.sqrt(np.mean(squares)))
        models[phase] = CostModel(rates, min(_WIDEST, math.expm1(NINETY_PERCENT * deviation)))
    return models


def _levelled(priors: Mapping[str, Rates], requests: Sequence[TimedRequest]) -> dict[str, Rates]:
    """Most of the difference between two devices is one factor."""
    ratios = [run.seconds / run.predicted_s(priors[p]) for each in requests for p, run in each.runs.items()]
    return {phase: slowed(rates, float(np.median(ratios or [1.0]))) for phase, rates in priors.items()}


def slowed(rates: Rates, factor: float) -> Rates:
    return replace(
        rates,
        compute_efficiency=rates.compute_efficiency / factor,
        bandwidth_efficiency=rates.bandwidth_efficiency / factor,
        operator_s=rates.operator_s * factor,
        stage_s=rates.stage_s * factor,
    )


def _heads(
    priors: Mapping[str, Rates], doubts: Mapping[str, float], requests: Sequence[TimedRequest]
) -> dict[str, Rates]:
    """Both phases first, so that what one cannot see, such as decode's arithmetic, comes from the other."""
    runs = {phase: [each.runs[phase] for each in requests] for phase in priors}
    shared = _fit_together(priors, doubts, runs)
    if len(priors) == 1:
        return shared
    apart = {name: min(doubt, _PHASES_DIFFER) for name, doubt in doubts.items()}
    return {phase: fit(shared[phase], apart, runs[phase]) for phase in priors}
