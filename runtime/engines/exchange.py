"""One member's links to the others in its group. Its library's collectives use them; see group.h."""

from __future__ import annotations

import contextlib
import ctypes
import socket
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

KEY_BYTES = 32


@dataclass(frozen=True)
class DirectLink:
    """A connected socket. One that leaves the process has the addresses of a cipher's functions, and keys."""

    socket: socket.socket
    tag_bytes: int = 0
    encrypt: int | None = None
    decrypt: int | None = None
    send_key: bytes = field(default=bytes(KEY_BYTES), repr=False)
    receive_key: bytes = field(default=bytes(KEY_BYTES), repr=False)


class _CLink(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int32) for name in ("socket", "tag_bytes")),
        *((name, ctypes.c_void_p) for name in ("encrypt", "decrypt")),
        *((name, ctypes.c_uint8 * KEY_BYTES) for name in ("send_key", "receive_key")),
    )


class BrokenLinkError(Exception):
    """`Exchange.fault` says which link, and why."""


class Exchange:
    """It owns the sockets. One thread may use it, and any may ask `is_waiting` or `cut` it."""

    def __init__(self, library: ctypes.CDLL, links: Sequence[DirectLink | None], spin_s: float) -> None:
        """`links` are by rank, with None at the member's own."""
        self._library, self._sockets = _declared(library), [link.socket for link in links if link]
        table = (_CLink * len(links))(*(_for_c(link) if link else _CLink() for link in links))
        self.handle = library.qplan_group_new(links.index(None), len(links), table, round(spin_s * 1e9))
        if not self.handle:
            raise MemoryError
        weakref.finalize(self, _free, library, self.handle, self._sockets).atexit = False

    def broadcast(self, data: bytes | ctypes.Array[ctypes.c_char]) -> None:
        """The leader sends it, and the others receive into it."""
        if self._library.qplan_group_broadcast(self.handle, data, len(data)):
            raise BrokenLinkError

    def report(self) -> None:
        """The leader waits until every member has made this call."""
        if self._library.qplan_group_report(self.handle):
            raise BrokenLinkError

    @property
    def fault(self) -> tuple[int, str] | None:
        """The rank at the other end of the link that has failed, and what the link did."""
        rank = ctypes.c_int32()
        text = self._library.qplan_group_fault(self.handle, ctypes.byref(rank))
        return (rank.value, text.decode()) if text else None

    @property
    def is_waiting(self) -> bool:
        return bool(self._library.qplan_group_is_waiting(self.handle))

    def cut(self) -> None:
        """Ends any wait, here and at the other ends."""
        for each in self._sockets:
            shut(each)


def shut(end: socket.socket) -> None:
    """Wakes a thread that uses the socket. Closing it would not, and would give its number to another."""
    with contextlib.suppress(OSError):  # the other end has reset it
        end.shutdown(socket.SHUT_RDWR)


def _for_c(link: DirectLink) -> _CLink:
    keys = ((ctypes.c_uint8 * KEY_BYTES).from_buffer_copy(key) for key in (link.send_key, link.receive_key))
    return _CLink(link.socket.fileno(), link.tag_bytes, link.encrypt, link.decrypt, *keys)


def _free(library: ctypes.CDLL, handle: int, sockets: Sequence[socket.socket]) -> None:
    library.qplan_group_free(handle)
    for each in sockets:
        each.close()


def _declared(library: ctypes.CDLL) -> ctypes.CDLL:
    pointer, small, large = ctypes.c_void_p, ctypes.c_int32, ctypes.c_int64
    for name, result, arguments in (
        ("group_new", pointer, [small, small, pointer, large]),
        ("group_free", None, [pointer]),
        ("group_broadcast", small, [pointer, pointer, large]),
        ("group_report", small, [pointer]),
        ("group_fault", ctypes.c_char_p, [pointer, pointer]),
        ("group_is_waiting", small, [pointer]),
        ("member_run", small, [pointer, pointer, small, pointer, pointer, large, pointer, pointer]),
    ):
        function = getattr(library, f"qplan_{name}")
        function.restype, function.argtypes = result, arguments
    return library
