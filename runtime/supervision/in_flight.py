"""In-flight steps. One that a failure catches is run again, and its caller sees only a delay."""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..engines import Chunk
from ..errors import BundleError, StageError

Start = Callable[[], "Future[Any]"]


@dataclass(eq=False)
class _Step:
    start: Start
    slots: Collection[int]
    started_s: float
    attempt: "Future[Any]"
    result: "Future[Any]"


class InFlightSteps:
    """Tracks and retries them. `add` and `drain` need `lock`.

    A pass ends on another thread, which must never wait for it.
    """

    def __init__(
        self,
        lock: threading.RLock,
        retry: Callable[[Callable[[], Any], StageError | None], Any],
        worked: Callable[[float, float], None],
    ) -> None:
        """`retry` runs work until it succeeds on some plan, after the failure that it is given."""
        self._lock, self._retry, self._worked = lock, retry, worked
        self._steps: list[_Step] = []
        self._list_lock, self._ended_s = threading.Lock(), 0.0
        self._mender = ThreadPoolExecutor(1, "qplan failover")

    def before_rewinding(self, chunks: Sequence[Chunk], length: Callable[[int], int]) -> None:
        """A rewind replaces tokens that a pass in flight may yet need replayed."""
        with self._list_lock:
            held = {slot for step in self._steps for slot in step.slots}
        if any(chunk.slot in held and chunk.position < length(chunk.slot) for chunk in chunks):
            self.drain()

    def add(self, start: Start, slots: Collection[int]) -> "Future[Any]":
        started_s = time.monotonic()
        try:
            attempt = start()
        except StageError as error:  # in a replay or a hand-over, which run at once
            attempt = Future()
            attempt.set_exception(error)
        step = _Step(start, slots, started_s, attempt, Future())
        step.result.set_running_or_notify_cancel()
        with self._list_lock:
            self._steps.append(step)
        attempt.add_done_callback(partial(self._land, step))
        return step.result

    def drain(self) -> None:
        if not self._steps:
            return
        wait([step.attempt for step in list(self._steps)])
        with self._list_lock:
            steps, self._steps = self._steps, []
        try:
            self._resolve(steps)
        finally:  # on Ctrl-C or SIGTERM; closing a scheduler waits for its passes
            for step in steps:
                if not step.result.done():
                    step.result.set_exception(BundleError("this pass was interrupted; ask again"))

    def _resolve(self, steps: list[_Step]) -> None:
        errors = (step.attempt.exception() for step in steps)
        fault = next((error for error in errors if isinstance(error, StageError)), None)
        again, hopeless = fault is not None, None
        for step in steps:
            try:
                if hopeless:
                    raise hopeless.again()
                result = (
                    self._retry(partial(_finished, step.start), fault) if again else step.attempt.result()
                )
            except Exception as error:
                hopeless = error if isinstance(error, StageError) else None
                step.result.set_exception(error)
            else:
                step.result.set_result(result)
            fault = None

    def _land(self, step: _Step, attempt: "Future[Any]") -> None:
        with self._list_lock:
            if step not in self._steps:  # `drain` has it
                return
            now = time.monotonic()
            self._worked(max(step.started_s, self._ended_s), now)
            self._ended_s = now
            # After a failed pass on its slot, this one has read a cache with a hole in it.
            earlier = self._steps[: self._steps.index(step)]
            sound = not attempt.exception() and not any(s in f.slots for f in earlier for s in step.slots)
            if sound:
                self._steps.remove(step)
        if sound:
            step.result.set_result(attempt.result())
        else:
            self._mender.submit(self._mend)

    def _mend(self) -> None:
        with self._lock:
            self.drain()


def _finished(start: Start) -> Any:
    return start().result()
