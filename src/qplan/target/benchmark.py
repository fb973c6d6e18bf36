"""Measures this CPU's fp32 matrix rate and memory bandwidth.

It runs as a script, in a process of its own whose BLAS has one thread: the threads here are then the only
ones, whatever the caller has imported or set. Usage: `benchmark.py THREADS BUFFER_BYTES`.
"""

import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

_SIDE = 768  # large enough to reach the peak, small enough for a slow board
_ROW = 1024
_WINDOW_S = 0.12


def _best_seconds(work: Callable[[int], object], threads: int) -> float:
    """The fastest round of `work` on all threads at once. Other load can only slow a round down."""
    rounds: list[float] = []
    with ThreadPoolExecutor(threads) as pool:
        while len(rounds) < 2 or sum(rounds) < _WINDOW_S:
            start = time.perf_counter()
            list(pool.map(work, range(threads)))
            rounds.append(time.perf_counter() - start)
    return min(rounds)


def _rates(threads: int, buffer: np.ndarray) -> tuple[float, float]:
    square, row = np.ones((_SIDE, _SIDE), np.float32), np.ones(_ROW, np.float32)
    parts = np.array_split(buffer, threads)
    flops = threads * 2 * _SIDE**3 / _best_seconds(lambda _: np.dot(square, square), threads)
    # A matrix-vector product streams its matrix once, as decoding streams weights.
    bytes_s = buffer.nbytes / _best_seconds(lambda i: np.dot(parts[i], row), threads)
    return flops, bytes_s


if __name__ == "__main__":
    thread_count, buffer_bytes = map(int, sys.argv[1:])
    weights = np.ones((buffer_bytes // (4 * _ROW), _ROW), np.float32)
    print(json.dumps([*_rates(thread_count, weights), *_rates(1, weights)]))
