"""Fits a device's power to what a meter read during a kit's runs."""

from collections.abc import Iterator, Mapping

import numpy as np

from qplan.calibration.results import ResultEntry
from qplan.data.formats import FORMATS
from qplan.data.rates import CostModel, Power
from qplan.data.target import Device
from qplan.planner.constants import CONSTANTS
from qplan.planner.cost.energy import dasi
from qplan.planner.cost.timing import layer_seconds

_DASI_PRIOR = 0.05  # a spread of DASI as small as this says as little as the assumed slope does


def fit_power(entry: ResultEntry, device: Device, models: Mapping[str, CostModel]) -> Power | None:
    """The line `floor + (full - floor) * DASI`. A run weighs by its length, since a meter lags."""
    points = np.array([*_power_points(entry, device, models)]).reshape(-1, 3)
    if not entry.meter or not points[:, 1].any():
        return None
    saturation, watts, weights = points.T
    mean, mean_w = np.average(saturation, weights=weights), np.average(watts, weights=weights)
    rise = 1 - CONSTANTS.power_floor
    assumed_w = mean_w * rise / (CONSTANTS.power_floor + rise * mean)
    spread = np.average((saturation - mean) ** 2, weights=weights)
    along = np.average((saturation - mean) * (watts - mean_w), weights=weights)
    slope_w = (along + _DASI_PRIOR**2 * assumed_w) / (spread + _DASI_PRIOR**2)
    idle_w = min(entry.idle_w, 0.99 * mean_w)
    slope_w = np.clip(slope_w, 0.0, 0.99 * (mean_w - idle_w) / max(mean, 1e-9))  # the floor stays above idle
    return Power(
        float(idle_w), float(mean_w - slope_w * mean), float(mean_w + slope_w * (1 - mean)), entry.meter
    )


def _power_points(
    entry: ResultEntry, device: Device, models: Mapping[str, CostModel]
) -> Iterator[tuple[float, float, float]]:
    """Each metered phase's mean DASI, watts and seconds."""
    peak, bandwidth = device.peak_flops[FORMATS[entry.weights].rate], device.bandwidth_bytes_s
    for run in entry.runs if entry.meter else ():
        for phase, name in run.heads.items():
            load = run.load(device, phase)
            busy_s = load.counts[:, None] * layer_seconds(load, models[name].rates, peak, bandwidth) + 1e-12
            saturation = float(
                np.average(dasi(load.flops, load.moved_bytes, peak / bandwidth), weights=busy_s)
            )
            passes = max(1, run.new_tokens - 1) if phase == "decode" else 1
            for sample in run.samples:
                if phase in sample.watts:
                    yield saturation, sample.watts[phase], passes * sample.seconds[phase]
