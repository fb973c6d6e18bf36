"""Stores large tensors in files named by their content, so that stages share equal weights."""

import hashlib
from pathlib import Path

import numpy as np

INLINE_BYTES = 1 << 16  # smaller tensors stay inside the stage's own file


def store(array: np.ndarray, folder: Path) -> str:
    """Returns the file's path relative to `folder`. It holds the raw elements and nothing else."""
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    name = f"weights/{hashlib.sha256(content).hexdigest()[:32]}.bin"
    path = folder / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return name
