"""Both ends of a link. ZeroMQ's own thread keeps the heartbeat, so a busy or loading worker stays alive."""

import contextlib
import ipaddress
import itertools
import logging
import socket
from collections.abc import Callable, Iterator, Sequence

import zmq
from zmq.utils.monitor import recv_monitor_message

from ..errors import BundleError
from .frames import PART_BYTES
from .keys import Keys
from .loop import Loop

MISSED_BEATS = 3  # and the other end is dead
_WORKER_BEAT_S = 3.0  # it only frees a worker whose runner has vanished
_ENCRYPTION_BYTES = 1024
_LOST = "its connection closed, or fell silent"
_DENIED = "the keys do not match; give both ends --keys, with the files from one `run.py keygen`"
_ENDINGS = {
    zmq.EVENT_DISCONNECTED: _LOST,
    zmq.EVENT_CLOSED: "no worker listens there",
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: _DENIED,
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: _DENIED,
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: f"it broke off the handshake; if it is running, {_DENIED}",
}
# As plain numbers: pyzmq's multipart calls compute with enums, which is slow on cold caches.
_LAST, _MORE, _HAS_MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE), int(zmq.RCVMORE)
_MONITORS = itertools.count()
_log = logging.getLogger("qplan")


def shifted(address: str, ports: int) -> str:
    host, _, port = address.rpartition(":")
    return f"{host}:{int(port) + ports}"


def patience_s(heartbeat_s: float) -> float:
    """For a connection to be made."""
    return max(1.0, (MISSED_BEATS + 1) * heartbeat_s)


def check_exposure(address: str, keys: Keys | None) -> None:
    if keys is None and not ipaddress.ip_address(resolved(address)[0]).is_loopback:
        raise BundleError(
            f"{address} is not a loopback address, and without keys anyone could read or use the link;"
            " make some with `run.py keygen DIR`, and pass --keys DIR"
        )


def send(end: zmq.Socket, parts: Sequence[bytes | memoryview]) -> None:
    for part in parts[:-1]:
        end.send(part, _MORE)
    end.send(parts[-1], _LAST)


def receive(end: zmq.Socket) -> list[bytes]:
    parts = [end.recv()]
    while end.get(_HAS_MORE):
        parts.append(end.recv())
    return parts


@contextlib.contextmanager
def listening(loop: Loop, address: str, keys: Keys | None) -> Iterator[zmq.Socket]:
    """With keys, ZeroMQ turns a stranger away before any of its bytes reach Python."""
    check_exposure(address, keys)
    host, port = resolved(address)
    name = address.rpartition(":")[0].strip("[]")
    if name not in (host, "localhost") and ipaddress.ip_address(host).is_loopback:  # as Debian names itself
        _log.warning(
            "%s is %s on this machine, which no other can reach; give --bind IP:%d", name, host, port
        )
    with contextlib.ExitStack() as stack:
        router = stack.enter_context(_socket(loop, zmq.ROUTER, _WORKER_BEAT_S, ":" in host))
        router.router_mandatory = router.router_handover = True
        if keys:
            from zmq.auth.thread import ThreadAuthenticator

            guard = ThreadAuthenticator(loop.context)
            guard.configure_curve_callback(credentials_provider=_AllowList(keys.allowed()))
            guard.start()
            stack.callback(guard.stop)
            router.curve_publickey, router.curve_secretkey, router.curve_server = (
                keys.public,
                keys.secret,
                True,
            )
        try:
            router.bind(f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}")
        except zmq.ZMQError as error:
            cure = (
                "stop what uses that port"
                if error.errno == zmq.EADDRINUSE
                else "run it there, or give --bind"
            )
            raise BundleError(f"{address}: {zmq.strerror(error.errno or 0)}; {cure}") from error
        yield router


