"""The part of `qplan calibrate` that runs on the device. A kit's `run.py` calls it."""

import platform
import re
from pathlib import Path
from typing import Any

from ..cpus import usable_cpus

RESULTS_FORMAT, VERSION = "qplan-calibration-results", 1


def processor() -> str:
    try:
        text = Path("/proc/cpuinfo").read_text(errors="replace")
    except OSError:
        text = ""
    found = re.search(r"^(?:model name|Model|Hardware)\s*:\s*(.+)$", text, re.MULTILINE)
    name = found[1].strip() if found else platform.processor() or platform.machine()
    return f"{name}, {usable_cpus()} CPUs"


def architecture() -> str:
    """As Linux names it."""
    name = platform.machine().lower()
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)


def results(source: str, **parts: Any) -> dict[str, Any]:
    """As `qplan calibrate --results` takes them. `source` is `kit` or `bench`."""
    head = {"format": RESULTS_FORMAT, "version": VERSION, "source": source}
    return {**head, "processor": processor(), "arch": architecture(), "cpus": usable_cpus(), **parts}
