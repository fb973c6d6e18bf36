"""The energy of a bundle's work: metered where a meter sees all of its devices, and otherwise modelled."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..engines import cuda_index, on_cpu
from ..errors import BundleError
from ..format import manifest
from .meters import Meter, find_meter, open_meter
from .sysfs import SYSFS, SensorError

METERED, MODELLED = "metered", "modelled"
# On an H200, NVML read a burst of this length up to 4% low, and one of half a second up to 16%.
_SHORTEST_LAGGING_S = 2.0


class Spent(NamedTuple):
    joules: float
    basis: str
    source: str


@dataclass(frozen=True)
class Energy:
    joules: Callable[[], float]  # a running total: take its difference over the work
    basis: str
    source: str  # in words, for the user
    brief_w: float | None = None  # if its meter lags, the predicted power, which stands in for brief work

    def spent(self, joules: float, seconds: float) -> Spent:
        """What to report for one piece of work, over which the running total rose by `joules`."""
        if self.brief_w is None or seconds >= _SHORTEST_LAGGING_S:
            return Spent(joules, self.basis, self.source)
        why = f"{self.source} lags too much to meter under {_SHORTEST_LAGGING_S:g} s"
        return Spent(self.brief_w * seconds, MODELLED, _modelled(self.brief_w, why))


def open_energy(folder: Path, contents: manifest.Manifest, meter: str = "auto", root: Path = SYSFS) -> Energy:
    """`meter` is `auto`, `model`, or what `open_meter` takes. One that is named must work."""
    if meter not in ("auto", "model"):
        return _metered(open_meter(meter, root), folder)
    why = "no meter was asked for"
    if meter == "auto":
        try:
            return _metered(find_meter(metered_gpus(folder, contents), root), folder)
        except SensorError as error:
            why = str(error)
    power_w, start = _predicted_w(folder), time.perf_counter()
    return Energy(lambda: power_w * (time.perf_counter() - start), MODELLED, _modelled(power_w, why))


def _metered(meter: Meter, folder: Path) -> Energy:
    return Energy(meter.joules, METERED, meter.name, _predicted_w(folder) if meter.lags else None)


def _modelled(power_w: float, why: str) -> str:
    return f"the plan's predicted {power_w:.3g} W over the measured time; {why}"


def _predicted_w(folder: Path) -> float:
    prediction = json.loads((folder / manifest.FILE).read_bytes()).get("prediction")
    power_w = prediction.get("power_w") if isinstance(prediction, dict) else None
    if not isinstance(power_w, int | float) or not 0 < power_w < math.inf:
        raise BundleError(f"{folder / manifest.FILE}: it has no predicted power; copy the bundle again")
    return power_w


def metered_gpus(folder: Path, contents: manifest.Manifest) -> list[int]:
    """The stages' NVIDIA GPUs, by CUDA's numbers. Raises if a stage runs where no meter here can see it."""
    gpus, devices = set(), json.loads((folder / manifest.FILE).read_bytes()).get("devices")
    for stage in contents.stages:
        device = devices.get(stage.device) if isinstance(devices, dict) else None
        integrated = isinstance(device, dict) and device.get("kind") == "igpu"
        if contents.deployment and contents.deployment.devices[stage.device].host:
            raise SensorError(f"no meter here sees {stage.device}, which is on another host")
        if (index := cuda_index(stage)) is not None:
            gpus.add(index)
        elif not on_cpu(stage) and not integrated:
            raise SensorError(f"no meter is known for {stage.device} ({stage.runs_on})")
    return sorted(gpus)
