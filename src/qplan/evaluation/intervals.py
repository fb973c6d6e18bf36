"""Estimates with their 95% confidence intervals, over the choice of questions."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_Z = 1.959964
_FEWEST = 5  # values from which a spread is worth estimating


class SampleEstimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None


def share(hits: Sequence[float]) -> SampleEstimate:
    """Wilson's interval, which holds near 0 and 1, and for few questions."""
    count, rate = len(hits), sum(hits) / len(hits)
    centre, scale = rate + _Z**2 / (2 * count), 1 + _Z**2 / count
    reach = _Z * math.sqrt(rate * (1 - rate) / count + _Z**2 / (4 * count**2))
    return SampleEstimate(rate, (max(0.0, (centre - reach) / scale), min(1.0, (centre + reach) / scale)))


def mean(totals: Sequence[float], sizes: Sequence[float] | None = None) -> SampleEstimate:
    """Of all the totals over all the sizes, which default to 1, with Student's interval."""
    count, weights = len(totals), np.ones(len(totals)) if sizes is None else np.array(sizes, float)
    value = float(sum(totals) / weights.sum())
    if count < _FEWEST:
        return SampleEstimate(value, None)
    error = float(np.std(np.array(totals) - value * weights, ddof=1) / weights.mean()) / math.sqrt(count)
    # The Cornish-Fisher series for Student's quantile: within 2% from four degrees of freedom on.
    free = count - 1
    quantile = _Z + (_Z**3 + _Z) / (4 * free) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * free**2)
    return SampleEstimate(value, (value - quantile * error, value + quantile * error))
