"""The one thread that owns a process's sockets. asyncio would add a tenth of a millisecond to every hop."""

import contextlib
import heapq
import itertools
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import zmq

Action = Callable[[], object]
_LONGEST_WAIT_S = 86400.0  # a poll's milliseconds must fit 32 bits


class Loop:
    """Sleeps until a socket, a timer or `post` wakes it. Only `post` and `stop` may come from elsewhere."""

    def __init__(self) -> None:
        self.context = zmq.Context()
        self.context.setsockopt(zmq.LINGER, 0)
        self._poller = zmq.Poller()
        self._readers: dict[Any, Action] = {}
        self._timers: list[tuple[float, int, Action]] = []
        self._order = itertools.count()
        self._posted: deque[Action] = deque()
        self._bell, self._ear = socket.socketpair()
        self._bell.setblocking(False)
        self._stopped = False
        self.watch(self._ear.fileno(), self._run_posted)

    def watch(self, source: Any, read: Action) -> None:
        self._readers[source] = read
        self._poller.register(source, zmq.POLLIN)

    def forget(self, source: zmq.Socket) -> None:
        del self._readers[source]
        self._poller.unregister(source)
        source.close()

    def later(self, seconds: float, action: Action) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), action))

    def post(self, action: Action) -> None:
        self._posted.append(action)
        with contextlib.suppress(OSError):  # it is ringing already, or has closed
            self._bell.send(b"!")

    def stop(self) -> None:
        self._stopped = True
        self.post(lambda: None)

    def run(self) -> None:
        while not self._stopped:
            wait_ms = None
            if self._timers:
                wait_ms = min(max(0.0, self._timers[0][0] - time.monotonic()), _LONGEST_WAIT_S) * 1e3 + 1
            for source, _ in self._poller.poll(wait_ms):  # type: ignore[arg-type]
                if read := self._readers.get(source):  # an earlier one may have closed it
                    read()
            while self._timers and self._timers[0][0] <= time.monotonic():
                heapq.heappop(self._timers)[-1]()

    def close(self) -> None:
        self.context.destroy()
        self._bell.close()
        self._ear.close()

    def _run_posted(self) -> None:
        self._ear.recv(4096)
        while self._posted:
            self._posted.popleft()()
