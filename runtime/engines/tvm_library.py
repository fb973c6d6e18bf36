"""A TVM stage on a CPU. Its library runs a whole pass in one call, and needs nothing of TVM."""

import ctypes
import functools
import platform
import struct
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ..errors import BundleError
from ..format.manifest import StageEntry
from ..format.stage_abi import ABI, ERROR_BYTES, MAX_RANK
from .base import Arrays, Chunk
from .libraries import copy_in_memory
from .tvm_memory import TvmMemory

_ARRAY = struct.Struct(f"Pq{MAX_RANK}q")  # a `qplan_array`: address, rank and shape
_NO_SIZES = (0,) * MAX_RANK
_Message = ctypes.c_char * ERROR_BYTES
# From Linux's headers: the entry of the auxiliary vector, AT_HWCAP or AT_HWCAP2, and the bit.
_ARM_FLAGS = {"asimddp": (16, 20), "asimdhp": (16, 10), "i8mm": (26, 13)}
_REQUEST_AMX = (158, 0x1023, 18)  # arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA
_shared: "weakref.WeakValueDictionary[int, _Pools]" = weakref.WeakValueDictionary()


class TvmEngine(TvmMemory):
    def __init__(self, stage: StageEntry, file: Path, slots: int, max_context: int) -> None:
        library = _load(copy_in_memory(file.with_name(library_for(stage))))
        if (abi := library.qplan_stage_abi()) != ABI:
            raise BundleError(
                f"{stage.place}: its library has version {abi} of the stage ABI, and this runtime {ABI};"
                " use the bundle's own run.py, or compile it again"
            )
        super().__init__(stage, file, slots, max_context)
        self.library, self._pools = library, _shared.setdefault(ABI, _Pools(library))
        self._call: Callable[..., int] = library.qplan_stage_run
        self._addresses = struct.pack(f"{len(self._resident)}P", *(x.ctypes.data for x in self._resident))
        dtypes = stage.options["dtypes"]
        self._input_dtypes = [np.dtype(name) for name in dtypes["inputs"]]
        self._outputs = [
            (tensor.name, np.dtype(name))
            for tensor, name in zip(stage.outputs, dtypes["outputs"], strict=True)
        ]
        self._results = ctypes.c_char * (_ARRAY.size * len(self._outputs))

    def join(self, group: int) -> None:
        """Its passes use this `qplan_group` from now on."""
        self._call = functools.partial(self.library.qplan_member_run, group)

    def _run(self, inputs: Arrays, chunks: Sequence[Chunk]) -> Arrays:
        """The weights push Python out of the CPU's caches, so each kind of call here costs microseconds."""
        arrays, given = self._arguments(inputs, chunks), b""
        for number, (array, dtype) in enumerate(zip(arrays, self._input_dtypes, strict=True)):
            if array.dtype != dtype:
                raise TypeError(f"input {number} is {array.dtype}, and must be {dtype}")
            try:
                address = ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
            except (TypeError, ValueError):  # strided, read-only or empty
                arrays[number] = np.asarray(array, order="C")
                address = arrays[number].ctypes.data
            given += _ARRAY.pack(address, array.ndim, *array.shape, *_NO_SIZES[array.ndim :])
        results, error, pool = self._results(), _Message(), self._pools.take()
        try:
            failed = self._call(
                pool, self._threads, given, self._addresses, len(self.lengths), results, error
            )
        finally:
            self._pools.idle.append(pool)
        if failed:
            raise RuntimeError(error.value.decode(errors="replace"))
        outputs = {}
        for number, (name, dtype) in enumerate(self._outputs):
            address, rank, *shape = _ARRAY.unpack_from(results, number * _ARRAY.size)
            memory: Any = _Output.from_address(address)
            outputs[name] = np.ndarray(shape[:rank], dtype, memory)
        return outputs


class _Output(ctypes.Array):
    """Memory that a pass allocated, of any length. It is freed with the last array that views it."""

    _type_, _length_ = ctypes.c_char, sys.maxsize // 2
    free: ClassVar[Callable[..., None]]

    def __del__(self) -> None:
        self.free(self)


class _Pools:
    """The threads and scratch memory that a process's stages share, until the last of them is dropped.

    A pool runs one pass at a time. So there is a second only if two passes have overlapped.
    """

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self.idle: list[int] = []
        weakref.finalize(self, _free_pools, library, self.idle).atexit = False

    def take(self) -> int:
        try:
            return self.idle.pop()  # atomic, so no lock is held across a fork
        except IndexError:
            if not (pool := self._library.qplan_pool_new()):
                raise MemoryError from None
            return pool


def _free_pools(library: ctypes.CDLL, pools: Sequence[int]) -> None:
    for pool in pools:
        library.qplan_pool_free(pool)


@functools.cache
def _load(path: str) -> ctypes.CDLL:
    """It is never unloaded, since a pool's threads may be running its code."""
    ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)  # a Python need not have it
    # PyDLL keeps the GIL, which another thread would hold for milliseconds.
    _Output.free = ctypes.PyDLL(None).free
    library, pointer = ctypes.CDLL(path), ctypes.c_void_p
    library.qplan_pool_new.restype = pointer
    library.qplan_pool_free.argtypes, library.qplan_pool_free.restype = [pointer], None
    run = library.qplan_stage_run
    run.argtypes = [pointer, ctypes.c_int32, pointer, pointer, ctypes.c_int64, pointer, pointer]
    return library


def library_for(stage: StageEntry) -> str:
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
        " such as x86-64-v3, x86-64 (with --weights int8, if it lacks ssse3) or aarch64-v8, or with"
        " `backend: onnx`, which runs on any"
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
        read = ctypes.CDLL(None).getauxval
        return {flag for flag, (entry, bit) in _ARM_FLAGS.items() if read(entry) >> bit & 1}
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    flags = next((set(line.split()) for line in lines if line.startswith("flags")), set())
    if "amx_tile" in flags and ctypes.CDLL(None).syscall(*map(ctypes.c_long, _REQUEST_AMX)):
        flags.remove("amx_tile")  # Linux kills a process that uses it without leave
    return flags
