"""Times the link to another host as a bundle uses it: for frames, and for a group's exchanges."""

import contextlib
import secrets
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import zmq

from ..errors import BundleError
from ..hosts import ciphers
from ..hosts.channels import ChannelError
from ..hosts.frames import Ask, Expect, Frame, FrameError, Missed, decode, encode
from ..hosts.keys import Keys
from ..hosts.loop import Loop
from ..hosts.sockets import Line, check_exposure, listening, patience_s, shifted
from ..hosts.wires import SECRET_BYTES, End, Wire, Wiring, WiringError
from ..links import DIRECT_PORTS
from .exchanges import Exchanger

Trips = list[tuple[int, float]]  # for a few sizes in bytes, the median seconds one way
_HEARTBEAT_S, _DEADLINE_S = 2.0, 60.0
_TRIPS, _FEWEST_TRIPS, _ENOUGH_S = 40, 3, 0.5  # for each size
_SIZES = (0, 2**14, 2**18, 2**21)  # a token's activations lie between the first two, and a prompt's past them
_EXCHANGED = (2**12, *_SIZES[1:])  # the line must be right where a group's messages are, and none is empty
_LONG_TRIP_S = 0.25  # no larger size follows
_ECHO = "echo"
_WIRE = Wire(End(None), End(_ECHO))


@contextlib.contextmanager
def echoing(address: str, keys: Keys | None) -> Iterator[Loop]:
    """While the loop runs, each frame goes back to its sender, who may also ask for a direct link."""
    with contextlib.closing(Loop()) as loop, listening(loop, address, keys) as router:

        def reply(sender: bytes, frame: Frame) -> None:
            router.send_multipart([sender, *encode(frame)], zmq.NOBLOCK)

        def echo() -> None:
            sender, *parts = router.recv_multipart()
            with contextlib.suppress(FrameError, zmq.ZMQError):
                if isinstance((frame := decode(parts)).message, Expect):
                    _follow_exchanges(frame, frame.message, address, partial(reply, sender))
                else:
                    reply(sender, frame)

        loop.watch(router, echo)
        yield loop


def time_frames(host: str, address: str, keys: Keys | None) -> Trips:
    found: Trips = []
    noise = np.random.default_rng(0).integers(0, 256, _SIZES[-1], np.uint8)
    frames = (Frame(_ECHO, 0, 0, Ask(), {"bytes": noise[:size]}) for size in _trips(_SIZES, found))
    _converse(host, address, keys, frames, _check_echo)
    return found


def time_exchanges(host: str, address: str, keys: Keys | None) -> Trips:
    """Both ends send that many bytes at once. Raises `WiringError` if no direct link can be had."""
    secret, replies = secrets.token_bytes(SECRET_BYTES), list[Frame]()
    request = Frame(
        _ECHO, 0, 0, Expect("", ciphers.suited()[0]), {"secrets": np.frombuffer(secret, np.uint8)}
    )
    _converse(host, address, keys, [request], replies.append)
    if not isinstance(answer := replies[0].message, Expect) or answer.cipher not in ciphers.NAMES:
        raise WiringError(host, answer.why if isinstance(answer, Missed) else "it offers no direct link")
    cipher, found = ciphers.Cipher(answer.cipher), Trips()
    with contextlib.closing(Wiring(None, {_WIRE: secret}, cipher)) as wiring:
        link = wiring.connect({_ECHO: shifted(address, DIRECT_PORTS)}, patience_s(_HEARTBEAT_S))[_WIRE]
    with link.socket:
        exchanger = Exchanger(link, cipher)
        try:
            for size in _trips(_EXCHANGED, found):
                exchanger.trip(size)
        except ChannelError as error:
            raise WiringError(host, f"its direct link {error}") from error
    return found


def _follow_exchanges(frame: Frame, asked: Expect, address: str, reply: Callable[[Frame], None]) -> None:
    secret = frame.arrays["secrets"].tobytes() if "secrets" in frame.arrays else b""
    if len(secret) != SECRET_BYTES:
        raise FrameError("a direct link needs a secret")
    name = ciphers.best_of([[asked.cipher]]) or ciphers.suited()[-1]
    cipher = ciphers.Cipher(name)
    try:
        with contextlib.closing(Wiring(_ECHO, {_WIRE: secret}, cipher)) as wiring:
            wiring.listen(shifted(address, DIRECT_PORTS))
            reply(frame.reply(Expect("", name)))
            link = wiring.connect({}, patience_s(_HEARTBEAT_S))[_WIRE]
    except WiringError as error:
        reply(frame.reply(Missed(error.host, str(error))))
        return
    with link.socket:
        Exchanger(link, cipher).follow()


def _check_echo(reply: Frame) -> None:
    if not isinstance(reply.message, Ask):
        raise FrameError("a worker listens there, and no echo")


def _converse(
    host: str, address: str, keys: Keys | None, frames: Iterable[Frame], take: Callable[[Frame], None]
) -> None:
    """Sends each frame once the one before has its reply."""
    check_exposure(address, keys)
    with contextlib.closing(Loop()) as loop:
        unsent, faults = iter(frames), []

        def give_up(why: str, _refused: bool = False) -> None:
            faults.append(why)
            loop.stop()

        def send(parts: list[bytes] | None = None) -> None:
            try:
                if parts:
                    take(decode(parts))
                line.send(encode(next(unsent)))
            except FrameError as error:
                give_up(str(error))
            except StopIteration:
                loop.stop()

        line = Line(loop, address, (keys, keys.of(host)) if keys else None, give_up, send, send)
        loop.later(_DEADLINE_S, lambda: give_up("it does not answer"))
        line.connect(_HEARTBEAT_S)
        loop.run()
    if faults:
        raise BundleError(f"{host} at {address}: {faults[0]}; there, start `run.py echo --host {host}`")


def _trips(sizes: Iterable[int], found: Trips) -> Iterator[int]:
    """Yields a size, and is resumed when a message of that size has gone there and back."""
    for size in sizes:
        seconds: list[float] = []
        while len(seconds) < _FEWEST_TRIPS or (len(seconds) < _TRIPS and sum(seconds) < _ENOUGH_S):
            start = time.perf_counter()
            yield size
            seconds.append(time.perf_counter() - start)
        found.append((size, statistics.median(seconds) / 2))
        if found[1:] and statistics.median(seconds) > _LONG_TRIP_S + 2 * found[0][1]:
            return
