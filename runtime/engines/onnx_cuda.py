"""ONNX Runtime's CUDA provider. Caches stay in the GPU's memory, and are bound by address."""

from __future__ import annotations

import ctypes
import ctypes.util
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..errors import BundleError, require
from ..format.manifest import StageEntry
from .base import NONE, Arrays, Chunk, Parts
from .onnx_runtime import OnnxEngine

_DEVICE = "cuda"
_BY_ADDRESS = 4  # cudaMemcpyDefault: the addresses say which way a copy goes


@dataclass(frozen=True)
class _Rows:
    """A run of a tensor's first axis, on the GPU. ONNX Runtime can copy only whole tensors."""

    owner: Any
    index: int  # of the GPU
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def binding(self) -> tuple[Any, ...]:
        return _DEVICE, self.index, self.dtype, self.shape, self.address

    def __getitem__(self, rows: slice) -> _Rows:
        start, stop, _ = rows.indices(self.shape[0])
        offset = start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return replace(self, address=self.address + offset, shape=(stop - start, *self.shape[1:]))

    def __setitem__(self, rows: slice, source: _Rows | np.ndarray) -> None:
        target = self[rows]
        assert source.shape == target.shape
        if isinstance(source, _Rows):
            target._copy(target.address, source.address)
        else:
            host = np.ascontiguousarray(source, self.dtype)
            target._copy(target.address, host.ctypes.data)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        host = np.empty(self.shape, self.dtype)
        self._copy(host.ctypes.data, self.address)
        return host

    def _copy(self, target: int, source: int) -> None:
        cuda, size = _cuda(), ctypes.c_size_t(math.prod(self.shape) * self.dtype.itemsize)
        # The session's stream does not wait for this one.
        status = (
            cuda.cudaSetDevice(self.index)
            or cuda.cudaMemcpy(ctypes.c_void_p(target), ctypes.c_void_p(source), size, _BY_ADDRESS)
            or cuda.cudaDeviceSynchronize()
        )
        if status:
            raise RuntimeError(f"copying the cache failed with CUDA error {status}")


class CudaEngine(OnnxEngine):
    def __init__(self, stage: StageEntry, file: Path, slots: int, max_context: int) -> None:
        self._index = int(stage.runs_on.partition(":")[2] or 0)
        try:
            super().__init__(stage, file, slots, max_context)
        except Exception as error:  # it has exception types of its own
            if "expr=cudaSetDevice" not in str(error):
                raise
            raise BundleError(
                f"{stage.place}: CUDA finds no GPU {self._index} here;"
                " check nvidia-smi and CUDA_VISIBLE_DEVICES, or compile for a CPU"
            ) from error

    def allocate(self, shape: Sequence[int], dtype: DTypeLike) -> Any:
        zeros = np.zeros(shape, dtype)
        value = require("onnxruntime").OrtValue.ortvalue_from_numpy(zeros, _DEVICE, self._index)
        return _Rows(value, self._index, value.data_ptr(), zeros.shape, zeros.dtype)

    def call(self, inputs: Arrays, held: Mapping[str, Any] = NONE, into: Mapping[str, Any] = NONE) -> Arrays:
        # Binding copies an input to the GPU there and then, so no binding can be kept for the next pass.
        binding = self._session.io_binding()
        given = {**inputs, **held}
        for name in (tensor.name for tensor in self._session.get_inputs()):
            if isinstance(item := given[name], _Rows):
                binding.bind_input(name, *item.binding)
            else:
                binding.bind_cpu_input(name, np.asarray(item, order="C"))
        names = [name for name in self._outputs if name not in into]
        for name in names:
            binding.bind_output(name)
        for name, rows in into.items():
            binding.bind_output(name, *rows.binding)
        self._session.run_with_iobinding(binding)
        return {name: value.numpy().copy() for name, value in zip(names, binding.get_outputs(), strict=False)}

    def _run(self, inputs: Arrays, chunks: Sequence[Chunk]) -> Arrays:
        if not self._caches:
            return self.call(inputs)
        last, first = np.array([chunk.end - 1 for chunk in chunks], np.int32), chunks[0].slot
        rows = {
            f"{index}.{part}": buffer[first : first + len(chunks)]
            for index, pair in enumerate(self._caches)
            for part, buffer in zip(("key", "value"), pair, strict=True)
        }
        return self.call(
            {**inputs, "last_positions": last, "longest": np.array(last.max() + 1, np.int32)},
            *({f"{side}.{name}": item for name, item in rows.items()} for side in ("past", "present")),
        )

    def _copy(self, source: int, target: int, rows: Sequence[range]) -> None:
        for pair in self._caches:
            for buffer in pair:
                buffer[target : target + 1] = buffer[source : source + 1]

    def _write(self, slot: int, rows: Sequence[range], parts: Sequence[Parts]) -> None:
        for buffers, own, pair in zip(self._caches, rows, parts, strict=True):
            for buffer, part in zip(buffers, pair, strict=True):
                whole = np.zeros((1, *buffer.shape[1:]), buffer.dtype)
                whole[0, :, own.start : own.stop, : part.shape[2]] = part
                buffer[slot : slot + 1] = whole


@functools.cache
def _cuda() -> Any:
    """The copy that the provider has loaded."""
    major = require("onnxruntime").cuda_version.partition(".")[0]  # a build for a Jetson may state none
    return ctypes.CDLL(f"libcudart.so.{major}" if major else ctypes.util.find_library("cudart"))
