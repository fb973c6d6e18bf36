"""Ends the process that verifies a bundle when it hangs, so that the compiler never waits for ever."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator

import psutil

TICK_S = 0.25
# Ticks are counted, and no clock is read, so that a suspended machine does not pass for a hang.
IDLE_S, CALL_S = 120.0, 3600.0
_IDLE_SHARE = 0.002  # of a core: an idle engine's threads still wake now and then


class Watchdog:
    """Watches a child that leads its own process group. The caller reaps the child, after `close`."""

    def __init__(self, pid: int) -> None:
        self.verdict: str | None = None  # why it ended the process
        self._call: object = None  # another for each wait
        self._process, self._closed = psutil.Process(pid), threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Encloses each wait for the process. In between, it is idle by right."""
        self._call = object()
        try:
            yield
        finally:
            self._call = None

    def await_exit(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._has_exited() and time.monotonic() < deadline:
            time.sleep(0.01)

    def close(self) -> None:
        """Ends the process, and any that it has started."""
        if not self._closed.is_set():
            self._closed.set()
            self._kill()
            self._thread.join()

    def _watch(self) -> None:
        call, before, idle, waited = None, (0.0, 0), 0.0, 0.0
        while not self._closed.wait(TICK_S):
            if self._has_exited():  # a process that it started may hold its pipes open
                break
            now = self._progress()
            if self._call is None or self._call is not call:
                call, before, idle, waited = self._call, now, 0.0, 0.0
                continue
            idle, waited = idle + TICK_S, waited + TICK_S
            if now[0] - before[0] > _IDLE_SHARE * IDLE_S or now[1] != before[1]:
                before, idle = now, 0.0
            if idle >= IDLE_S or waited >= CALL_S:
                self.verdict = (
                    f"it did nothing for {IDLE_S:g} s" if idle >= IDLE_S else f"no answer in {CALL_S:g} s"
                )
                break
        else:
            return
        self._kill()

    def _progress(self) -> tuple[float, int]:
        """Its CPU seconds, and the bytes that it has read from disk: a slow disk leaves it nearly idle."""
        seconds, read = 0.0, 0
        with contextlib.suppress(psutil.Error, AttributeError):  # not every kernel counts the bytes
            seconds = sum(self._process.cpu_times()[:2])
            read = self._process.io_counters().read_bytes
        return seconds, read

    def _has_exited(self) -> bool:
        try:
            return os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        except ChildProcessError:  # a caller that ignores SIGCHLD has no zombies
            return True

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
