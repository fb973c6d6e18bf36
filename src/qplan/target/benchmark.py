"""Measures this CPU's fp32 matrix rate and memory bandwidth.

It runs as a script, in a process of its own whose BLAS has one thread: the threads here are then the only
ones, whatever the caller has imported or set. Usage: `benchmark.py THREADS BUFFER_BYTES BUSY`.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

_SIDE = 768  # large enough to reach the peak, small enough for a slow board
_ROW = 1024
_WINDOW_S = 0.12
_CPUS = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def _best_seconds(work: Callable[[int], object], threads: int) -> tuple[float, float]:
    """The fastest round of `work` on all threads at once, by the clock and by the threads' mean CPU time."""

    def timed(index: int) -> float:
        if len(_CPUS) == threads:  # or Linux may leave two of them on one CPU for so short a time
            os.sched_setaffinity(0, [_CPUS[index]])
        start = time.thread_time()
        work(index)
        return time.thread_time() - start

    walls_s: list[float] = []
    cpus_s: list[float] = []
    with ThreadPoolExecutor(threads) as pool:
        while len(walls_s) < 2 or sum(walls_s) < _WINDOW_S:
            start = time.perf_counter()
            cpus_s.append(sum(pool.map(timed, range(threads))) / threads)
            walls_s.append(time.perf_counter() - start)
    return min(walls_s), min(filter(None, cpus_s), default=min(walls_s))  # a coarse clock may see nothing


def _rates(threads: int, buffer: np.ndarray, busy: bool) -> tuple[float, float]:
    """On a `busy` machine it counts CPU time, which is nearer the truth than the clock.

    That cannot serve for several threads' bandwidth: those that take turns do not compete for memory.
    """
    square, row = np.ones((_SIDE, _SIDE), np.float32), np.ones(_ROW, np.float32)
    parts, results = np.array_split(buffer, threads), np.ones((threads, _SIDE, _SIDE), np.float32)
    flops = (
        threads * 2 * _SIDE**3 / _best_seconds(lambda i: np.dot(square, square, results[i]), threads)[busy]
    )
    # A matrix-vector product streams its matrix once, as decoding streams weights.
    bytes_s = buffer.nbytes / _best_seconds(lambda i: np.dot(parts[i], row), threads)[busy and threads == 1]
    return flops, bytes_s


if __name__ == "__main__":
    thread_count, buffer_bytes, is_busy = map(int, sys.argv[1:])
    weights = np.ones((buffer_bytes // (4 * _ROW), _ROW), np.float32)
    every, one = (_rates(count, weights, bool(is_busy)) for count in (thread_count, 1))
    print(json.dumps([*map(max, every, one), *one]))
