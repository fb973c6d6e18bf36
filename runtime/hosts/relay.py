"""A worker's side of the direct links. A channel's thread reads a pass, runs it and sends it on."""

import threading
from collections.abc import Callable, Mapping
from functools import partial

from ..engines.base import Arrays
from ..errors import LostError, StageError
from ..format.manifest import Manifest
from . import ciphers, frames
from .channels import ChannelError
from .circuit import Circuit
from .frames import Done, Expect, Failed, Frame, FrameError, Missed, Pass
from .stages import HostStages
from .wires import SECRET_BYTES, Wiring, WiringError, wires_of

OnFault = Callable[[StageError], None]
_UNREAD = Frame("", 0, 0, Done())  # what a refusal answers, if the frame cannot be read


class Relay:
    """Only the worker's loop calls it. `run` gives a stage's reply to a frame, from any thread."""

    def __init__(
        self, manifest: Manifest, host: str, stages: HostStages, run: Callable[[Frame], Frame]
    ) -> None:
        assert manifest.deployment
        self._host, self._stages, self._run = host, stages, run
        self._devices = {each.host: name for name, each in manifest.deployment.devices.items()}  # one of each
        self.wires = {
            plan.name: [wire for wire in wires_of(manifest, plan) if host in wire.hosts]
            for plan in manifest.deployment.plans
        }
        self._wiring: Wiring | None = None
        self._is_expecting = False
        self._circuit: Circuit | None = None

    @property
    def hosts(self) -> set[str | None]:
        """Those that it is linked to."""
        return self._circuit.hosts if self._circuit else set()

    def expect(self, message: Expect, arrays: Arrays, address: str) -> Done | Missed:
        self.cut()
        wires, table = (
            self.wires.get(message.plan, []),
            arrays["secrets"].tobytes() if "secrets" in arrays else b"",
        )
        if not wires or message.cipher not in ciphers.NAMES or len(table) != len(wires) * SECRET_BYTES:
            raise FrameError("direct links need a plan that uses this host, a cipher, and a secret for each")
        secrets = {wire: table[n * SECRET_BYTES : (n + 1) * SECRET_BYTES] for n, wire in enumerate(wires)}
        self._cipher = ciphers.Cipher(message.cipher)
        wiring = Wiring(self._host, secrets, self._cipher)
        try:
            wiring.listen(address)
        except WiringError as error:
            return Missed(error.host, str(error))
        self._wiring, self._is_expecting = wiring, True
        return Done()

    def dial(self, addresses: Mapping[str, str], wait_s: float, on_fault: OnFault) -> Done | Missed:
        if not self._wiring or not self._is_expecting:
            raise FrameError("it expects no direct links")
        self._is_expecting = False
        try:
            links = self._wiring.connect(addresses, wait_s)
        except WiringError as error:
            return Missed(error.host, str(error))
        self._circuit = circuit = Circuit(self._host, links, self._cipher, self._stages.groups, on_fault)
        for host in circuit.channels:
            serve = partial(self._serve, circuit, host, on_fault)
            threading.Thread(target=serve, name=f"qplan from {host or 'the runner'}", daemon=True).start()
        return Done()

    def cut(self) -> None:
        if self._wiring:
            self._wiring.close()
        if self._circuit:
            self._circuit.cut()
        self._wiring = self._circuit = None

    def lost(self, host: str, why: str) -> LostError:
        return LostError(f"{self._host} cannot reach it: {why}", [self._devices[host]])

    def _serve(self, circuit: Circuit, source: str | None, on_fault: OnFault) -> None:
        try:
            while True:
                far = source
                far, parts = self._carry(circuit, circuit.channels[source].receive())
                circuit.channels[far].send(parts)
        except ChannelError as error:
            if far:
                on_fault(self.lost(far, f"their direct link {error}"))
            else:
                circuit.channels[None].cut()

    def _carry(self, circuit: Circuit, parts: list[bytearray]) -> tuple[str | None, list[bytes | memoryview]]:
        """Runs the stages that are here. Returns the host that is next, and what it gets."""
        frame = _UNREAD
        try:
            frame = frames.decode(parts)
            if not isinstance(frame.message, Pass):
                raise FrameError(f"a direct link takes no {type(frame.message).__name__}")
            host: str | None = self._host
            while host == self._host:
                host, frame = self._stages.onward(self._run(frame))
            if host not in circuit.channels:
                raise FrameError(f"this plan does not lead from {self._host} to {host or 'the runner'}")
            return host, frames.encode(frame)
        except FrameError as error:
            return None, frames.encode(frame.reply(Failed("refused", str(error))))
