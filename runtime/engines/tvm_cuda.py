"""TVM on an NVIDIA GPU: a stateless graph, whose weights and caches stay there. Its twin runs likewise."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import math
import re
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..errors import BundleError
from ..format.manifest import StageEntry
from .base import NONE, Arrays, Chunk, Engine, gist
from .tvm_library import cpu_mismatch
from .tvm_machine import load_module, load_runtime, runtime_file

_CPU, _CUDA, _POOLED_ALLOCATOR = 1, 2, 2
_CUDART = "libcudart.so.13"  # which TVM's wheel links
_EXISTS, _COMPUTE_VERSION = 0, 4  # attributes of a device
_RELEASE, _TARGET = rb"release (\d+)\.(\d+)", rb"\.target sm_(\d+)(\d)([af]?)"  # in the head of a PTX file


@dataclass(frozen=True)
class _Rows:
    """A run of a tensor's first axis. A pass takes hundreds, so each makes few calls into TVM."""

    tensor: Any
    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def empty(cls, shape: Sequence[int], dtype: np.dtype, device: Any) -> _Rows:
        sizes = load_runtime().Shape(shape)
        return cls(_call("TVMTensorAllocWithScope", sizes, _in_tvm(dtype), device, None), (*shape,), dtype)

    @classmethod
    def of(cls, tensor: Any, dtype: DTypeLike) -> _Rows:
        return cls(tensor, tensor.shape, np.dtype(dtype))

    def view(self, shape: tuple[int, ...], start: int = 0) -> _Rows:
        """Of its elements from `start` on."""
        sizes, offset = load_runtime().Shape(shape), start * self.dtype.itemsize
        tensor = _call("TVMTensorCreateView", self.tensor, sizes, _in_tvm(self.dtype), offset)
        return _Rows(tensor, shape, self.dtype)

    def filled(self, array: np.ndarray) -> _Rows:
        host = np.asarray(array, self.dtype, order="C")
        _call("TVMTensorCopyFromBytes", self.tensor, ctypes.c_void_p(host.ctypes.data), host.nbytes)
        return self

    def __getitem__(self, rows: slice) -> _Rows:
        length, *rest = self.shape
        start, stop, _ = rows.indices(length)
        return self if stop - start == length else self.view((stop - start, *rest), start * math.prod(rest))

    def __setitem__(self, rows: slice, source: _Rows | np.ndarray) -> None:
        if isinstance(source, _Rows):
            _call("TVMTensorCopyFromTo", source.tensor, self[rows].tensor)
        else:
            self[rows].filled(source)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        host = np.empty(self.shape, self.dtype)
        _call("TVMTensorCopyToBytes", self.tensor, ctypes.c_void_p(host.ctypes.data), host.nbytes)
        return host


# By file and device. A tied matrix is in two graphs, and the plan counts it once.
_uploaded: weakref.WeakValueDictionary[Hashable, _Rows] = weakref.WeakValueDictionary()


class TvmCudaEngine(Engine):
    def __init__(self, stage: StageEntry, file: Path, slots: int, max_context: int) -> None:
        super().__init__(stage, slots, max_context)
        ffi, twin = load_runtime(), stage.runs_on == "llvm"
        library = stage.options["libraries"][-1 if twin else 0]
        where = (_CPU, 0) if twin else (_CUDA, stage.options["gpu"])
        if mismatch := cpu_mismatch(library):
            raise BundleError(f"{stage.place}: it {mismatch}; compile it with this machine's `arch`")
        if not twin:
            _load_cuda(stage)
            kernels = _kernels(stage, file)
            ffi.register_global_func("tvm_callback_cuda_compile", lambda *_: kernels, override=True)
        self._device = ffi.Device(*where)
        self._machine = load_module(file.with_name(library["file"]))["vm_load_executable"]()
        host = () if twin else (_CPU, 0, _POOLED_ALLOCATOR)
        self._machine["vm_initialization"](*where, _POOLED_ALLOCATOR, *host)
        self._main = self._machine["main"]
        self._weights = [self._weight(file.parent, item, where) for item in stage.options["weights"]]
        self._weight_tensors = [weight.tensor for weight in self._weights]
        self._staging: dict[str, _Rows] = {}  # by input. To allocate or free, CUDA waits for the GPU

    def allocate(self, shape: Sequence[int], dtype: DTypeLike) -> Any:
        return _Rows.empty(shape, np.dtype(dtype), self._device).filled(np.zeros(shape, dtype))

    def call(self, inputs: Arrays, held: Mapping[str, Any] = NONE, into: Mapping[str, Any] = NONE) -> Arrays:
        given = {**inputs, **held}
        tensors = [self._on_device(name, given[name]).tensor for name in self._input_names]
        results = zip(self.stage.outputs, self._main(*tensors, *self._weight_tensors), strict=True)
        outputs = {declared.name: _Rows.of(tensor, declared.dtype) for declared, tensor in results}
        for name, rows in into.items():
            rows[:] = outputs.pop(name)
        return {name: np.asarray(rows) for name, rows in outputs.items()}

    def _run(self, inputs: Arrays, chunks: Sequence[Chunk]) -> Arrays:
        return self.call(inputs)

    def _weight(self, folder: Path, item: Mapping[str, Any], where: tuple[int, int]) -> _Rows:
        key = (folder / item["file"], item["dtype"], (*item["shape"],), where)
        if (rows := _uploaded.get(key)) is None:
            mapped = np.memmap(key[0], item["dtype"], "r", shape=key[2])
            rows = _uploaded[key] = _Rows.empty(mapped.shape, mapped.dtype, self._device).filled(mapped)
        return rows

    def _on_device(self, name: str, given: _Rows | np.ndarray) -> _Rows:
        if isinstance(given, _Rows):
            return given
        buffer = self._staging.get(name)
        if buffer is None or buffer.shape[0] < given.size or buffer.dtype != given.dtype:
            # With room to spare, since a mask grows with every token.
            size = given.size + given.size // 4 + 1
            buffer = self._staging[name] = _Rows.empty([size], given.dtype, self._device)
        return buffer.view(given.shape).filled(given)


