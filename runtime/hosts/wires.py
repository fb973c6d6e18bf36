"""Which direct links a plan needs, and how both ends make them.

A direct link is a TCP connection that bypasses ZeroMQ's threads. The runner draws a secret for each, and
hands it to both ends over their ZeroMQ links. It holds a ticket, by which the listening end knows its caller,
and a key for each direction. No secret is used twice.
"""

import contextlib
import hmac
import selectors
import socket
import time
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import NamedTuple

from ..engines.exchange import KEY_BYTES, DirectLink
from ..errors import BundleError
from ..executor.encoding import route_of
from ..format.manifest import Manifest, PlanEntry
from .ciphers import Cipher
from .sockets import resolved

_TICKET_BYTES = 32
SECRET_BYTES = _TICKET_BYTES + 2 * KEY_BYTES
_MOST_CALLERS = 256  # that have yet to show a ticket
_KEEPALIVE_S = 15  # a firewall or NAT forgets a connection that stays idle, and then drops its packets


class End(NamedTuple):
    host: str | None  # None: the runner
    stage: str = ""  # a member of a group; empty for the link that carries a host's passes


@dataclass(frozen=True)
class Wire:
    """A direct link that is to be made. The runner always dials, so it needs no port."""

    dialler: End
    listener: End

    @staticmethod
    def between(*ends: End) -> "Wire":
        return Wire(*sorted(ends, key=lambda end: end.host or ""))

    @property
    def hosts(self) -> tuple[str | None, str | None]:
        return self.dialler.host, self.listener.host

    def ends_from(self, host: str | None) -> tuple[End, End]:
        """The near one, and the far one."""
        return (self.dialler, self.listener) if host == self.dialler.host else (self.listener, self.dialler)


class WiringError(Exception):
    """A link cannot be made. `host` is the end that listens."""

    def __init__(self, host: str, why: str) -> None:
        super().__init__(why)
        self.host = host


def wires_of(manifest: Manifest, plan: PlanEntry) -> list[Wire]:
    """In an order that every end finds alike."""
    assert manifest.deployment
    hosts = {stage.name: manifest.deployment.devices[stage.device].host for stage in manifest.stages}
    groups, pairs = {stage.name: stage.members for stage in manifest.stages}, []
    for route in (route_of(plan.phases, phase) for phase in plan.phases):
        ends = [End(hosts[name]) for name in route]
        pairs += [*pairwise(ends), *((End(None), end) for end in ends)]  # any stage may answer, if it fails
        for name in route:
            pairs += combinations([End(hosts[member], member) for member in groups[name]], 2)
    return list(dict.fromkeys(Wire.between(*pair) for pair in pairs if pair[0].host != pair[1].host))


class Wiring:
    """One end's part in making a plan's links. Its port is open only meanwhile."""

    def __init__(self, host: str | None, secrets: Mapping[Wire, bytes], cipher: Cipher) -> None:
        self._host, self._secrets, self._cipher = host, secrets, cipher
        self._sockets: dict[Wire, socket.socket] = {}
        self._listener: socket.socket | None = None

    def listen(self, address: str) -> None:
        """Before any other end dials."""
        if self._host and any(wire.listener.host == self._host for wire in self._secrets):
            try:
                place, family = resolved(address), _family(address)
                self._listener = socket.create_server(place, family=family, backlog=socket.SOMAXCONN)
            except (OSError, BundleError) as error:
                raise WiringError(self._host, f"it cannot listen on {address} ({_cause(error)})") from error

    def connect(self, addresses: Mapping[str, str], wait_s: float) -> dict[Wire, DirectLink]:
        """Dials the hosts at these addresses, and then waits for its own callers.

        After a failure, the links that it has made stay open until `close`, so that no other end blames it.
        """
        for wire, secret in self._secrets.items():
            if wire.dialler.host == self._host and (far := wire.listener.host):
                self._sockets[wire] = _dialled(far, addresses[far], secret[:_TICKET_BYTES], wait_s)
        if self._listener:
            self._admit(self._listener, time.monotonic() + wait_s)
            self._listener.close()
        made, self._sockets, self._secrets, secrets = self._sockets, {}, {}, self._secrets
        return {wire: self._link(wire, end, secrets[wire]) for wire, end in made.items()}

    def close(self) -> None:
        for each in (*self._sockets.values(), *filter(None, [self._listener])):
            each.close()

    def _admit(self, listener: socket.socket, deadline_s: float) -> None:
        awaited = [wire for wire in self._secrets if wire not in self._sockets]
        with contextlib.closing(_callers(listener, deadline_s)) as callers:
            for caller, ticket in callers:
                known = (w for w in awaited if hmac.compare_digest(ticket, self._secrets[w][:_TICKET_BYTES]))
                if wire := next(known, None):
                    awaited.remove(wire)
                    self._sockets[wire] = caller
                else:
                    caller.close()
                if not awaited:
                    return
        absent = awaited[0].dialler.host or "the runner"
        raise WiringError(
            str(self._host), f"no call from {absent} reached its port {listener.getsockname()[1]}"
        )

    def _link(self, wire: Wire, end: socket.socket, secret: bytes) -> DirectLink:
        end.setblocking(True)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        if hasattr(socket, "TCP_KEEPIDLE"):  # macOS lacks it
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_S)
        keys = secret[_TICKET_BYTES:-KEY_BYTES], secret[-KEY_BYTES:]
        send_key, receive_key = keys if wire.dialler.host == self._host else keys[::-1]
        encrypt, decrypt = self._cipher.addresses
        return DirectLink(end, self._cipher.tag_bytes, encrypt, decrypt, send_key, receive_key)


def _dialled(host: str, address: str, ticket: bytes, wait_s: float) -> socket.socket:
    name, _, port = address.rpartition(":")
    end = socket.socket(_family(address))
    try:
        end.settimeout(wait_s)
        end.connect((name.strip("[]"), int(port)))
        end.sendall(ticket)
    except (OSError, OverflowError) as error:
        end.close()
        raise WiringError(host, f"its port {port} cannot be reached ({_cause(error)})") from error
    return end


def _callers(
    listener: socket.socket, deadline_s: float
) -> Generator[tuple[socket.socket, bytes], None, None]:
    """Each one with the ticket that it shows. A stranger who stays silent holds up no other."""
    shown: dict[socket.socket, bytes] = {}
    listener.setblocking(False)

    def dismiss(caller: socket.socket) -> bytes:
        ready.unregister(caller)
        return shown.pop(caller)

    def hang_up() -> None:
        for caller in shown:
            caller.close()

    with selectors.DefaultSelector() as ready, contextlib.ExitStack() as stack:
        stack.callback(hang_up)
        ready.register(listener, selectors.EVENT_READ)
        while (left_s := deadline_s - time.monotonic()) > 0:
            heard = [key.fileobj for key, _ in ready.select(left_s)]
            for caller in [each for each in shown if each in heard]:
                shown[caller] += (news := _read(caller, _TICKET_BYTES - len(shown[caller])))
                if not news or len(shown[caller]) == _TICKET_BYTES:
                    yield caller, dismiss(caller)
            if listener in heard:
                with contextlib.suppress(OSError):  # it has hung up already
                    shown[caller := listener.accept()[0]] = b""
                    ready.register(caller, selectors.EVENT_READ)
            if len(shown) > _MOST_CALLERS:
                yield (oldest := next(iter(shown))), dismiss(oldest)


def _read(caller: socket.socket, most: int) -> bytes:
    try:
        return caller.recv(most, socket.MSG_DONTWAIT)
    except OSError:
        return b""


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if address.startswith("[") else socket.AF_INET


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
