"""How many threads this process should compute on.

The compiler reads this file too, through a link in `qplan.target`, so it imports only the standard library.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

# Of the fastest core's capacity. Threads share a kernel's work evenly, so a slower core holds up the others.
_FAST = 2 / 3


def usable_cpus(root: Path = Path("/")) -> int:
    """The fast logical CPUs in the affinity mask, within every cgroup's quota.

    No thread needs pinning: Linux moves a busy one off a little core by itself.
    """
    allowed = allowed_cpus()
    found = [read(root / f"sys/devices/system/cpu/cpu{index}/cpu_capacity") for index in allowed]
    capacities = [int(text) for text in found] if all(map(str.isdecimal, found)) else [1] * len(allowed)
    fast = sum(capacity >= _FAST * max(capacities) for capacity in capacities)
    return max(1, min([fast, *(int(cores) for cores, _ in cpu_quotas(root))]))


def allowed_cpus() -> list[int]:
    """Those of the affinity mask, little ones too."""
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def cpu_quotas(root: Path = Path("/")) -> Iterator[tuple[float, float]]:
    """Each cgroup's quota in cores, with the CPU seconds that it has used; 0 if it keeps no count."""
    for group in cgroups("cpu", root):
        text = (
            read(group / "cpu.max")
            or f"{read(group / 'cpu.cfs_quota_us')} {read(group / 'cpu.cfs_period_us')}"
        )
        if quota := re.fullmatch(r"(\d+) (\d+)", text):
            used_us = re.search(r"^usage_usec (\d+)$", read(group / "cpu.stat"), re.MULTILINE)
            used_ns = 1000 * int(used_us[1]) if used_us else int(read(group / "cpuacct.usage") or 0)
            yield int(quota[1]) / int(quota[2]), used_ns / 1e9


def cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's groups, v1 and v2, and their ancestors: a limit on any of them binds."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents))


def read(path: Path) -> str:
    """Empty where the system has no such file."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