def _call(name: str, *arguments: Any) -> Any:
    return _function(name)(*arguments)


@functools.cache
def _function(name: str) -> Any:
    return load_runtime().get_global_func(f"runtime.{name}")


@functools.cache
def _in_tvm(dtype: np.dtype) -> Any:
    return load_runtime().dtype(dtype.name)


def _load_cuda(stage: StageEntry) -> None:
    cure = "install NVIDIA's driver and run `pip install -r requirements.txt`, or compile for a CPU"
    try:
        _load_cudart()
        ctypes.CDLL(str(runtime_file("libtvm_runtime_cuda.so")))
    except OSError as error:
        raise BundleError(
            f"{stage.place}: this machine has only a CPU for TVM ({gist(error)}); {cure}"
        ) from error
    if not _call("GetDeviceAttr", _CUDA, stage.options["gpu"], _EXISTS):
        raise BundleError(f"{stage.place}: CUDA finds no GPU {stage.options['gpu']} here; {cure}")


def _load_cudart() -> None:
    """The system's CUDA runtime, or else the one that pip installed, which is on no search path."""
    try:
        ctypes.CDLL(_CUDART)
    except OSError:
        package = importlib.util.find_spec("nvidia")
        folders = package and package.submodule_search_locations
        if not (
            found := [file for folder in folders or () for file in Path(folder).glob(f"*/lib/{_CUDART}")]
        ):
            raise
        ctypes.CDLL(str(found[0]))


def _kernels(stage: StageEntry, file: Path) -> bytes:
    """Machine code if it suits this GPU, since a driver compiles no PTX from a later CUDA than its own."""
    ptx = file.with_suffix(".ptx").read_bytes()
    release, target = (re.search(pattern, ptx) for pattern in (_RELEASE, _TARGET))
    if not release or not target:
        raise BundleError(f"{file.with_suffix('.ptx')}: it is not from nvcc; copy the whole bundle again")
    (nvcc, built_for), driver = ((int(m[1]), int(m[2])) for m in (release, target)), _driver_version()
    gpu = tuple(map(int, _call("GetDeviceAttr", _CUDA, stage.options["gpu"], _COMPUTE_VERSION).split(".")))
    # Machine code runs on later GPUs of its family, and PTX on all later ones. A suffix narrows both.
    in_family = gpu == built_for or (gpu[0] == built_for[0] and gpu > built_for and target[3] != b"a")
    cure = f"""compile with runs_on: '{{"kind": "cuda", "arch": "sm_{gpu[0]}{gpu[1]}"}}'"""
    if gpu < built_for or (target[3] and not in_family):
        raise BundleError(
            f"{stage.place}: it was built for {target[0].split()[1].decode()}, and this GPU is"
            f" sm_{gpu[0]}{gpu[1]}; {cure}"
        )
    if in_family and driver[0] >= nvcc[0] and file.with_suffix(".cubin").is_file():
        return file.with_suffix(".cubin").read_bytes()
    if driver < nvcc:
        cure = cure if driver[0] == nvcc[0] else f"compile with the nvcc of CUDA {driver[0]}"
        raise BundleError(
            f"{stage.place}: its kernels are from the nvcc of CUDA {nvcc[0]}.{nvcc[1]}, and this driver takes"
            f" those of CUDA {driver[0]}.{driver[1]} at most; update the driver, or {cure}"
        )
    return ptx + b"\0"  # the driver reads a C string


def _driver_version() -> tuple[int, int]:
    """The latest CUDA that the driver supports."""
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10
