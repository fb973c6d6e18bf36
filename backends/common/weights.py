"""Stores large tensors in files named by their content, so that stages share equal weights."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

INLINE_BYTES = 1 << 16  # smaller tensors stay inside the stage's own file
_AT_ONCE = 2


def store(array: np.ndarray, folder: Path) -> str:
    """Returns the file's path relative to `folder`. It holds the raw elements and nothing else."""
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    name = f"weights/{hashlib.sha256(content).hexdigest()[:32]}.bin"
    path = folder / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return name


def store_all(arrays: Iterable[np.ndarray], folder: Path) -> list[str]:
    """A few at a time, so that arrays which are computed on demand are never all in memory."""
    stored: list[Future[str]] = []
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        for array in arrays:
            stored.append(pool.submit(store, array, folder))
            if len(stored) > _AT_ONCE:
                stored[-1 - _AT_ONCE].result()
    return [each.result() for each in stored]
