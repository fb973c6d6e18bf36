"""Keeps TVM to one thread for a while when other processes fill the cores.

Its threads wait for each other by yielding. Linux then gives the other process a whole time slice, after
every kernel, and a token takes thirty times as long. One thread waits for nobody, and computes the same bits.
"""

import resource
import threading
import time
from typing import NamedTuple

_STARVED = 0.15  # of the time on a CPU; a fair share beside one or two busy processes is far more
_SWITCHES = 16  # forced ones; waiting for a disk or a lock is voluntary
_PATIENCE, _LONGEST_S = 20, 60.0  # so that trying every thread again costs a twentieth of the time


class Reading(NamedTuple):
    wall_s: float
    cpu_s: float
    switches: int

    @staticmethod
    def now() -> "Reading":
        switches = resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw
        return Reading(time.monotonic(), time.thread_time(), switches)


class Starvation(threading.local):
    """Of the calling thread."""

    _until_s = 0.0

    def threads(self, wanted: int, now: Reading) -> int:
        return 1 if now.wall_s < self._until_s else wanted

    def note(self, before: Reading, after: Reading) -> None:
        """Takes in a run on several threads."""
        wall_s, cpu_s, switches = (late - early for early, late in zip(before, after, strict=True))
        if switches >= _SWITCHES and cpu_s < _STARVED * wall_s:
            self._until_s = after.wall_s + min(_LONGEST_S, _PATIENCE * wall_s)
