"""Serves one host's stages to one runner at a time, and passes activations straight to the next host."""

import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path

import zmq

from ..engines.base import gist
from ..errors import BundleError, ChangedError, LostError, StageError, WrongResultError
from ..executor.encoding import route_of
from ..format.manifest import Manifest
from ..links import DIRECT_PORTS
from . import ciphers, frames
from .frames import Ask, Call, Dial, Expect, Failed, Frame, FrameError, Open, Pass, Status
from .keys import Keys
from .loop import Loop
from .relay import Relay
from .sensors import OwnMeter, Thermometers
from .sockets import Line, listening, patience_s, receive, send, shifted
from .stages import HostStages

_LEAST_BEAT_S, _MOST_BEAT_S = 0.01, 3600.0
_log = logging.getLogger("qplan")


class Worker:
    def __init__(
        self, folder: Path, manifest: Manifest, host: str, keys: Keys | None, ports: int = 0
    ) -> None:
        """`ports` is added to every host's port, so that replicas can share machines."""
        deployment = manifest.deployment
        assert deployment
        self._host, self._keys = host, keys
        self._stages, self._thermometers = HostStages(folder, manifest, host), Thermometers(manifest, host)
        self._meter, self._loop = OwnMeter(folder, manifest, host), Loop()
        self._bundle = self._stages.files.digest
        self.address = shifted(deployment.hosts[host], ports)
        self._session, self._generation, self._heartbeat_s = "", 0, _MOST_BEAT_S
        routes = [route_of(plan.phases, phase) for plan in deployment.plans for phase in plan.phases]
        hops = {hop for route in routes for hop in pairwise(map(self._stages.host_of, route))}
        self._relay = Relay(manifest, host, self._stages, self._run)
        self._direct = {name: shifted(each, ports + DIRECT_PORTS) for name, each in deployment.hosts.items()}
        # A group's own links have no heartbeat.
        hops |= {wire.hosts for wires in self._relay.wires.values() for wire in wires if wire.dialler.stage}
        self._peers = {
            peer: Line(
                self._loop,
                shifted(deployment.hosts[peer], ports),
                (keys, keys.of(peer)) if keys else None,
                partial(self._report_cut, peer),
            )
            for source, peer in hops
            if source == host and peer not in (host, None) and peer
        }
        self._forwarded: dict[str, Frame] = {}  # by peer, the last frame sent there, without its arrays
        self.stages = list(self._stages.own.values())
        devices = {stage.device for stage in self.stages}
        # A thread costs two more wake-ups for each pass, and pays only where devices work side by side.
        overlap = manifest.overlap > 1 and len(devices) > 1
        leaders = {stage.device for stage in self.stages if stage.members}  # the loop must end their waits
        self._threads = {device: ThreadPoolExecutor(1) for device in (devices if overlap else leaders)}
        self._queued = 0  # jobs, in those threads

    def serve(self, slots: int, bind: str | None) -> None:
        """Listens before it checks its files and loads, so that a runner can tell loading from death."""
        self._bound = bind or self.address
        try:
            with listening(self._loop, self._bound, self._keys) as self._router:
                self._stages.load(slots)
                self._loop.watch(self._router, self._receive)
                _log.info("%s serves %s on %s", self._host, ", ".join(self._stages.own), self._bound)
                self._loop.run()
                self._stages.finish()
        finally:
            self._relay.cut()
            self._loop.close()
        if self._stages.watch.fault:
            raise self._stages.watch.fault

    def stop(self) -> None:
        """From any thread, or a signal's handler. The pass in hand is finished first."""
        self._loop.stop()

    def _receive(self) -> None:
        sender, parts = self._router.recv(), receive(self._router)
        frame = Frame("", 0, 0, Ask())
        try:
            frame = frames.decode(parts)
            if isinstance(frame.message, Open):
                self._open(sender, frame, frame.message)
            elif frame.session != self._session or frame.generation < self._generation or not self._session:
                self._send(sender, frame.reply(Failed("stale", "it has restarted, or serves another runner")))
            else:
                if frame.generation > self._generation:
                    self._relay.cut()
                self._generation = frame.generation
                self._dispatch(frame)
        except BundleError as error:
            own = frame.session == self._session != ""
            self._send(self._session.encode() if own else sender, frame.reply(Failed("refused", str(error))))

    def _open(self, sender: bytes, frame: Frame, message: Open) -> None:
        if message.bundle != self._bundle:
            raise BundleError(
                f"it has the bundle {self._bundle[:16]}, and the runner has {message.bundle[:16]};"
                " ship every part from one compile"
            )
        if message.host != self._host:
            raise BundleError(f"the worker there is {self._host}; start it with --host {message.host!s:.40}")
        if sender != frame.session.encode() or not _LEAST_BEAT_S <= message.heartbeat_s <= _MOST_BEAT_S:
            raise FrameError("a session needs its sender's own name, and a heartbeat within the limits")
        taken = frame.session != self._session and self._reply(Frame(self._session, 0, 0, Ask()))
        if not taken:
            self._relay.cut()
        if taken or self._queued or self._stages.busy():
            why = "another runner is using it" if taken else "it is still at an earlier pass"
            self._send(sender, frame.reply(Failed("busy", why)))
            return
        self._stages.load(message.slots)
        if frame.session != self._session:
            self._stages.free()
        self._session, self._generation, self._heartbeat_s = (
            frame.session,
            frame.generation,
            message.heartbeat_s,
        )
        self._forwarded = {}
        for line in self._peers.values():  # ahead, so that a standby's first pass waits for no handshake
            line.connect(self._heartbeat_s)
        self._reply(frame.reply(self._status()))

    def _dispatch(self, frame: Frame) -> None:
        if isinstance(frame.message, Ask):
            self._reply(frame.reply(self._status()))
        elif isinstance(frame.message, Expect):
            address = shifted(self._bound, DIRECT_PORTS)
            self._reply(frame.reply(self._relay.expect(frame.message, frame.arrays, address)))
        elif isinstance(frame.message, Dial):
            self._dial(frame)
        elif not isinstance(frame.message, Pass | Call):
            raise FrameError(f"a worker takes no {type(frame.message).__name__}")
        elif thread := self._threads.get(self._stages.stage_for(frame.message).device):
            self._queued += 1
            thread.submit(lambda: self._loop.post(partial(self._finish, self._run(frame))))
        else:
            self._pass_on(self._run(frame))

    def _dial(self, frame: Frame) -> None:
        self._on_fault = partial(self._report_fault, frame)
        self._reply(
            frame.reply(self._relay.dial(self._direct, patience_s(self._heartbeat_s), self._on_fault))
        )
        for peer, line in self._peers.items():
            if peer in self._relay.hosts:
                line.connect(self._heartbeat_s)

    def _is_current(self, frame: Frame) -> bool:
        return (frame.session, frame.generation) == (self._session, self._generation)

    def _run(self, frame: Frame) -> Frame:
        """In any thread."""
        try:
            return self._stages.run(frame, self._is_current)
        except ChangedError as error:
            assert isinstance(frame.message, Pass | Call)
            self.stop()
            return frame.reply(Failed("stage", str(error), self._stages.stage_for(frame.message).device))
        except StageError as error:
            if error.devices and not isinstance(error, LostError):
                _log.warning("%s", error)
            return frame.reply(_failure(error))
        except WrongResultError as error:
            return frame.reply(Failed("result", str(error)))
        except Exception as error:  # whatever a frame holds, the worker goes on
            return frame.reply(Failed("refused", gist(error)))

    def _finish(self, frame: Frame) -> None:
        self._queued -= 1
        if self._is_current(frame):
            self._pass_on(frame)

    def _pass_on(self, frame: Frame) -> None:
        host, frame = self._stages.onward(frame)
        try:
            if host == self._host:
                self._dispatch(frame)
            elif host in self._peers and host:
                self._forwarded[host] = frame.reply(Ask())
                self._peers[host].connect(self._heartbeat_s)
                self._peers[host].send(frames.encode(frame))
            elif host:
                raise FrameError(f"no plan leads from {self._host} to {host}")
            else:
                self._reply(frame)
        except FrameError as error:
            self._reply(frame.reply(Failed("refused", str(error))))

    def _report_cut(self, peer: str, why: str, _: bool) -> None:
        """The runner may still reach both ends, and would wait for a lost frame until its deadline."""
        frame = self._forwarded.pop(peer, None)
        if peer in self._relay.hosts:
            self._on_fault(self._relay.lost(peer, why))
        elif frame:
            self._reply(frame.reply(Failed("cut", f"{self._host} cannot reach it: {why}", peer)))

    def _report_fault(self, dial: Frame, error: StageError) -> None:
        """From any thread: a failure of the direct links that `dial` made, or of a follower on them."""
        self._loop.post(partial(self._reply, dial.reply(_failure(error))))
        if self._stages.watch.fault:
            self.stop()

    def _status(self) -> Status:
        sensed = (*self._thermometers.read(), self._meter.read())
        versions = frames.STATE_LAYOUT, frames.SAMPLING
        return Status(self._stages.busy(), *sensed, self._stages.hardware, *versions, ciphers.suited())

    def _reply(self, frame: Frame) -> bool:
        return bool(frame.session) and self._send(frame.session.encode(), frame)

    def _send(self, receiver: bytes, frame: Frame) -> bool:
        """Whether the receiver is still connected."""
        try:
            send(self._router, [receiver, *frames.encode(frame)])
        except zmq.ZMQError:
            return False
        return True


def _failure(error: StageError) -> Failed:
    return Failed("link" if isinstance(error, LostError) else "stage", str(error), *error.devices[:1])
