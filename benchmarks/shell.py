"""Runs other programs, with their telemetry off and their output kept out of the tables."""

import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
THREADS = len(os.sched_getaffinity(0))
ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NNCF_CI": "1",  # NNCF's only switch for its telemetry
    **os.environ,
}
_POLL_S = 0.25


class BenchmarkError(Exception):
    """Something could not be set up or measured."""


@dataclass(frozen=True)
class Usage:
    seconds: float
    peak_bytes: int  # resident
    output: str


def note(text: str) -> None:
    print(f"{time.strftime('%H:%M:%S')} {text}", file=sys.stderr, flush=True)


def run(*command: object, watch_children: bool = False) -> Usage:
    """The kernel knows the peak of the largest process. That of several together takes polling."""
    words = [str(part) for part in command]
    with (
        tempfile.TemporaryFile("w+") as output,
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        ThreadPoolExecutor(1) as pool,
    ):
        start, ended = time.perf_counter(), threading.Event()
        process = psutil.Popen(words, stdout=output, stderr=errors, env=ENVIRONMENT)
        polled = pool.submit(_family_peak_bytes, process, ended) if watch_children else None
        try:
            _, status, usage = os.wait4(process.pid, 0)
        except BaseException:
            process.kill()
            raise
        finally:
            ended.set()
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if status:
            raise failure(words, os.waitstatus_to_exitcode(status), errors.read() or output.read())
        return Usage(seconds, max(usage.ru_maxrss * 1024, polled.result() if polled else 0), output.read())


def _family_peak_bytes(process: psutil.Process, ended: threading.Event) -> int:
    peak = 0
    while not ended.wait(_POLL_S):
        with contextlib.suppress(psutil.Error):  # one of them has just ended
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
    return peak


def seconds_to_output(*command: object) -> float:
    """From before the process exists to the first byte that it prints."""
    words = [str(part) for part in command]
    start = time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=ENVIRONMENT) as process:
        first = os.read(process.stdout.fileno(), 1)
        seconds = time.perf_counter() - start
        errors = process.communicate()[1]
    if process.returncode or not first:
        raise failure(words, process.returncode, errors.decode(errors="replace"))
    return seconds


def failure(words: list[str], status: int, errors: str) -> BenchmarkError:
    """Shows the whole story on standard error, and keeps its last line for the report."""
    lines = errors.strip().splitlines() or ["no message"]
    note("\n".join([f"failed: {shlex.join(words)[:600]}", *lines[-15:]]))
    return BenchmarkError(f"{lines[-1][:300]} (exit status {status})")
