"""Processes that compete with the timed runs, so that the telemetry path has something to learn from."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..cpus import usable_cpus
from ..errors import BundleError

# Each ends by itself if its parent is killed.
_PROGRAM = """
import os, sys, time
parent, size, duty = os.getppid(), int(sys.argv[1]), float(sys.argv[2])
source, copy = bytearray(b"x") * size, bytearray(size)
print(flush=True)
while os.getppid() == parent:
    start = time.perf_counter()
    while time.perf_counter() < start + 0.005:
        copy[:] = source
    if duty < 1:
        time.sleep((time.perf_counter() - start) * (1 / duty - 1))
"""
_STREAMED_BYTES = 48 * 2**20  # with its copy, past most last-level caches
_MOST_PROCESSES = 64


class Competitor(NamedTuple):
    streams: bool = False  # through memory; else it only computes
    duty: float = 1.0  # the share of the time that it wants a CPU


def for_training() -> list[list[Competitor]]:
    """From a quarter of the CPUs to one and a half times as many."""
    found = []
    for share, streams in ((0.25, False), (0.5, True), (0.5, False), (1.0, True), (1.5, False)):
        count = min(_MOST_PROCESSES, max(1, round(wanted := share * usable_cpus())))
        found.append([Competitor(streams, min(1.0, wanted / count))] * count)
    return found


@contextlib.contextmanager
def competing(competitors: Sequence[Competitor]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for each in competitors:
            command = [sys.executable, "-ISc", _PROGRAM, str(_STREAMED_BYTES * each.streams), str(each.duty)]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            if not (process.stdout and process.stdout.readline()):
                raise BundleError("a competing process did not start; free memory, or drop --under-load")
        time.sleep(0.05)  # for the scheduler to spread them
        yield
