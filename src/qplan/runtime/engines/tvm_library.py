"""TVM. Only its FFI and its small runtime library are loaded: `import tvm` would bring the whole compiler."""

import ctypes
import functools
import importlib.util
import os
import platform
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ..errors import BundleError, require
from ..manifest import Stage
from .base import Arrays, Chunk, Engine, reserve, usable_cpus

_CPU, _NAIVE_ALLOCATOR = 1, 1  # the pooled allocator would keep a set of buffers for every length it has seen
_SHARED_CORES = -3  # an affinity mode of TVM's thread pool
_ALIGNMENT = 64  # bytes; compiled code assumes it
# Yields before an idle worker sleeps: longer than the gap between two kernels, far shorter than a stage.
_SPIN_COUNT = 1000


class TvmEngine(Engine):
    def __init__(self, stage: Stage, file: Path, slots: int, max_context: int) -> None:
        super().__init__(stage, slots, max_context)
        _check_cpu(stage)
        self._ffi = _runtime()
        self._machine = self._ffi.load_module(str(file))["vm_load_executable"]()
        self._machine["vm_initialization"](_CPU, 0, _NAIVE_ALLOCATOR)
        self._main = self._machine["main"]
        self._configure = self._ffi.get_global_func("runtime.config_threadpool")
        self._threads, self._cpus = (
            stage.threads or usable_cpus(),
            self._ffi.Array(map(str, range(usable_cpus()))),
        )
        self._caches = [
            [reserve((slots, *shape)) for shape in pair] for pair in stage.options["cache_shapes"]
        ]
        weights = [
            np.memmap(file.parent / item["file"], item["dtype"], "c", shape=tuple(item["shape"]))
            for item in stage.options["weights"]
        ]
        self._resident = [
            self._ffi.from_dlpack(array) for array in (*(b for pair in self._caches for b in pair), *weights)
        ]

    def _run(self, inputs: Arrays, chunks: Sequence[Chunk]) -> Arrays:
        arrays = list(inputs.values())
        if self._caches:
            arrays.append(np.array([[chunk.slot for chunk in chunks for _ in range(chunk.count)]], np.int64))
        # The pool belongs to the calling thread, and other stages share it.
        self._configure(_SHARED_CORES, self._threads, self._cpus)
        results = self._main(*(self._ffi.from_dlpack(_aligned(array)) for array in arrays), *self._resident)
        return {
            tensor.name: np.from_dlpack(result)
            for tensor, result in zip(self.stage.outputs, results, strict=True)
        }

    def _read(self, slot: int, length: int) -> list[tuple[np.ndarray, np.ndarray]]:
        parts = []
        for cache, (keys, values) in zip(self.stage.caches, self._caches, strict=True):
            blocks, lanes = np.divmod(np.arange(length), keys.shape[-1])
            by_token = keys[slot].transpose(0, 1, 3, 2)[:, blocks, lanes]
            parts.append((np.ascontiguousarray(by_token), values[slot, :, :length, : cache.head_size].copy()))
        return parts

    def _write(self, slot: int, parts: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
        for (keys, values), (new_keys, new_values) in zip(self._caches, parts, strict=True):
            _, length, size = new_keys.shape
            blocks, lanes = np.divmod(np.arange(length), keys.shape[-1])
            keys[slot].transpose(0, 1, 3, 2)[:, blocks, lanes] = new_keys
            values[slot, :, :length, :size] = new_values


def _aligned(array: np.ndarray) -> np.ndarray:
    if array.flags.c_contiguous and array.flags.writeable and array.ctypes.data % _ALIGNMENT == 0:
        return array
    raw = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    copy = raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _check_cpu(stage: Stage) -> None:
    """Code for another CPU would die with an illegal instruction."""
    wanted = stage.options["machine"]
    if platform.machine() != wanted:
        raise BundleError(
            f"{stage.place}: it was built for {wanted}, and this is {platform.machine()}; compile it here"
        )
    if missing := set(stage.options["cpu_flags"]) - cpu_flags():
        raise BundleError(
            f"{stage.place}: it was built for a CPU with {', '.join(sorted(missing))}, which this one lacks;"
            " compile it again with a lower `arch` for the device, such as x86-64-v3 or x86-64"
        )


def cpu_flags() -> set[str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((set(line.split()) for line in lines if line.startswith(("flags", "Features"))), set())


@functools.cache
def _runtime() -> Any:
    package = importlib.util.find_spec("tvm")
    if package is None or package.origin is None:
        raise BundleError("apache-tvm is not installed; run: pip install -r requirements.txt")
    os.environ.setdefault("TVM_BIND_THREADS", "0")  # it would pin the caller's own thread too
    os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", str(_SPIN_COUNT))
    ffi = _import_without_torch("tvm_ffi")
    ctypes.CDLL(str(Path(package.origin).parent / "lib" / "libtvm_runtime.so"), ctypes.RTLD_GLOBAL)
    return ffi


def _import_without_torch(name: str) -> ModuleType:
    """tvm_ffi imports torch wherever it is installed, which takes seconds and hundreds of megabytes."""
    if "torch" in sys.modules:
        return require(name)
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        return require(name)
    finally:
        del sys.modules["torch"]
