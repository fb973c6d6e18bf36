"""A thread for each device, so that stages work on successive requests at the same time."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")
# A device, and its part of a job. A part that runs on another host returns a future.
StageTask = tuple[str, Callable[[], object]]


class StageThreads:
    """Each device serves its queue in order, so jobs that take the same route never overtake each other.

    The caller bounds the jobs in flight, and with them every queue. A limit on each queue would deadlock
    where one device holds both ends of the model.
    """

    def __init__(self, devices: Iterable[str]) -> None:
        self._threads = {device: ThreadPoolExecutor(1, f"qplan {device}") for device in devices}
        self._in_flight: list[Future] = []

    def submit(self, tasks: Sequence[StageTask], result: Callable[[], T]) -> "Future[T]":
        """Runs the tasks in turn, and then `result`. An error ends the job, and goes to its future."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._in_flight = [*(other for other in self._in_flight if not other.done()), future]
        self._threads[tasks[0][0]].submit(self._run, tasks, result, future)
        return future

    def drain(self) -> None:
        if self._in_flight:
            wait(self._in_flight)
            self._in_flight = []

    def _run(self, tasks: Sequence[StageTask], result: Callable[[], T], future: "Future[T]") -> None:
        try:
            outcome = tasks[0][1]()
        except BaseException as error:
            future.set_exception(error)
            return
        if isinstance(outcome, Future):
            outcome.add_done_callback(lambda done: self._go_on(tasks[1:], result, future, done.exception()))
        else:
            self._go_on(tasks[1:], result, future, None)

    def _go_on(
        self,
        rest: Sequence[StageTask],
        result: Callable[[], T],
        future: "Future[T]",
        failure: BaseException | None,
    ) -> None:
        try:
            if failure:
                future.set_exception(failure)
            elif rest:
                self._threads[rest[0][0]].submit(self._run, rest, result, future)
            else:
                future.set_result(result())
        except BaseException as error:
            future.set_exception(error)