class Line:
    """A connection to one worker. ZeroMQ's reconnection would hide a restart, so each one is made anew."""

    def __init__(
        self,
        loop: Loop,
        address: str,
        keys: tuple[Keys, bytes] | None,
        on_down: Callable[[str, bool], None],
        on_up: Callable[[], None] = lambda: None,
        on_parts: Callable[[list[bytes]], None] = lambda _: None,
        identity: str | None = None,
    ) -> None:
        """`keys` are this end's, and the worker's public one. `on_down` gets why, and if it refused."""
        self._loop, self._address, self._keys, self._identity = loop, address, keys, identity
        self._on_down, self._on_up, self._on_parts = on_down, on_up, on_parts
        self._sockets: tuple[zmq.Socket, zmq.Socket] | None = None
        self.up = False

    def connect(self, heartbeat_s: float) -> None:
        """Unless it is connected or connecting. Frames sent meanwhile wait for the handshake."""
        if self._sockets:
            return
        dealer = _socket(self._loop, zmq.DEALER, heartbeat_s, self._address.startswith("["))
        dealer.reconnect_ivl = -1
        if self._identity:
            dealer.routing_id = self._identity.encode()
        if self._keys:
            own, dealer.curve_serverkey = self._keys
            dealer.curve_publickey, dealer.curve_secretkey = own.public, own.secret
        monitor = dealer.get_monitor_socket(sum(_ENDINGS) + zmq.EVENT_HANDSHAKE_SUCCEEDED, _unique_address())
        self._sockets = sockets = dealer, monitor
        self._loop.watch(monitor, lambda: self._hear(recv_monitor_message(monitor)["event"]))
        self._loop.watch(dealer, lambda: self._on_parts(receive(dealer)))
        dealer.connect(f"tcp://{self._address}")

        def give_up() -> None:
            # After a long pass, the handshake's outcome may still be unread.
            if self._sockets is sockets and not self.up and not monitor.poll(0):
                self.drop("it does not answer")

        self._loop.later(patience_s(heartbeat_s), give_up)

    def send(self, parts: Sequence[bytes | memoryview]) -> None:
        """A frame that cannot go ends the connection, and `on_down` hears of it."""
        if self._sockets:
            try:
                send(self._sockets[0], parts)
            except zmq.Again:
                self.drop(_LOST)

    def drop(self, why: str, refused: bool = False) -> None:
        if self._sockets:
            self._sockets[0].disable_monitor()
            for each in self._sockets:
                self._loop.forget(each)
            self._sockets, self.up = None, False
            self._on_down(why, refused)

    def _hear(self, event: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self.up = True
            self._on_up()
        else:
            self.drop(why := _ENDINGS[zmq.Event(event)], why == _DENIED)


class _AllowList:
    def __init__(self, keys: set[bytes]) -> None:
        self._keys, self._reported = keys, False

    def callback(self, domain: str, key: bytes) -> bool:
        if key not in self._keys and not self._reported:  # once, so that a stranger cannot fill the log
            _log.warning("turned away the key %s, which is not in the folder of keys", key.decode())
            self._reported = True
        return key in self._keys


def _socket(loop: Loop, kind: int, heartbeat_s: float, ipv6: bool) -> zmq.Socket:
    made = loop.context.socket(kind)
    made.maxmsgsize, made.ipv6 = PART_BYTES + _ENCRYPTION_BYTES, ipv6
    made.heartbeat_ivl = round(heartbeat_s * 1e3)
    made.heartbeat_timeout = round(MISSED_BEATS * heartbeat_s * 1e3)
    return made


def _unique_address() -> str:
    """pyzmq names a monitor after a file descriptor, which the next socket may get before it is free."""
    return f"inproc://monitor-{next(_MONITORS)}"


def resolved(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    try:
        family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
        if not 0 < int(port) < 1 << 16:
            raise ValueError(port)
        return str(socket.getaddrinfo(host.strip("[]"), None, family)[0][4][0]), int(port)
    except (OSError, ValueError) as error:
        raise BundleError(
            f"{address}: it is no HOST:PORT that this machine can resolve; correct it"
        ) from error
