"""Carries frames over a direct link. A frame is written and read by the threads that compute on it."""

import struct
import threading
from collections.abc import Sequence

from ..engines.exchange import DirectLink, shut
from .ciphers import Cipher
from .frames import MOST_BYTES, PART_BYTES

_HEADER = struct.Struct("<II")  # the bytes of a record's text, and whether more of its frame follows
CLOSED, DAMAGED = "has closed", "gave a record that is damaged or out of step"


class ChannelError(Exception):
    """The link is of no more use. Its text says what the link did."""


class Channel:
    """Each part of a frame is one record. Both calls block, until `cut`."""

    def __init__(self, link: DirectLink, cipher: Cipher) -> None:
        self.socket, self._link, self._cipher = link.socket, link, cipher
        self._sent = self._received = 0  # records
        self._sending = threading.Lock()  # two records must never get one number
        self._buffer = memoryview(bytearray(_HEADER.size + PART_BYTES + cipher.tag_bytes))
        self._held = 0  # bytes in the buffer

    def __del__(self) -> None:
        self.socket.close()

    def send(self, parts: Sequence[bytes | memoryview]) -> None:
        with self._sending:
            for index, part in enumerate(parts, 1):
                header, self._sent = _HEADER.pack(len(part), index < len(parts)), self._sent + 1
                try:
                    self.socket.sendall(self._cipher.seal(header, part, self._sent - 1, self._link.send_key))
                except OSError as error:
                    raise ChannelError(CLOSED) from error

    def receive(self) -> list[bytearray]:
        parts: list[bytearray] = []
        more = True
        while more:
            self._fill(_HEADER.size)
            length, more = _HEADER.unpack_from(self._buffer)
            if length > PART_BYTES or len(parts) * PART_BYTES >= MOST_BYTES:
                raise ChannelError(DAMAGED)
            self._fill(end := _HEADER.size + length + self._cipher.tag_bytes)
            part = self._cipher.unseal(
                self._buffer[:end], _HEADER.size, self._received, self._link.receive_key
            )
            if part is None:
                raise ChannelError(DAMAGED)
            parts.append(part)
            self._received, self._held = self._received + 1, self._held - end
            if self._held:
                self._buffer[: self._held] = self._buffer[end : end + self._held]
        return parts

    def cut(self) -> None:
        shut(self.socket)

    def _fill(self, wanted: int) -> None:
        while self._held < wanted:
            try:
                count = self.socket.recv_into(self._buffer[self._held :])
            except OSError as error:
                raise ChannelError(CLOSED) from error
            if not count:
                raise ChannelError(CLOSED)
            self._held += count
