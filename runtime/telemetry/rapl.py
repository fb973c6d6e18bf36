"""The energy counters of Intel's and AMD's processors, through Linux's power capping framework."""

from functools import partial
from pathlib import Path

from .sources import Counter, Source
from .sysfs import SensorError, read_number, read_text


def rapl(root: Path) -> list[Source]:
    """The packages and their DRAM, each once.

    A package's count includes its `core` and `uncore` zones, and `psys` includes the packages.
    `intel-rapl-mmio` is a second way to the same counters.
    """
    sources: list[Source] = []
    for zone in sorted((root / "class/powercap").glob("intel-rapl:*")):
        name = read_text(zone / "name")
        if name.startswith("package") or name == "dram":
            range_j = _joules(zone / "max_energy_range_uj")
            sources.append(Counter(f"RAPL {name}", partial(_joules, zone / "energy_uj"), range_j))
    if not sources:
        raise SensorError("this machine has no RAPL counters")
    return sources


def _joules(path: Path) -> float:
    return read_number(path, "microjoules") / 1e6
