"""The state of this machine, as far as it bears on speed. A figure that cannot be read is left out."""

import contextlib
import os
import re
import time
from pathlib import Path

from ..cpus import usable_cpus
from .machine import clocks, thermal_zones
from .sensors import open_sensor
from .sysfs import SYSFS, SensorError, read_number, read_text

PROC = Path("/proc")
_LOOKS, _PAUSE_S = 25, 0.004


def read_condition(sensor: str | None = None, root: Path = SYSFS, proc: Path = PROC) -> dict[str, float]:
    """By the keys of a device's `condition`. It takes 0.1 s. With no `sensor`, the hottest zone counts."""
    policies = [each for each in clocks(root).values() if 0 < each.allowed_hz <= each.most_hz]
    found = {
        "load": _load(proc),
        # The ceiling: the present clock of a processor that waits says nothing of its clock at work.
        "clock": sum(c.allowed_hz / c.most_hz for c in policies) / len(policies) if policies else None,
        "memory_used": _memory_used(proc),
        "temperature": _temperature(sensor, root),
        "battery": _battery(root),
    }
    return {key: round(value, 2) for key, value in found.items() if value is not None}


def stolen_s(proc: Path = PROC) -> float:
    """A running total of the time for which a hypervisor gave this machine's CPUs to others, for each CPU."""
    fields = _text(proc / "stat").partition("\n")[0].split()
    return int(fields[8]) / os.sysconf("SC_CLK_TCK") / (os.cpu_count() or 1) if fields[8:] else 0.0


def _load(proc: Path) -> float | None:
    """Other processes' threads that run or wait to. Unlike CPU time, it goes on rising once all are busy."""
    total = 0
    for _ in range(_LOOKS):
        time.sleep(_PAUSE_S)
        if not (running := re.search(r" (\d+)/\d+ ", _text(proc / "loadavg"))):
            return None
        own = sum(_text(task).rpartition(") ")[2][:1] == "R" for task in proc.glob("self/task/*/stat"))
        total += max(0, int(running[1]) - max(1, own))
    return total / _LOOKS * usable_cpus() / (os.cpu_count() or 1)  # the count is the whole machine's


def _memory_used(proc: Path) -> float | None:
    """The share that other processes hold."""
    text = f"{_text(proc / 'meminfo')}\n{_text(proc / 'self/status')}"
    sizes = {name: int(size) for name, size in re.findall(r"^(\w+):\s+(\d+) kB", text, re.MULTILINE)}
    if not sizes.get("MemTotal") or "MemAvailable" not in sizes:
        return None
    return max(0.0, 1 - (sizes["MemAvailable"] + sizes.get("RssAnon", 0)) / sizes["MemTotal"])


def _temperature(sensor: str | None, root: Path) -> float | None:
    with contextlib.suppress(SensorError):
        return open_sensor(sensor)() if sensor else max(thermal_zones(root).values(), default=None)
    return None


def _battery(root: Path) -> float | None:
    """Its charge as a share, if the machine is running on it. A mouse's has the scope Device."""
    for supply in sorted((root / "class/power_supply").glob("*")):
        with contextlib.suppress(SensorError):
            drains = read_text(supply / "type") == "Battery" and read_text(supply / "status") == "Discharging"
            if drains and _text(supply / "scope").strip() != "Device":
                return min(1.0, max(0.0, read_number(supply / "capacity", "percent") / 100))
    return None


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:  # another system than Linux, or a thread that has just ended
        return ""
