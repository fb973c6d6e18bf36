"""The runner's links to its workers: who is up, and the jobs that are out."""

import itertools
import secrets
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from ..engines.base import Arrays
from ..errors import BundleError, LostError, StageError, WrongResultError
from ..format.manifest import Deployment
from ..links import DIRECT_PORTS, Links
from . import frames
from .frames import Ask, Done, Failed, Frame, FrameError, Message, Missed, Open, Status
from .keys import Keys
from .loop import Loop
from .sockets import Line, check_exposure, shifted

_LONGEST_LOAD_S = 600.0
_REDIAL_S = 0.2
_OPENING, _ASKING = -1, -2  # in place of a job's number
_FAULTS = ("stage", "link")  # failures that end every job


@dataclass(eq=False)
class _Host:
    name: str
    address: str
    line: Line
    why_down: str | None = "it has not answered yet"
    refused: bool = False  # it answers, and will not serve this runner
    loading: bool = False
    status: Status | None = None

    def __str__(self) -> str:
        return f"host {self.name} ({self.address})"


class Network:
    """Its own thread keeps the links up. Once a host that is in use fails, so does every job, until `use`."""

    def __init__(self, deployment: Deployment, bundle: str, slots: int, links: Links, ports: int = 0) -> None:
        keys = Keys.read(links.keys, None) if links.keys else None
        self._deployment, self._bundle, self._slots, self._links = deployment, bundle, slots, links
        addresses = {name: shifted(address, ports) for name, address in deployment.hosts.items()}
        for address in addresses.values():
            check_exposure(address, keys)
        self.direct_addresses = {name: shifted(each, DIRECT_PORTS) for name, each in addresses.items()}
        self.heartbeat_s = links.heartbeat_s
        self.on_abort: Callable[[BundleError], None] | None = None
        pairs = {name: (keys, keys.of(name)) if keys else None for name in addresses}
        self._session, self._generation, self._numbers = secrets.token_hex(8), 0, itertools.count(1)
        self._loop, self._changed = Loop(), threading.Condition()
        self._jobs: dict[int, Future[Frame]] = {}
        self._direct_jobs = 0  # that are out on direct links, and count only for the deadline
        self._used: Collection[str] = ()
        self.fault: BundleError | None = None
        self._progress_s, self._watching = 0.0, False
        self._hosts: dict[str, _Host] = {}
        for name, address in addresses.items():
            on_down, on_parts = partial(self._on_down, name), partial(self._on_parts, name)
            line = Line(
                self._loop, address, pairs[name], on_down, partial(self._open, name), on_parts, self._session
            )
            self._hosts[name] = _Host(name, address, line)
            line.connect(links.heartbeat_s)
        self._thread = threading.Thread(target=self._run, name="qplan network", daemon=True)
        self._thread.start()

    def await_start(self) -> None:
        """Waits for those that are loading, and a little for those that are absent. Raises on a refusal."""
        hosts = self._hosts.values()
        with self._changed:
            self._changed.wait_for(
                lambda: all(h.refused or not h.why_down for h in hosts), self._links.wait_s
            )
            self._changed.wait_for(lambda: not any(host.loading for host in hosts), _LONGEST_LOAD_S)
        for host in hosts:
            if host.refused:
                raise BundleError(f"{host}: {host.why_down}")

    def await_change(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait(seconds)

    def down(self) -> dict[str, str]:
        """By device, why it cannot be reached."""
        return {
            device: f"{host}: {why}"
            for host in self._hosts.values()
            if (why := host.why_down)
            for device in self._devices_on([host.name])
        }

    def ask(self) -> None:
        """For new statuses. It does not wait for them."""
        self._loop.post(partial(self._ask, self._hosts))

    def statuses(self) -> dict[str, Status]:
        """The latest of each host that is up."""
        return {name: status for name in self._hosts if (status := self.status_of(name))}

    def status_of(self, name: str) -> Status | None:
        """Its latest, if it is up."""
        host = self._hosts[name]
        return None if host.why_down else host.status

    def use(self, hosts: Collection[str]) -> None:
        """Starts a new generation, with no job out. Frames of earlier ones are stale from now on."""
        with self._changed:
            self._generation, self._used = self._generation + 1, hosts
            if isinstance(self.fault, StageError):  # any other says that it has closed
                self.fault = None
            for name in hosts:
                if why := self._hosts[name].why_down:
                    self.lose(name, why)
        self.ask()  # which tells a worker that is left out, and may still wait for its group

    def frame(self, message: Message, arrays: Arrays) -> Frame:
        """For a new job."""
        return Frame(self._session, self._generation, next(self._numbers), message, arrays)

    def request(self, host: str, message: Message, arrays: Arrays) -> "Future[Frame]":
        future: Future[Frame] = Future()
        parts = frames.encode(frame := self.frame(message, arrays))
        with self._changed:
            if self.fault:
                future.set_exception(self.fault.again())
                return future
            self._start_clock()
            self._jobs[frame.job] = future
        self._loop.post(partial(self._hosts[host].line.send, parts))
        return future

    def begin_job(self) -> None:
        """One that goes over direct links. If it misses the deadline, `on_abort` must end it."""
        with self._changed:
            if self.fault:
                raise self.fault.again()
            self._start_clock()
            self._direct_jobs += 1

    def end_job(self) -> None:
        with self._changed:
            self._direct_jobs -= 1
            self._progress_s = time.monotonic()

    def accept(self, host: str, reply: Frame) -> Frame:
        """A reply that came over a direct link. Raises if it is a failure."""
        if not isinstance(message := reply.message, Failed):
            return reply
        if message.kind in _FAULTS:
            raise self._blame(self._hosts[host], message)
        raise _refusal(self._hosts[host], message)

    def lose(self, host: str, why: str) -> BundleError:
        """As `abort`, with the blame on a host's link."""
        return self.abort(LostError(f"{self._hosts[host]}: {why}", self._devices_on([host])))

    def abort(self, error: BundleError) -> BundleError:
        """Fails every job. Returns this generation's first fault, of which any later one is a consequence."""
        with self._changed:
            jobs, self._jobs = self._jobs, {}
            fault = self.fault = self.fault or error
            if self.on_abort:
                self.on_abort(fault)
        for future in jobs.values():
            future.set_exception(fault.again())
        return fault.again()

    def close(self) -> None:
        self._loop.stop()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _devices_on(self, hosts: Collection[str]) -> list[str]:
        return [name for name, device in self._deployment.devices.items() if device.host in hosts]

    @property
    def _is_waiting(self) -> bool:
        return bool(self._jobs or self._direct_jobs)

    def _start_clock(self) -> None:
        """For a job that is about to go out."""
        if not self._is_waiting:
            self._progress_s = time.monotonic()
        if not self._watching:
            self._watching = True
            self._loop.post(self._watch)

    def _blame(self, host: _Host, message: Failed) -> BundleError:
        """A host has told of an engine or a direct link that failed."""
        device = self._deployment.devices.get(message.culprit)
        if message.kind == "link" and device and device.host:
            return self.lose(device.host, message.text)
        return self.abort(StageError(f"{host}: {message.text}", [message.culprit] if device else []))

    # All below runs in the network's thread.

    def _run(self) -> None:
        try:
            self._loop.run()
        finally:
            with self._changed:
                self.fault = None
                self.abort(BundleError("this bundle has been closed; load it again"))
                self.on_abort = None
            self._loop.close()

    def _post(self, host: _Host, job: int, message: Message) -> None:
        host.line.send(frames.encode(Frame(self._session, self._generation, job, message)))

    def _open(self, name: str) -> None:
        host = self._hosts[name]
        self._set(host, "it is loading, or still at an earlier pass", loading=True)
        self._post(host, _OPENING, Open(self._bundle, name, self._slots, self._links.heartbeat_s))

    def _ask(self, names: Collection[str]) -> None:
        for host in (self._hosts[name] for name in names):
            if not host.why_down:
                self._post(host, _ASKING, Ask())

    def _set(self, host: _Host, why_down: str | None, refused: bool = False, loading: bool = False) -> None:
        with self._changed:
            lost = why_down and not host.why_down and host.name in self._used
            host.why_down, host.refused, host.loading = why_down, refused, loading
            if lost:
                self.lose(host.name, str(why_down))
            self._changed.notify_all()

    def _on_down(self, name: str, why: str, refused: bool) -> None:
        self._set(host := self._hosts[name], why, refused)
        pause_s = 10 * _REDIAL_S if refused else _REDIAL_S
        self._loop.later(pause_s, partial(host.line.connect, self._links.heartbeat_s))

    def _on_parts(self, name: str, parts: list[bytes]) -> None:
        host = self._hosts[name]
        try:
            frame = frames.decode(parts)
        except FrameError as error:
            host.line.drop(str(error), refused=True)
            return
        message = frame.message
        if isinstance(message, Status):
            host.status = message
            if frame.job == _OPENING:
                self._set(host, None)
        elif isinstance(message, Failed) and (frame.job == _OPENING or not frame.session):
            host.line.drop(message.text, refused=message.kind != "busy")
        elif isinstance(message, Failed) and message.kind in (*_FAULTS, "stale", "cut"):
            with self._changed:
                if frame.generation == self._generation and (self._jobs or message.kind != "cut"):
                    self._fail(host, message)
        elif isinstance(message, Done | Missed | Failed):
            with self._changed:
                future, self._progress_s = self._jobs.pop(frame.job, None), time.monotonic()
            if future and isinstance(message, Failed):
                future.set_exception(_refusal(host, message))
            elif future:
                future.set_result(frame)

    def _fail(self, host: _Host, message: Failed) -> None:
        if message.kind == "stale":
            host.line.drop(message.text)
        elif message.kind in _FAULTS:
            self._blame(host, message)
        elif (peer := self._hosts.get(message.culprit)) and peer.name in self._used:
            # A worker that dies is missed by its neighbour and by the runner within a moment of each other.
            self.lose(peer.name, message.text)

    def _watch(self) -> None:
        """Heartbeats find a dead or frozen process. The deadline finds a live one whose engine hangs."""
        with self._changed:
            self._watching = self._is_waiting
            if not self._watching:
                return
        if (left_s := self._progress_s + self._links.deadline_s - time.monotonic()) > 0:
            self._loop.later(left_s, self._watch)
            return
        for name in self._used:
            self._hosts[name].status = None
        self._ask(self._used)
        self._loop.later(2 * self._links.heartbeat_s, partial(self._expire, self._progress_s))

    def _expire(self, progress_s: float) -> None:
        if self._is_waiting and self._progress_s == progress_s:
            hosts = [self._hosts[name] for name in self._used]
            stuck = [host for host in hosts if host.status is None or host.status.busy]
            why = f"it missed the deadline of {self._links.deadline_s:g} s (if it is slow, raise --deadline)"
            culprits = self._devices_on([host.name for host in stuck])
            self.abort(StageError(f"{' and '.join(map(str, stuck or hosts))}: {why}", culprits))
            for host in stuck:
                host.line.drop(why)
        self._watch()


def _refusal(host: _Host, message: Failed) -> BundleError:
    """A failure of one job alone."""
    return (WrongResultError if message.kind == "result" else BundleError)(f"{host}: {message.text}")
