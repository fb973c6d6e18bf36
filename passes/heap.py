"""Gives freed memory back to the system."""

import ctypes


def trim() -> None:
    """glibc keeps the holes that large tensors leave between small ones, and they add up block by block."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
