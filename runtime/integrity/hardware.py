"""Tells apart the machines on which one bundle could compute differently."""

import contextlib
import hashlib
import os
import platform
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ..engines import on_cpu, spec_of
from ..format.manifest import StageEntry

_PROCESSOR = re.compile(r"^(?:model name|model|cpu family|flags|Features|CPU \w+)\s*:.*$", re.MULTILINE)
_ACCELERATORS = {
    "/proc/driver/nvidia": ("version", "gpus/*/information"),
    "/sys/class": tuple(
        f"{kind}/*/device/{part}" for kind in ("drm", "accel") for part in ("vendor", "device")
    ),
    "/etc": ("nv_tegra_release",),
}


def fingerprint(stages: Sequence[StageEntry]) -> str:
    """Of this machine, and the engines that have loaded these stages."""
    engines = {(s.backend, s.runs_on, _release(spec_of(s).module)) for s in stages}
    parts: list[object] = [platform.machine(), platform.release(), sorted(engines), np.__version__]
    parts.append(_PROCESSOR.findall(_head(Path("/proc/cpuinfo")).partition("\n\n")[0]))
    # An emulator shows its host's /proc/cpuinfo, but numpy asks the processor.
    parts.append(np.show_config(mode="dicts").get("SIMD Extensions"))
    if not all(map(on_cpu, stages)):
        parts += [os.environ.get("CUDA_VISIBLE_DEVICES"), *_accelerators()]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _release(module: str) -> str:
    loaded = sys.modules.get(module)
    return f"{getattr(loaded, '__version__', '')} {getattr(loaded, '__file__', '')}"


def _accelerators() -> Iterator[str]:
    for root, patterns in _ACCELERATORS.items():
        for pattern in patterns:
            with contextlib.suppress(OSError):
                yield from map(_head, sorted(Path(root).glob(pattern)))


def _head(path: Path) -> str:
    try:
        with path.open(errors="replace") as file:
            return file.read(4096)
    except OSError:
        return ""
