"""Keeps TVM to one thread for a while when other processes fill the cores.

Its threads wait for each other by yielding. Linux then gives the other process a whole time slice, after
every kernel, and a token takes thirty times as long. One thread waits for nobody, and computes the same bits.
"""

import resource
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_STARVED = 0.15  # of the time on a CPU; a fair share beside one or two busy processes is far more
_SWITCHES = 16  # forced ones; waiting for a disk or a lock is voluntary
_PATIENCE, _LONGEST_S = 20, 60.0  # so that trying every thread again costs a twentieth of the time
_CALM_RUNS = 4  # in a row with nothing else to run, which end the wait early


class CpuTimes(NamedTuple):
    wall_s: float
    cpu_s: float
    switches: int

    @staticmethod
    def now() -> "CpuTimes":
        switches = resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw
        return CpuTimes(time.monotonic(), time.thread_time(), switches)


def others_are_running() -> bool:
    """At this instant, anywhere on the machine. Where Linux does not say, they may be."""
    try:
        return Path("/proc/loadavg").read_text().split()[3].partition("/")[0] != "1"
    except (OSError, IndexError):
        return True


class Starvation(threading.local):
    """Of the calling thread."""

    _until_s, _calm_runs = 0.0, 0

    def __init__(self, busy: Callable[[], bool] = others_are_running) -> None:
        self._busy = busy

    def threads(self, wanted: int, now: CpuTimes) -> int:
        if now.wall_s < self._until_s:
            self._calm_runs = 0 if self._busy() else self._calm_runs + 1
            if self._calm_runs < _CALM_RUNS:
                return 1
        self._until_s, self._calm_runs = 0.0, 0
        return wanted

    def note(self, before: CpuTimes, after: CpuTimes) -> None:
        """Takes in a run on several threads."""
        wall_s, cpu_s, switches = (late - early for early, late in zip(before, after, strict=True))
        if switches >= _SWITCHES and cpu_s < _STARVED * wall_s:
            self._until_s = after.wall_s + min(_LONGEST_S, _PATIENCE * wall_s)
