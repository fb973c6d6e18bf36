"""The limit of a decoder: a loop that only reads as many bytes as a token needs."""

import ctypes


class Reading:
    def __init__(self, library: str, token_bytes: int, threads: int) -> None:
        """It takes every usable CPU by itself."""
        self._rate, self._token_bytes = ctypes.CDLL(library).read_rate, token_bytes
        self._rate.restype = ctypes.c_double

    def start(self, prompt: list[int], count: int, limit: int) -> None:
        self._rate()  # fills its buffer

    def resume(self, count: int) -> float:
        return self._rate() / self._token_bytes
