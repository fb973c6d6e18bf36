"""Passes that are under way. One that a failure catches is run again, and its caller sees only a delay."""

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
class _Flight:
    start: Start
    slots: Collection[int]
    started_s: float
    attempt: "Future[Any]"
    result: "Future[Any]"


class InFlightSteps:
    """`add` and `drain` need `lock`. A pass ends on another thread, which must never wait for it."""

    def __init__(
        self,
        lock: threading.RLock,
        retry: Callable[[Callable[[], Any], StageError | None], Any],
        worked: Callable[[float, float], None],
    ) -> None:
        """`retry` runs work until it succeeds on some plan, after the failure that it is given."""
        self._lock, self._retry, self._worked = lock, retry, worked
        self._flights: list[_Flight] = []
        self._list_lock, self._ended_s = threading.Lock(), 0.0
        self._mender = ThreadPoolExecutor(1, "qplan failover")

    def before_rewinding(self, chunks: Sequence[Chunk], length: Callable[[int], int]) -> None:
        """A rewind replaces tokens that a pass in flight may yet need replayed."""
        with self._list_lock:
            held = {slot for flight in self._flights for slot in flight.slots}
        if any(chunk.slot in held and chunk.position < length(chunk.slot) for chunk in chunks):
            self.drain()

    def add(self, start: Start, slots: Collection[int]) -> "Future[Any]":
        started_s = time.monotonic()
        try:
            attempt = start()
        except StageError as error:  # in a replay or a hand-over, which run at once
            attempt = Future()
            attempt.set_exception(error)
        flight = _Flight(start, slots, started_s, attempt, Future())
        flight.result.set_running_or_notify_cancel()
        with self._list_lock:
            self._flights.append(flight)
        attempt.add_done_callback(partial(self._land, flight))
        return flight.result

    def drain(self) -> None:
        if not self._flights:
            return
        wait([flight.attempt for flight in list(self._flights)])
        with self._list_lock:
            flights, self._flights = self._flights, []
        try:
            self._resolve(flights)
        finally:  # on Ctrl-C or SIGTERM; closing a batch waits for its passes
            for flight in flights:
                if not flight.result.done():
                    flight.result.set_exception(BundleError("this pass was interrupted; ask again"))

    def _resolve(self, flights: list[_Flight]) -> None:
        errors = (flight.attempt.exception() for flight in flights)
        fault = next((error for error in errors if isinstance(error, StageError)), None)
        again, hopeless = fault is not None, None
        for flight in flights:
            try:
                if hopeless:
                    raise hopeless.again()
                result = (
                    self._retry(partial(_finished, flight.start), fault) if again else flight.attempt.result()
                )
            except Exception as error:
                hopeless = error if isinstance(error, StageError) else None
                flight.result.set_exception(error)
            else:
                flight.result.set_result(result)
            fault = None

    def _land(self, flight: _Flight, attempt: "Future[Any]") -> None:
        with self._list_lock:
            if flight not in self._flights:  # `drain` has it
                return
            now = time.monotonic()
            self._worked(max(flight.started_s, self._ended_s), now)
            self._ended_s = now
            # After a failed pass on its slot, this one has read a cache with a hole in it.
            earlier = self._flights[: self._flights.index(flight)]
            sound = not attempt.exception() and not any(s in f.slots for f in earlier for s in flight.slots)
            if sound:
                self._flights.remove(flight)
        if sound:
            flight.result.set_result(attempt.result())
        else:
            self._mender.submit(self._mend)

    def _mend(self) -> None:
        with self._lock:
            self.drain()


def _finished(start: Start) -> Any:
    return start().result()
