"""Exchanges messages as two members of a tensor-parallel group do, for a kit to time.

A kit has no compiled library, so this follows `templates/executor/links.c`: both ends send at once, in sealed
records over a direct link, and spin before they sleep. Each message begins with the size of the next.
"""

import contextlib
import select
import struct
import time
from collections import deque

from ..engines.exchange import DirectLink
from ..engines.group import SPIN_S
from ..hosts.channels import CLOSED, DAMAGED, ChannelError
from ..hosts.ciphers import Cipher

_SIZE = struct.Struct("<I")
_RECORD_BYTES, _MOST_BYTES = 2**16, 2**24
_SILENCE_S = 20.0


class Exchanger:
    """One end. The one that calls `trip` sets the sizes, and the other calls `follow`."""

    def __init__(self, link: DirectLink, cipher: Cipher) -> None:
        self._link, self._cipher, self._size = link, cipher, _SIZE.size
        self._sent = self._received = 0  # records
        self._buffer = memoryview(bytearray(_RECORD_BYTES + cipher.tag_bytes))
        self._zeros, self._ready = memoryview(bytes(_RECORD_BYTES)), select.poll()
        link.socket.setblocking(False)

    def trip(self, size: int) -> None:
        """Two rounds. One alone may take no time at all, if the other end is ahead."""
        for _ in range(2 + (size != self._size)):
            self._round(size)
            self._size = size

    def follow(self) -> None:
        """Until the other end hangs up, falls silent or asks for too much."""
        with contextlib.suppress(ChannelError):
            while _SIZE.size <= self._size <= _MOST_BYTES:
                self._size = self._round(0)

    def _round(self, next_size: int) -> int:
        """Returns the size that the other end has asked for."""
        link, cipher = self._link, self._cipher
        sizes = [min(_RECORD_BYTES, self._size - start) for start in range(0, self._size, _RECORD_BYTES)]
        first = _SIZE.pack(next_size) + self._zeros[_SIZE.size : sizes[0]]
        unsealed = deque([memoryview(first), *(self._zeros[:size] for size in sizes[1:])])
        awaited, texts = deque(size + cipher.tag_bytes for size in sizes), []
        unsent, held = self._zeros[:0], 0
        while unsealed or unsent or awaited:
            if unsealed and not unsent:
                unsent = memoryview(cipher.seal(b"", unsealed.popleft(), self._sent, link.send_key))
                self._sent += 1
            sent, received = self._move(unsent, self._buffer[held : awaited[0] if awaited else 0])
            unsent, held = unsent[sent:], held + received
            if awaited and held == awaited[0]:
                text = cipher.unseal(self._buffer[: awaited.popleft()], 0, self._received, link.receive_key)
                if text is None:
                    raise ChannelError(DAMAGED)
                texts.append(text)
                self._received, held = self._received + 1, 0
        return int(_SIZE.unpack_from(texts[0])[0])

    def _move(self, unsent: memoryview, room: memoryview) -> tuple[int, int]:
        """Waits until it can send or receive. Returns the bytes of each."""
        end, spin_until_s = self._link.socket, time.perf_counter() + SPIN_S
        self._ready.register(end, select.POLLOUT * bool(unsent) | select.POLLIN * bool(room))
        while not (events := self._ready.poll(0)) and time.perf_counter() < spin_until_s:
            pass
        if not (events := events or self._ready.poll(1e3 * _SILENCE_S)):
            raise ChannelError("fell silent")
        try:
            sent = end.send(unsent) if events[0][1] & select.POLLOUT else 0
            received = end.recv_into(room) if events[0][1] & select.POLLIN else 0
        except OSError as error:
            raise ChannelError(CLOSED) from error
        if not sent and not received:
            raise ChannelError(CLOSED)
        return sent, received
