"""Reports how far a long step has come, with an estimate of the time left."""

import time
from collections.abc import Callable

_EVERY_S = 10


class ProgressMeter:
    """Announces the step, and then repeats it now and then, with the estimate in brackets."""

    def __init__(self, progress: Callable[[str], None], step: str, total: float) -> None:
        self._progress, self._step, self._total, self._done = progress, step, total, 0.0
        self._start = self._last = time.monotonic()
        progress(step)

    def advance(self, amount: float) -> None:
        self._done += amount
        now = time.monotonic()
        if now - self._last < _EVERY_S or not 0 < self._done < self._total:
            return
        self._last, share = now, self._done / self._total
        left_s = (now - self._start) * (1 - share) / share
        left = f"{left_s / 60:.0f} min" if left_s >= 90 else f"{max(10, round(left_s, -1)):.0f} s"
        self._progress(f"{self._step} ({share:.0%}, about {left} left)")
