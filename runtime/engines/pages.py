"""Gives a cache's unused memory back to the system: a freed slot's, and the rows that have left a window."""

import mmap
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..format.state import KvCache, WindowCache
from .chunk import Chunk


class WindowPages:
    """Bounds a window's memory under a kernel that indexes by position, and so cannot take a ring.

    Its buffers span the context, but only `capacity` rows of them have pages. The others read as zeros.
    """

    def __init__(
        self, specs: Sequence[KvCache], buffers: Sequence[Sequence[np.ndarray]], unit: int = 1
    ) -> None:
        """Each cache's buffers are [slots, runs, context / unit, ...], in memory from `reserve`."""
        self._specs, self._buffers, self._unit = specs, buffers, unit
        self._groups: dict[tuple[int | None, int], list[int]] = {}  # caches that slide together
        for index, spec in enumerate(specs):
            if isinstance(spec, WindowCache):
                self._groups.setdefault((spec.window, spec.capacity), []).append(index)
        self._starts: dict[tuple[int, int], int] = {}  # by slot and a group's first cache: rows dropped

    def slide(self, chunks: Sequence[Chunk]) -> None:
        """Before a pass. It drops rows only once a window is full, and then many at a time."""
        for (_, capacity), group in self._groups.items():
            for chunk in chunks:
                place = chunk.slot, group[0]
                if chunk.position == 0 and self._starts.pop(place, None) is not None:
                    release((buffer for index in group for buffer in self._buffers[index]), chunk.slot)
                if chunk.end - (start := self._starts.get(place, 0)) > capacity:
                    spec = self._specs[group[0]]
                    stop = max(start, spec.first_row(min(chunk.position, spec.earliest(chunk.end))))
                    self._starts[place] = stop
                    self._drop_rows(group, chunk.slot, start, stop)

    def restart(self, slot: int, rows: Sequence[range]) -> None:
        """Before these positions of each cache are written. Earlier rows become zeros: kernels read them."""
        for index, (buffers, own) in enumerate(zip(self._buffers, rows, strict=True)):
            if isinstance(self._specs[index], WindowCache):
                release(buffers, slot)
                self._starts[slot, index] = own.start
            for run in (run for buffer in buffers for run in buffer[slot]) if own.start else ():
                _zero(run[: -(-own.start // self._unit)])

    def _drop_rows(self, group: Sequence[int], slot: int, start: int, stop: int) -> None:
        for run in (run for index in group for buffer in self._buffers[index] for run in buffer[slot]):
            # From a page earlier, which the last drop left because it was partly in use.
            first = max(0, start // self._unit - mmap.PAGESIZE // run[0].nbytes - 1)
            _drop(run[first : stop // self._unit])


def release(buffers: Iterable[Any], slot: int) -> None:
    """Of each buffer from `reserve`, whose first axis is the slots. Those on a GPU keep their memory."""
    for buffer in buffers:
        if isinstance(buffer, np.ndarray):
            _drop(buffer[slot])


def _zero(view: np.ndarray) -> None:
    """Takes no new memory, but for the pages at its ends."""
    data = view.reshape(-1).view(np.uint8)
    dropped = _drop(view) if sys.platform == "linux" else range(0)  # elsewhere, pages may keep their contents
    data[: dropped.start] = data[dropped.stop :] = 0


def _drop(view: np.ndarray) -> range:
    """Frees the whole pages inside a contiguous view, and returns their bytes' places in it."""
    memory: Any = view
    while isinstance(memory, np.ndarray | memoryview):
        memory = memory.base if isinstance(memory, np.ndarray) else memory.obj
    if not (view.size and isinstance(memory, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED")):
        return range(0)
    offset, page = view.ctypes.data - np.frombuffer(memory, np.uint8).ctypes.data, mmap.PAGESIZE
    start, stop = -(-offset // page) * page, (offset + view.nbytes) // page * page
    if start >= stop:
        return range(0)
    memory.madvise(mmap.MADV_DONTNEED, start, stop - start)
    return range(start - offset, stop - offset)
