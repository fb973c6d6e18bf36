"""The authenticated ciphers of direct links. They are libsodium's, from PyNaCl."""

from collections.abc import Collection, Iterable
from typing import Any

import nacl.bindings  # noqa: F401  (it starts libsodium, which then picks its code for this CPU)
from nacl._sodium import ffi, lib  # a stage's library needs the functions themselves, and not wrappers

# By libsodium's names, the faster first. AEGIS is six times as fast, but only with AES instructions.
_WITH_AES, _ANYWHERE = NAMES = ("aegis256", "chacha20poly1305_ietf")
NONCE_BYTES = 32  # the longest that they read


def suited() -> list[str]:
    """Those that suit this CPU."""
    return [*NAMES] if lib.crypto_aead_aes256gcm_is_available() else [_ANYWHERE]


def best_of(offers: Iterable[Collection[str]]) -> str | None:
    """The fastest that suits every end."""
    common = set(suited()).intersection(*offers)
    return next((name for name in NAMES if name in common), None)


class Cipher:
    """A record's nonce is its number, so a key must serve one direction of one link, and nothing else."""

    def __init__(self, name: str) -> None:
        self._names = [f"crypto_aead_{name}_{verb}" for verb in ("encrypt", "decrypt")]
        self._encrypt, self._decrypt = (getattr(lib, each) for each in self._names)
        self.tag_bytes: int = getattr(lib, f"crypto_aead_{name}_abytes")()

    @property
    def addresses(self) -> list[int]:
        """Of its two functions, for C."""
        return [int(ffi.cast("uintptr_t", ffi.addressof(lib, name))) for name in self._names]

    def seal(self, header: bytes, plain: Any, number: int, key: bytes) -> bytearray:
        """The header in clear, and then the text. The tag covers both."""
        record, nonce = bytearray(len(header) + len(plain) + self.tag_bytes), _nonce(number)
        record[: len(header)] = header
        start = ffi.from_buffer(record)
        text = (start + len(header), ffi.NULL, ffi.from_buffer(plain), len(plain))
        self._encrypt(*text, header, len(header), ffi.NULL, nonce, key)
        return record

    def unseal(self, record: Any, header_bytes: int, number: int, key: bytes) -> bytearray | None:
        """None unless it is the record of that number, as it was sealed."""
        plain, start = bytearray(len(record) - header_bytes - self.tag_bytes), ffi.from_buffer(record)
        text = (ffi.from_buffer(plain), ffi.NULL, ffi.NULL, start + header_bytes, len(record) - header_bytes)
        return None if self._decrypt(*text, start, header_bytes, _nonce(number), key) else plain


def _nonce(number: int) -> bytes:
    return number.to_bytes(NONCE_BYTES, "little")
