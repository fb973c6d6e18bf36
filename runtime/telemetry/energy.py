"""The energy of a bundle's work: metered where a meter sees all of its devices, and otherwise modelled."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..engines import cuda_index, on_cpu
from ..errors import BundleError
from ..format import manifest
from .meters import find_meter, open_meter
from .sysfs import SYSFS, SensorError

METERED, MODELLED = "metered", "modelled"


@dataclass(frozen=True)
class Energy:
    joules: Callable[[], float]  # a running total: take its difference over the work
    basis: str
    source: str  # in words, for the user


def open_energy(folder: Path, contents: manifest.Manifest, meter: str = "auto", root: Path = SYSFS) -> Energy:
    """`meter` is `auto`, `model`, or what `open_meter` takes. One that is named must work."""
    if meter not in ("auto", "model"):
        named = open_meter(meter, root)
        return Energy(named.joules, METERED, named.name)
    record, why = json.loads((folder / manifest.FILE).read_bytes()), "no meter was asked for"
    if meter == "auto":
        try:
            found = find_meter(metered_gpus(folder, contents), root)
            return Energy(found.joules, METERED, found.name)
        except SensorError as error:
            why = str(error)
    prediction = record.get("prediction")
    power_w = prediction.get("power_w") if isinstance(prediction, dict) else None
    if not isinstance(power_w, int | float) or not 0 < power_w < math.inf:
        raise BundleError(f"{folder / manifest.FILE}: it has no predicted power; copy the bundle again")
    start = time.perf_counter()
    source = f"the plan's predicted {power_w:.3g} W over the measured time; {why}"
    return Energy(lambda: power_w * (time.perf_counter() - start), MODELLED, source)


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
