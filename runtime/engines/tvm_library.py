"""TVM. Only its FFI and its small runtime library are loaded: `import tvm` would bring the whole compiler."""

import ctypes
import functools
import importlib.util
import math
import os
import platform
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ..cpus import allowed_cpus, usable_cpus
from ..errors import BundleError, require
from ..format.manifest import StageEntry
from ..format.state import RowState, WindowCache, ring_row
from .base import Arrays, Chunk, Engine, Parts, reserve
from .libraries import load_library
from .pages import release
from .starvation import CpuTimes, Starvation

_CPU, _NAIVE_ALLOCATOR = 1, 1  # the pooled allocator would keep a set of buffers for every length it has seen
_SHARED_CORES = -3  # an affinity mode of TVM's thread pool
_ALIGNMENT = 64  # bytes; compiled code assumes it
# Yields before an idle worker sleeps: far fewer than a stage takes, but enough to last until the next stage
# has begun, even in another process. A virtual core that falls idle in between is slow to come back.
_SPIN_COUNT = 3000
_QUANT_MAX = {"int8": 127, "int16": 8191}  # of a cache, as the kernels were built
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20  # from Linux's headers
_REQUEST_AMX = (158, 0x1023, 18)  # arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA
_pool = threading.local()  # TVM has one for each calling thread, which its stages share
_starvation = Starvation()


