"""A temporary file for arrays that would otherwise fill the memory."""

import functools
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np

_ALIGNMENT = 64
_LEAST_BYTES = 1 << 16  # a smaller array is not worth a mapping


class Spill:
    """The file has no name, so it goes with the last of its arrays, or with a process that is killed."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder, self._lock = folder, threading.Lock()

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def put(self, array: np.ndarray) -> Callable[[], np.ndarray]:
        """Returns a function that maps the array again. Its pages are resident only while it is in use."""
        if array.nbytes < _LEAST_BYTES:
            return lambda: array
        with self._lock:
            offset = self._file.seek(0, 2)
            self._file.write(np.ascontiguousarray(array).data)
            self._file.write(bytes(-array.nbytes % _ALIGNMENT))
            self._file.flush()
        return functools.partial(self._map, offset, array.dtype, array.shape)

    def _map(self, offset: int, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        with self._lock:
            return np.asarray(np.memmap(self._file, dtype, "c", offset, shape))
