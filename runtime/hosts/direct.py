"""The runner's side of the direct links: it has each plan's made, and sends a lone pass over them.

Passes that overlap go through ZeroMQ, whose threads move one while the stages compute another.
"""

import contextlib
import logging
import os
import secrets
import select
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future

import numpy as np

from ..engines.base import Arrays
from ..engines.group import LocalGroup
from ..errors import BundleError, StageError
from ..format.manifest import Manifest
from . import ciphers, frames
from .channels import ChannelError
from .circuit import Circuit
from .frames import Dial, Expect, Frame, FrameError, Message, Missed
from .network import Network
from .sockets import patience_s
from .wires import SECRET_BYTES, Wire, Wiring, WiringError, wires_of

_log = logging.getLogger("qplan")


class DirectLinks:
    """They are made when a generation first needs them, and cut when its jobs are aborted."""

    def __init__(self, manifest: Manifest, network: Network, groups: Sequence[LocalGroup]) -> None:
        """`groups` are those that have members both here and on workers."""
        assert manifest.deployment
        self.network, self._groups = network, groups
        self._wires = {plan.name: wires_of(manifest, plan) for plan in manifest.deployment.plans}
        self._making, self._process = threading.Lock(), os.getpid()
        # By host, whether its port for them has ever been reached. A try at a closed one may take seconds.
        self._reached: dict[str, bool] = {}
        self._circuit: Circuit | None = None
        self._wiring: Wiring | None = None
        self._plan, self._is_settled, self._has_groups = "", True, False
        network.on_abort = self._cut

    def use(self, plan: str) -> None:
        """Starts a new generation, with no job out."""
        self._check_process()
        if self._circuit:
            self._circuit.cut()
        if self._wiring:
            self._wiring.close()
        wires = self._wires[plan]
        self._plan, self._circuit, self._wiring, self._is_settled = plan, None, None, not wires
        self._has_groups = any(wire.dialler.stage for wire in wires)
        self.network.use(_hosts_in(wires))

    def request(self, host: str, message: Message, arrays: Arrays) -> "Future[Frame]":
        """Through ZeroMQ, once any group that it may reach is linked."""
        if self._has_groups:
            self._settle()
        return self.network.request(host, message, arrays)

    def call(self, host: str, message: Message, arrays: Arrays) -> Frame:
        """Runs a pass while no other is out, and waits for its result."""
        self._settle()
        if not (circuit := self._circuit):
            return self.network.request(host, message, arrays).result()
        parts = frames.encode(self.network.frame(message, arrays))
        self.network.begin_job()
        try:
            circuit.channels[host].send(parts)
            host = self._senders[self._ready.poll()[0][0]]
            reply = frames.decode(circuit.channels[host].receive())
        except (ChannelError, FrameError) as error:
            why = f"its direct link {error}" if isinstance(error, ChannelError) else str(error)
            raise self.network.lose(host, why) from None
        except BaseException:  # its result would be taken for the next pass's
            self.network.abort(StageError("a pass was interrupted", []))
            raise
        finally:
            self.network.end_job()
        return self.network.accept(host, reply)

    @contextlib.contextmanager
    def leading(self) -> Iterator[None]:
        """Encloses a call of a group whose leader is here, so that it is linked and has a deadline."""
        self._settle()
        self.network.begin_job()
        try:
            yield
        finally:
            self.network.end_job()

    def _check_process(self) -> None:
        """The child of a fork has its parent's keys and counts, and so would repeat its nonces."""
        if os.getpid() != self._process:
            raise BundleError(
                "this bundle reached its workers before a fork, and their links are the parent's;"
                " load it in the process that uses it"
            )

    def _settle(self) -> None:
        self._check_process()
        if self._is_settled:
            return
        with self._making:
            if not self._is_settled:
                try:
                    self._make(self._wires[self._plan])
                except WiringError as error:
                    self._do_without(error)
                self._is_settled = True

    def _make(self, wires: Sequence[Wire]) -> None:
        hosts, statuses = _hosts_in(wires), self.network.statuses()
        if not self._has_groups and not all(self._reached.get(host, True) for host in hosts):
            return
        # A worker of an earlier release offers none, and has no groups.
        if not (name := ciphers.best_of(statuses[host].ciphers for host in hosts if host in statuses)):
            return
        drawn = {wire: secrets.token_bytes(SECRET_BYTES) for wire in wires}
        dealt = {host: {w: drawn[w] for w in wires if host in w.hosts} for host in (None, *hosts)}
        tables = {host: np.frombuffer(b"".join(dealt[host].values()), np.uint8) for host in hosts}
        expect, cipher = Expect(self._plan, name), ciphers.Cipher(name)
        _raise_first({host: self.network.request(host, expect, {"secrets": tables[host]}) for host in hosts})
        replies = {host: self.network.request(host, Dial(), {}) for host in hosts}
        wiring = self._wiring = Wiring(None, dealt[None], cipher)
        try:
            links = wiring.connect(self.network.direct_addresses, patience_s(self.network.heartbeat_s))
        except WiringError:
            for reply in replies.values():  # a host that has died is not behind a firewall
                reply.result()
            raise
        circuit = self._circuit = Circuit(None, links, cipher, self._groups, self.network.abort)
        self._ready, self._senders = select.poll(), {}
        for host, channel in circuit.channels.items():
            self._ready.register(channel.socket, select.POLLIN)
            self._senders[channel.socket.fileno()] = str(host)
        _raise_first(replies)
        self._reached |= dict.fromkeys(hosts, True)

    def _do_without(self, error: WiringError) -> None:
        """A plan without groups needs only the port of ZeroMQ, which may be all that is forwarded."""
        cure = "keep that port free of other programs, and open in any firewall"
        if self._has_groups:
            raise self.network.lose(error.host, f"{error}, and a group needs it; {cure}")
        _log.warning("host %s: %s, so each token takes longer; %s", error.host, error, cure)
        self._reached.setdefault(error.host, False)
        self.use(self._plan)  # the links that were made end with their generation

    def _cut(self, cause: BundleError) -> None:
        if circuit := self._circuit:
            circuit.cut(cause)


def _hosts_in(wires: Sequence[Wire]) -> list[str]:
    return list(dict.fromkeys(host for wire in wires for host in wire.hosts if host))


def _raise_first(replies: Mapping[str, "Future[Frame]"]) -> None:
    """A dialler's failure comes first, since an end that it would have dialled next misses its call too."""
    messages = {host: reply.result().message for host, reply in replies.items()}
    missed = [(each.host == host, each) for host, each in messages.items() if isinstance(each, Missed)]
    if missed:
        _, first = min(missed, key=lambda pair: pair[0])
        raise WiringError(first.host, first.why)
