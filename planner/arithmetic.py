"""One predictor serves one plan at a time, and thousands at once.

It never branches on a boundary between layers, so each may be an int, or an array with one for every plan.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[np.float64]
Number: TypeAlias = Any  # an int, float or bool, or an array of them


@dataclass(frozen=True, slots=True)
class Arithmetic:
    """What Python's operators do not cover. numpy's functions take a microsecond even on one number."""

    max: Callable[[Number, Number], Number]
    min: Callable[[Number, Number], Number]
    where: Callable[[Number, Number, Number], Number]
    exp: Callable[[Number], Number]
    log1p: Callable[[Number], Number]
    any: Callable[[Number], Any]
    at: Callable[[Array, Any], Number]


ONE = Arithmetic(
    lambda a, b: a if a > b else b,
    lambda a, b: a if a < b else b,
    lambda condition, a, b: a if condition else b,
    math.exp,
    math.log1p,
    bool,
    np.ndarray.item,
)
MANY = Arithmetic(np.maximum, np.minimum, np.where, np.exp, np.log1p, np.any, np.ndarray.__getitem__)


def prefix_sums(values: Any) -> Array:
    """Entry i is the sum of the values before i."""
    return np.concatenate(([0.0], np.cumsum(values, dtype=np.float64)))
