"""Linux's thermal zones and processor clocks."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from .sensors import open_sensor
from .sysfs import SYSFS, SensorError, read_number, read_text


class Clock(NamedTuple):
    """Of the cores that share one."""

    now_hz: float
    allowed_hz: float  # the ceiling that heat, a power mode or the user has set
    most_hz: float


def thermal_zones(root: Path = SYSFS) -> dict[str, float]:
    """Degrees Celsius, by names such as `thermal_zone0:cpu-thermal`. A zone that is off is left out."""
    zones = {}
    for zone in sorted((root / "class/thermal").glob("thermal_zone*")):
        with contextlib.suppress(SensorError):
            zones[f"{zone.name}:{read_text(zone / 'type')}"] = open_sensor(str(zone / "temp"))()
    return zones


def clocks(root: Path = SYSFS) -> dict[str, Clock]:
    """By cpufreq policy. One whose cores are offline is left out, and a virtual machine has none."""
    found = {}
    files = ("scaling_cur_freq", "scaling_max_freq", "cpuinfo_max_freq")  # cpuinfo_cur_freq is root's
    for policy in sorted((root / "devices/system/cpu/cpufreq").glob("policy*")):
        with contextlib.suppress(SensorError):
            found[policy.name] = Clock(*(1e3 * read_number(policy / file, "kilohertz") for file in files))
    return found
