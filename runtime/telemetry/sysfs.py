"""Reads the kernel's one-value files."""

import os
import re
from pathlib import Path

from ..errors import BundleError

SYSFS = Path("/sys")
_MOST_BYTES = 128


class SensorError(BundleError):
    """A sensor or a meter gave no reading that can be believed."""


class AsleepError(SensorError):
    """The part that it measures is powered down. It reads again once that part has work."""


def read_text(path: Path) -> str:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe with no writer must not hang
        try:
            return os.read(descriptor, _MOST_BYTES).decode(errors="replace").strip()
        finally:
            os.close(descriptor)
    except BlockingIOError as error:  # Linux's answer for a power-gated zone
        raise AsleepError(f"{path}: it is asleep") from error
    except PermissionError as error:
        raise SensorError(f"{path}: {error.strerror}; give this user the right to read it") from error
    except OSError as error:
        raise SensorError(
            f"{path}: {error.strerror}; check the path, and that its driver is loaded"
        ) from error


def read_number(path: Path, unit: str) -> float:
    text = read_text(path)
    if not re.fullmatch(r"[-+]?[0-9]{1,20}(\.[0-9]+)?", text):
        found = f"it holds {text!a:.40}" if text else "it is empty"
        raise SensorError(f"{path}: {found}; it must hold one number, in {unit}")
    return float(text)
