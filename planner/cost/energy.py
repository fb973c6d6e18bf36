"""The three factors of QEIL v2's energy equation (arXiv 2602.06057). See docs/method.md."""

import numpy as np

from qplan.planner.arithmetic import ONE, Arithmetic, Array, Number
from qplan.planner.constants import CONSTANTS, Constants


def dasi(flops: Array, moved_bytes: Array, ridge: float) -> Array:
    """Arithmetic intensity over the device's ridge point, at most 1: how busy its arithmetic units are."""
    return np.minimum(1.0, flops / np.maximum(moved_bytes, 1.0) / ridge)


def cpq_penalty(fill: Number, constants: Constants = CONSTANTS, ops: Arithmetic = ONE) -> Number:
    """The cost of memory pressure, where `fill` is used over capacity."""
    over = ops.max(0.0, fill - constants.cpq_onset)
    return 1.0 + constants.cpq_gain * over * over * over


def thermal_yield(
    temperature_c: Number, max_temperature_c: float, constants: Constants = CONSTANTS, ops: Arithmetic = ONE
) -> Number:
    """Φ: the share of its cool efficiency that a warm device keeps."""
    over = ops.max(0.0, temperature_c / max_temperature_c - constants.phi_onset)
    return ops.exp(-constants.phi_gain * over * over)


def nominal_power_w(tdp_w: float, saturation: Number, constants: Constants = CONSTANTS) -> Number:
    """Busy power at this DASI, before the CPQ penalty and Φ."""
    return tdp_w * (constants.power_floor + (1.0 - constants.power_floor) * saturation)


def gpu_power_w(
    tdp_w: float, saturation: Number, reached: Number, constants: Constants = CONSTANTS
) -> Number:
    """The same for a GPU, whose work reaches that share of the roofline. One that waits draws little."""
    working = constants.gpu_power_reached * reached + constants.gpu_power_dasi * saturation
    return tdp_w * np.minimum(1.0, constants.gpu_power_floor + working)
