"""What the operating system lets this process use."""

import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import psutil


def cpu_name(root: Path = Path("/")) -> str:
    found = re.search(
        r"^(?:model name|Model|Hardware)\s*:\s*(.+)$", _read(root / "proc/cpuinfo"), re.MULTILINE
    )
    return found[1].strip() if found else platform.processor() or platform.machine()


def is_native(arch: str | None) -> bool:
    """Whether a device's `arch`, at whichever level, is this machine's architecture."""
    return not arch or arch.replace("x86-64", "x86_64").partition("-v")[0] == platform.machine()


def usable_cpus(root: Path = Path("/")) -> int:
    """Logical CPUs, within the affinity mask and the cgroup's quota."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    return min([*counts, *(math.ceil(cores) for cores, _ in cpu_quotas(root))])


def cpu_quotas(root: Path = Path("/")) -> Iterator[tuple[float, float]]:
    """Each cgroup's quota in cores, with the CPU seconds that it has used; 0 if it keeps no count."""
    for group in _cgroups("cpu", root):
        text = (
            _read(group / "cpu.max")
            or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        )
        if quota := re.fullmatch(r"(\d+) (\d+)", text):
            used_us = re.search(r"^usage_usec (\d+)$", _read(group / "cpu.stat"), re.MULTILINE)
            used_ns = 1000 * int(used_us[1]) if used_us else int(_read(group / "cpuacct.usage") or 0)
            yield int(quota[1]) / int(quota[2]), used_ns / 1e9


def usable_memory_bytes(root: Path = Path("/")) -> int:
    """Installed memory, within the cgroup's limit. Free memory would change the plan from run to run."""
    files = (
        group / name for group in _cgroups("memory", root) for name in ("memory.max", "memory.limit_in_bytes")
    )
    return min([psutil.virtual_memory().total, *(int(text) for text in map(_read, files) if text.isdigit())])


def last_level_cache_bytes(root: Path = Path("/")) -> int:
    """Of the first CPU. Where the system does not say, a large desktop's."""
    sizes = map(_read, (root / "sys/devices/system/cpu/cpu0/cache").glob("index*/size"))
    return max((int(size[:-1]) for size in sizes if re.fullmatch(r"\d+K", size)), default=32 * 1024) * 1024


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's groups, v1 and v2, and their ancestors: a limit on any of them binds."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents))


def _read(path: Path) -> str:
    """Empty where the system has no such file."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
