"""Gives the memory of a freed slot's cache back to the system."""

import mmap
from collections.abc import Iterable
from typing import Any

import numpy as np


def release(buffers: Iterable[Any], slot: int) -> None:
    """Of each buffer from `reserve`, whose first axis is the slots. Those on a GPU keep their memory."""
    for buffer in buffers:
        memory = buffer
        while isinstance(memory, np.ndarray | memoryview):
            memory = memory.base if isinstance(memory, np.ndarray) else memory.obj
        if isinstance(memory, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            size, page = buffer[slot].nbytes, mmap.PAGESIZE
            # The pages at its two ends may hold a neighbour's tokens too.
            start, stop = -(-slot * size // page) * page, (slot + 1) * size // page * page
            if start < stop:
                memory.madvise(mmap.MADV_DONTNEED, start, stop - start)
