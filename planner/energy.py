"""The energy equation of QEIL v2 (arXiv 2602.06057) and its three factors. See docs/method.md."""

import math
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from qplan.planner.constants import POWER_FLOOR

Array = NDArray[np.float64]
_Values = TypeVar("_Values", float, Array)


def dasi(flops: Array, moved_bytes: Array, ridge: float) -> Array:
    """Arithmetic intensity over the device's ridge point, at most 1: how busy its arithmetic units are."""
    return np.minimum(1.0, flops / np.maximum(moved_bytes, 1.0) / ridge)


def cpq_penalty(fill: float) -> float:
    """The cost of memory pressure, where `fill` is used over capacity."""
    return 1.0 + 6.0 * max(0.0, fill - 0.7) ** 3


def thermal_yield(temperature_c: float, max_temperature_c: float) -> float:
    """Φ: the share of its cool efficiency that a warm device keeps."""
    return math.exp(-15.0 * max(0.0, temperature_c / max_temperature_c - 0.65) ** 2)


def nominal_power_w(tdp_w: float, saturation: _Values) -> _Values:
    """Busy power at this DASI, before the CPQ penalty and Φ."""
    return tdp_w * (POWER_FLOOR + (1.0 - POWER_FLOOR) * saturation)


def under_stress(seconds: float, nominal_j: float, stress: float, cap_w: float) -> tuple[float, float]:
    """Time and energy of some work, where `stress` is the CPQ penalty over Φ.

    A chip throttles rather than exceed its power cap, so the excess counts as time.
    """
    joules = nominal_j * stress
    return max(seconds, joules / cap_w), joules
