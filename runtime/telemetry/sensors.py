"""A device's temperature, from the `sensor` that its target names."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from .nvml import Gpu
from .sysfs import AsleepError, SensorError, read_number

__all__ = ["AsleepError", "SensorError", "open_sensor"]

# Drivers report a sensor that is off as -40, -128 or -273 degrees.
_COLDEST_C, _HOTTEST_C = -40, 200
_ASLEEP_C = -256  # a power-gated zone of a Jetson, up to JetPack 5


def open_sensor(spec: str, cuda: int | None = None) -> Callable[[], float]:
    """Each call reads it afresh, in degrees Celsius, or raises `SensorError`. Opening reads nothing.

    `spec` is `nvml:N`, or a file of millidegrees such as `/sys/class/thermal/thermal_zone0/temp`.
    `cuda` is CUDA's number for the device, if it has one. NVML then reads that GPU, whatever N is.
    """
    gpu = re.fullmatch(r"nvml:([0-9]{1,4})", spec)
    read = Gpu(int(gpu[1]), cuda).celsius if gpu else partial(_from_file, Path(spec))

    def celsius() -> float:
        value = read()
        if value == _ASLEEP_C:
            raise AsleepError(f"{spec}: it is asleep")
        if not _COLDEST_C < value <= _HOTTEST_C or value == 0:
            raise SensorError(
                f"{spec}: it reads {value:g} °C, as a sensor that is off does; name another one"
            )
        return value

    return celsius


def _from_file(path: Path) -> float:
    value = read_number(path, "thousandths of a degree Celsius")
    if 0 < abs(value) <= _HOTTEST_C:  # whole degrees, which would pass for a freezing device
        raise SensorError(
            f"{path}: it holds {value:g}, and must be in thousandths of a degree; 45 °C is written 45000"
        )
    return value / 1e3
