"""Times the link to another host, with the sockets, frames and keys that a bundle's workers use."""

import contextlib
import statistics
import time
from collections.abc import Iterator

import numpy as np
import zmq

from ..errors import BundleError
from ..hosts.frames import Ask, Frame, FrameError, decode, encode
from ..hosts.keys import Keys
from ..hosts.loop import Loop
from ..hosts.sockets import Line, check_exposure, listening

_HEARTBEAT_S, _DEADLINE_S = 2.0, 60.0
_TRIPS, _FEWEST_TRIPS, _ENOUGH_S = 40, 3, 0.5  # for each size
_SIZES = (0, 2**14, 2**18, 2**21)  # a token's activations lie between the first two, and a prompt's past them
_LONG_TRIP_S = 0.25  # no larger size follows


@contextlib.contextmanager
def echoing(address: str, keys: Keys | None) -> Iterator[Loop]:
    """While the loop runs, each frame goes back to its sender."""
    with contextlib.closing(Loop()) as loop, listening(loop, address, keys) as router:

        def echo() -> None:
            sender, *parts = router.recv_multipart()
            with contextlib.suppress(FrameError, zmq.ZMQError):
                router.send_multipart([sender, *encode(decode(parts))], zmq.NOBLOCK)

        loop.watch(router, echo)
        yield loop


def time_link(host: str, address: str, keys: Keys | None) -> list[tuple[int, float]]:
    """For a few sizes in bytes, the median seconds one way: half of a round trip."""
    check_exposure(address, keys)
    found: list[tuple[int, float]] = []
    with contextlib.closing(Loop()) as loop:
        trips, faults = _trips(found), []

        def give_up(why: str, _refused: bool = False) -> None:
            faults.append(why)
            loop.stop()

        def send(parts: list[bytes] | None = None) -> None:
            try:
                if parts and not isinstance(decode(parts).message, Ask):
                    raise FrameError("a worker listens there, and no echo")
                line.send(encode(next(trips)))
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
    return found


def _trips(found: list[tuple[int, float]]) -> Iterator[Frame]:
    """Yields a frame, and is resumed when it has come back."""
    for size in _SIZES:
        frame = Frame(
            "echo", 0, 0, Ask(), {"bytes": np.random.default_rng(0).integers(0, 256, size, np.uint8)}
        )
        seconds: list[float] = []
        while len(seconds) < _FEWEST_TRIPS or (len(seconds) < _TRIPS and sum(seconds) < _ENOUGH_S):
            start = time.perf_counter()
            yield frame
            seconds.append(time.perf_counter() - start)
        found.append((size, statistics.median(seconds) / 2))
        if size and statistics.median(seconds) > _LONG_TRIP_S + 2 * found[0][1]:
            return
