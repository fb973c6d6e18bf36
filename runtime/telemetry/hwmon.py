"""Power monitors under Linux's hwmon, such as a Jetson's."""

import re
from functools import partial
from pathlib import Path

from .sources import Counter, Integral, Source
from .sysfs import SensorError, read_number, read_text

# Rails that add up to a whole module, and count nothing twice. The first set that is all there is taken.
_MODULES = (
    ("VDD_IN",),  # Orin Nano and NX, Xavier NX
    ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"),  # AGX Orin
    ("GPU", "CPU", "SOC", "CV", "VDDRQ", "SYS5V"),  # AGX Xavier
)


def jetson(root: Path) -> list[Source]:
    """From the INA3221 monitors, as JetPack 5 and later show them."""
    rails: dict[str, tuple[Path, str]] = {}
    for chip in sorted((root / "class/hwmon").glob("hwmon*")):
        if (chip / "name").exists() and read_text(chip / "name") == "ina3221":
            # The higher channels are shunt voltages and their sum.
            rails |= {read_text(label): (chip, label.name[2]) for label in chip.glob("in[123]_label")}
    for names in _MODULES:
        if all(name in rails for name in names):
            return [Integral(f"INA3221 {name}", partial(_rail_w, *rails[name])) for name in names]
    raise SensorError("this machine has no Jetson power monitor")


def hwmon_file(path: Path) -> list[Source]:
    """Its name gives its unit. Only the user knows what such a chip is wired to, so none is taken unasked."""
    if re.fullmatch(r"energy[0-9]+_input", path.name):
        return [Counter(str(path), lambda: read_number(path, "microjoules") / 1e6)]
    if re.fullmatch(r"power[0-9]+_(input|average)", path.name):
        return [Integral(str(path), lambda: read_number(path, "microwatts") / 1e6)]
    raise SensorError(
        f"{str(path)!r:.200} is no meter; give auto, model, rapl, jetson, nvml:N, or a hwmon file"
        " named like power1_input, power1_average or energy1_input"
    )


def _rail_w(chip: Path, channel: str) -> float:
    millivolts = read_number(chip / f"in{channel}_input", "millivolts")
    return millivolts * read_number(chip / f"curr{channel}_input", "milliamperes") / 1e6