class TvmEngine(Engine):
    def __init__(self, stage: StageEntry, file: Path, slots: int, max_context: int) -> None:
        super().__init__(stage, slots, max_context)
        library = file.with_name(_library(stage))
        self._ffi = load_runtime()
        self._machine = load_library(self._ffi, library)["vm_load_executable"]()
        self._machine["vm_initialization"](_CPU, 0, _NAIVE_ALLOCATOR)
        self._main = self._machine["main"]
        self._threads = stage.threads or usable_cpus()
        self._caches = [
            [reserve((slots, *shape), dtype) for dtype, shape in buffers]
            for buffers in stage.options["caches"]
        ]
        weights = [
            np.memmap(file.parent / item["file"], item["dtype"], "c", shape=tuple(item["shape"]))
            for item in stage.options["weights"]
        ]
        self._resident = [
            self._ffi.from_dlpack(array) for array in (*(b for pair in self._caches for b in pair), *weights)
        ]

    def free(self, slot: int) -> None:
        super().free(slot)
        release((buffer for buffers in self._caches for buffer in buffers), slot)

    def _run(self, inputs: Arrays, chunks: Sequence[Chunk]) -> Arrays:
        arrays = list(inputs.values())
        if self._caches:
            arrays.append(np.array([[chunk.slot for chunk in chunks for _ in range(chunk.count)]], np.int64))
        threads = _starvation.threads(self._threads, before := CpuTimes.now())
        if getattr(_pool, "threads", 0) != threads:
            _size_pool(threads)
        results = self._main(*(self._ffi.from_dlpack(_aligned(array)) for array in arrays), *self._resident)
        if threads > 1:
            _starvation.note(before, CpuTimes.now())
        return {
            tensor.name: np.from_dlpack(result)
            for tensor, result in zip(self.stage.outputs, results, strict=True)
        }

    def _read(self, slot: int, rows: Sequence[range]) -> list[Parts]:
        found: list[Parts] = []
        for spec, own, buffers in zip(self.stage.kv_caches, rows, self._caches, strict=True):
            parts = np.empty((2, spec.kv_heads, len(own), spec.head_size), np.float32)
            for side, blocks, scales, inside, tokens in _runs(spec, own, [each[slot] for each in buffers]):
                stored = blocks.reshape(spec.kv_heads, -1, math.prod(blocks.shape[3:]))
                parts[side, :, tokens] = stored[:, inside, : spec.head_size]
                if scales is not None:
                    parts[side, :, tokens] *= scales[..., None]
            found.append([*parts])
        return found

    def _write(self, slot: int, rows: Sequence[range], parts: Sequence[Parts]) -> None:
        for spec, own, buffers, pair in zip(self.stage.kv_caches, rows, self._caches, parts, strict=True):
            for side, blocks, scales, inside, tokens in _runs(spec, own, [each[slot] for each in buffers]):
                stored = blocks.reshape(spec.kv_heads, -1, math.prod(blocks.shape[3:]))  # may be a copy
                given = pair[side][:, tokens]
                stored[:, inside, : spec.head_size] = (
                    given if scales is None else _quantised(given, blocks.dtype, scales)
                )
                blocks[...] = stored.reshape(blocks.shape)

    def _copy(self, source: int, target: int, rows: Sequence[range]) -> None:
        for spec, own, (keys, values, *scales) in zip(self.stage.kv_caches, rows, self._caches, strict=True):
            for start, stop in _stored_at(spec, own):
                for used in (
                    keys[:, :, start // keys.shape[-2] : -(-stop // keys.shape[-2])],
                    values[:, :, start // values.shape[-1] : -(-stop // values.shape[-1])],
                    *(item[..., start:stop] for item in scales),
                ):
                    used[target] = used[source]


def _size_pool(threads: int) -> None:
    """The first call starts the pool, whose threads inherit a mask that leaves one core to their caller.

    Otherwise Linux often wakes one of them on the caller's core, and the two take turns there.
    """
    ffi = load_runtime()
    allowed = allowed_cpus()
    cpus = ffi.Array(map(str, range(len(allowed))))
    restricted = allowed[1:] and not hasattr(_pool, "threads")
    try:
        if restricted:
            os.sched_setaffinity(0, allowed[1:])
        ffi.get_global_func("runtime.config_threadpool")(_SHARED_CORES, threads, cpus)
    finally:
        if restricted:
            os.sched_setaffinity(0, allowed)
    _pool.threads = threads


def _stored_at(spec: RowState, rows: range) -> list[tuple[int, int]]:
    """The runs of a cache's rows that hold these positions, in order. There are two where a ring wraps."""
    if not isinstance(spec, WindowCache):
        return [(rows.start, rows.stop)]
    start = ring_row(rows.start, spec.capacity)
    stop = start + len(rows)
    return [(start, stop)] if stop <= spec.capacity else [(start, spec.capacity), (0, stop - spec.capacity)]


def _runs(
    spec: RowState, rows: range, buffers: Sequence[np.ndarray]
) -> Iterator[tuple[int, np.ndarray, np.ndarray | None, slice, slice]]:
    """Views of one slot's buffers at these positions, for keys (side 0) and values (side 1) of each run.

    Yields the side, its blocks as [heads, blocks, tokens, *elements], the run's scales, the run's place among
    the blocks' tokens, and its place in `rows`.
    """
    done = 0
    for start, stop in _stored_at(spec, rows):
        tokens = slice(done, done := done + stop - start)
        for side, buffer in enumerate(buffers[:2]):
            first, skipped = divmod(start, size := buffer.shape[3])
            blocks = buffer.swapaxes(2, 3)[:, first : -(-stop // size)]
            scales = buffers[2][:, side, start:stop] if buffers[2:] else None
            yield side, blocks, scales, slice(skipped, skipped + stop - start), tokens


def _quantised(rows: np.ndarray, dtype: np.dtype, scales: np.ndarray) -> np.ndarray:
    """Rounds rows as the kernel does, and fills in their scales."""
    scales[...] = np.abs(rows).max(-1) / _QUANT_MAX[dtype.name]
    with np.errstate(invalid="ignore"):  # a NaN lives on in its scale
        return np.rint(rows / np.where(scales == 0, 1, scales)[..., None]).astype(dtype)


def _aligned(array: np.ndarray) -> np.ndarray:
    if array.flags.c_contiguous and array.flags.writeable and array.ctypes.data % _ALIGNMENT == 0:
        return array
    raw = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    copy = raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _library(stage: StageEntry) -> str:
    """The device's own library, or else the build machine's twin of it."""
    own, *twins = stage.options["libraries"][-1 if stage.options.get("twin") else 0 :]
    if not (mismatch := cpu_mismatch(own)):
        return own["file"]
    for twin in twins:
        if not cpu_mismatch(twin):
            print(f"note: {stage.place} {mismatch}; running its slower twin for this CPU", file=sys.stderr)
            return twin["file"]
    raise BundleError(
        f"{stage.place}: it {mismatch}; compile it here, or with another or a lower `arch` for the device,"
        " such as x86-64-v3, x86-64 or aarch64-v8, or with `backend: onnx`, which runs on any"
    )


def cpu_mismatch(library: Mapping[str, Any]) -> str | None:
    """Code for another CPU would die with an illegal instruction."""
    if (system := platform.system()) != "Linux":
        return f"was built for Linux, and this is {system}"
    if platform.machine() != library["machine"]:
        return f"was built for {library['machine']}, and this is {platform.machine()}"
    missing = ", ".join(sorted(set(library["cpu_flags"]) - cpu_flags()))
    return f"was built for a CPU with {missing}, which is not available here" if missing else None


def cpu_flags() -> set[str]:
    if platform.machine() == "aarch64":  # under an emulator, /proc/cpuinfo may be the host's
        return {"asimddp"} if ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP else set()
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    flags = next((set(line.split()) for line in lines if line.startswith("flags")), set())
    if "amx_tile" in flags and ctypes.CDLL(None).syscall(*map(ctypes.c_long, _REQUEST_AMX)):
        flags.remove("amx_tile")  # Linux kills a process that uses it without leave
    return flags


def runtime_file(name: str) -> Path:
    package = importlib.util.find_spec("tvm")
    if package is None or package.origin is None:
        raise BundleError("apache-tvm is not installed; run: pip install -r requirements.txt")
    return Path(package.origin).parent / "lib" / name


@functools.cache
def load_runtime() -> Any:
    library = runtime_file("libtvm_runtime.so")
    os.environ.setdefault("TVM_BIND_THREADS", "0")  # it would pin the caller's own thread too
    os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", str(_SPIN_COUNT))
    ffi = _import_alone("tvm_ffi")
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    return ffi


def _import_alone(name: str) -> ModuleType:
    """tvm_ffi imports these wherever they are installed, which takes seconds and hundreds of megabytes."""
    hidden = [extra for extra in ("torch", "ml_dtypes") if extra not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        return require(name)
    finally:
        for extra in hidden:
            del sys.modules[extra]
