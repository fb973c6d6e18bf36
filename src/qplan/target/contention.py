"""Notices other processes that take the cores during a measurement, which then says little of the machine."""

import os
import resource
import time
from dataclasses import dataclass
from typing import Self

import psutil

from qplan.errors import QplanError
from qplan.target import system

VARIABLE = "QPLAN_BUSY_SHARE"
_BUSY_SHARE = 0.15  # of the cores that a measurement uses
_WINDOW_S = 0.25  # the system counts idle time in hundredths of a second
_LOOKS = 6  # for a quiet moment


@dataclass(frozen=True)
class CpuUsage:
    """Running totals, in seconds."""

    wall_s: float
    own_s: float  # this process and its finished children
    # For the affinity mask and for each cgroup quota: its cores, and the time that they were in use.
    limits: tuple[tuple[float, float], ...]

    @classmethod
    def now(cls) -> Self:
        wall_s, children = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
        times = psutil.cpu_times(percpu=True)
        mask = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(times))
        own = [times[index] for index in mask if index < len(times)] or times
        # Whatever is not idle is in use, which counts the time that a hypervisor takes.
        idle_s = sum(each.idle + getattr(each, "iowait", 0.0) for each in own)
        cores = [(len(own), len(own) * wall_s - idle_s)] if idle_s else []  # a sandbox may count nothing
        own_s = time.process_time() + children.ru_utime + children.ru_stime
        return cls(wall_s, own_s, (*cores, *system.cpu_quotas()))

    def taken_since(self, before: "CpuUsage", threads: int) -> float:
        """The share of `threads` cores that others took. They may have any that are left over."""
        wall_s, own_s, share = self.wall_s - before.wall_s, self.own_s - before.own_s, 0.0
        for (cores, used_s), (_, earlier_s) in zip(self.limits, before.limits, strict=False):
            wanted, others = min(threads, cores), (used_s - earlier_s - own_s) / wall_s
            share = max(share, (others - (cores - wanted)) / wanted)
        return min(1.0, share)


class ContentionWatch:
    """Starts as it is made, just before a measurement on `threads` cores."""

    def __init__(self, threads: int) -> None:
        self._threads, self._allowed, self._start = threads, _busy_share(), CpuUsage.now()

    def was_busy(self) -> bool:
        if self._allowed >= 1:
            return False
        time.sleep(max(0.0, self._start.wall_s + _WINDOW_S - time.monotonic()))
        return CpuUsage.now().taken_since(self._start, self._threads) > self._allowed


def falls_quiet(threads: int) -> bool:
    """Waits a moment for other processes to leave that many cores free."""
    return any(not ContentionWatch(threads).was_busy() for _ in range(_LOOKS))


def _busy_share() -> float:
    text = os.environ.get(VARIABLE) or str(_BUSY_SHARE)
    try:
        if 0 < (share := float(text)) <= 1:
            return share
    except ValueError:
        pass
    raise QplanError(f"${VARIABLE}: {text!r} is not a share; set it above 0 and at most 1, or unset it")
