"""Maps weight files with empty address space after each, so that the CPU fetches nothing that is not read.

A matmul reads its matrix as a few streams in turn. A stride prefetcher takes the step from one stream to the
next for a pattern, and follows it past the matrix's end. If another matrix lay there, it would be fetched
too, and decoding has no bandwidth to spare.
"""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

_GAP = 2  # times a file's size. A wider one gains no more
_HUGE_PAGE = 2 << 20  # a file that starts on one can be mapped in huge pages, where the page cache has them
_MAP_FIXED, _PROT_NONE, _MADV_HUGEPAGE = 0x10, 0, 14  # Python's mmap may lack them


def map_apart(sizes: Mapping[Path, int]) -> dict[Path, np.ndarray]:
    """The first bytes of each file, which must not be written to. They stay mapped while any is in use."""
    import resource  # Windows lacks it, and must get as far as refusing the stage

    if not sizes:
        return {}
    # A limit on address space counts the gaps, and was set with the weights' size in mind.
    gap = _GAP if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY else 0
    spans = {path: size * (1 + gap) + _alignment(size) + mmap.PAGESIZE for path, size in sizes.items()}
    space = mmap.mmap(-1, sum(spans.values()), mmap.MAP_PRIVATE, _PROT_NONE)
    first = np.frombuffer(space, np.uint8).ctypes.data
    start, mapped = first, {}
    for path, size in sizes.items():
        address = start + -start % _alignment(size)
        _map_at(address, path, size)
        if size >= _HUGE_PAGE:  # or what is read back from disk comes in small pages
            with contextlib.suppress(OSError):  # a kernel may have none
                space.madvise(_MADV_HUGEPAGE, address - first, size)
        memory = (ctypes.c_char * size).from_address(address)
        memory.space = space  # type: ignore[attr-defined]
        mapped[path] = np.frombuffer(memoryview(memory), np.uint8)
        start += spans[path]
    return mapped


def _alignment(size: int) -> int:
    return _HUGE_PAGE if size >= _HUGE_PAGE else mmap.PAGESIZE


def _map_at(address: int, path: Path, size: int) -> None:
    place = ctypes.CDLL(None, use_errno=True).mmap
    place.restype = ctypes.c_void_p
    place.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    with path.open("rb", buffering=0) as file:
        if (found := os.fstat(file.fileno()).st_size) < size:
            raise ValueError(f"{path} has {found} bytes, and must have {size}")
        if place(address, size, mmap.PROT_READ, mmap.MAP_PRIVATE | _MAP_FIXED, file.fileno(), 0) != address:
            raise OSError(code := ctypes.get_errno(), os.strerror(code), str(path))
