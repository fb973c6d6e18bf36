"""ONNX Runtime's CUDA provider. Caches stay in the GPU's memory, and are bound by address."""

from __future__ import annotations

import ctypes
import ctypes.util
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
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

    def clear(self, start: int, stop: int) -> None:
        """Zeroes these positions in each head of a cache, [slots, heads, positions, size]."""
        slots, heads, positions, size = self.shape
        row = size * self.dtype.itemsize
        pitch, width, height = map(ctypes.c_size_t, (positions * row, (stop - start) * row, slots * heads))
        self._wait_for(
            _cuda().cudaMemset2D, ctypes.c_void_p(self.address + start * row), pitch, 0, width, height
        )

    def _copy(self, target: int, source: int) -> None:
        size = ctypes.c_size_t(math.prod(self.shape) * self.dtype.itemsize)
        self._wait_for(
            _cuda().cudaMemcpy, ctypes.c_void_p(target), ctypes.c_void_p(source), size, _BY_ADDRESS
        )

    def _wait_for(self, function: Callable[..., int], *arguments: object) -> None:
        """The session's stream would not wait for this one."""
        cuda = _cuda()
        if status := cuda.cudaSetDevice(self.index) or function(*arguments) or cuda.cudaDeviceSynchronize():
            raise RuntimeError(f"moving the cache's rows failed with CUDA error {status}")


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
        self._taken = {tensor.name for tensor in self._session.get_inputs()}
        self._written = [0] * slots  # from there on, a slot's rows are zero
        self._kept: tuple[slice, Any] | None = None

    def allocate(self, shape: Sequence[int], dtype: DTypeLike) -> Any:
        zeros = np.zeros(shape, dtype)
        value = require("onnxruntime").OrtValue.ortvalue_from_numpy(zeros, _DEVICE, self._index)
        return _Rows(value, self._index, value.data_ptr(), zeros.shape, zeros.dtype)

    def call(self, inputs: Arrays, held: Mapping[str, Any] = NONE, into: Mapping[str, Any] = NONE) -> Arrays:
        on_gpu = {name: item for name, item in held.items() if isinstance(item, _Rows)}
        on_host = {name: item for name, item in {**inputs, **held}.items() if name not in on_gpu}
        return self._invoke(self._binding(on_gpu, into), on_host, into)

    def _binding(self, held: Mapping[str, _Rows], into: Mapping[str, _Rows]) -> Any:
        """Of all that stays on the GPU. The other outputs come first in it."""
        binding = self._session.io_binding()
        for name in self._taken & held.keys():
            binding.bind_input(name, *held[name].binding)
        for name in (name for name in self._outputs if name not in into):
            binding.bind_output(name)
        for name, rows in into.items():
            binding.bind_output(name, *rows.binding)
        return binding

    def _invoke(self, binding: Any, inputs: Arrays, into: Collection[str] = ()) -> Arrays:
        # Binding copies an input to the GPU there and then, and an output keeps the shape of its last pass.
        for name in self._taken & inputs.keys():
            binding.bind_cpu_input(name, np.asarray(inputs[name], order="C"))
        names = [name for name in self._outputs if name not in into]
        for name in names:
            binding.bind_output(name)
        self._session.run_with_iobinding(binding)
        return {name: value.numpy().copy() for name, value in zip(names, binding.get_outputs(), strict=False)}

    def _run(self, inputs: Arrays, chunks: Sequence[Chunk]) -> Arrays:
        if not self._caches:
            return self.call(inputs)
        for chunk in chunks:
            self._discard(chunk.slot, chunk.end)
        last = np.array([chunk.end - 1 for chunk in chunks], np.int32)
        given = {**inputs, "last_positions": last, "longest": np.array(last.max() + 1, np.int32)}
        return self._invoke(self._caches_bound(slice(chunks[0].slot, chunks[-1].slot + 1)), given)

    def _caches_bound(self, slots: slice) -> Any:
        """Decoding repeats its slots, and binding every cache anew would take as long as its kernels do."""
        if self._kept is None or self._kept[0] != slots:
            rows = {
                f"{index}.{part}": buffer[slots]
                for index, pair in enumerate(self._caches)
                for part, buffer in zip(("key", "value"), pair, strict=True)
            }
            sides = ({f"{side}.{name}": item for name, item in rows.items()} for side in ("past", "present"))
            self._kept = slots, self._binding(*sides)
        return self._kept[1]

    def _discard(self, slot: int, start: int) -> None:
        """Zeroes the rows from `start` on. Attention reads whole tiles, and no mask stops a NaN in one.

        One request that overflowed fp16 would otherwise spoil every later one in its slot.
        """
        if start < self._written[slot]:
            for buffer in (buffer for pair in self._caches for buffer in pair):
                buffer[slot : slot + 1].clear(start, self._written[slot])
        self._written[slot] = start

    def _copy(self, source: int, target: int, rows: Sequence[range]) -> None:
        self._written[target] = self._written[source]
        for pair in self._caches:
            for buffer in pair:
                buffer[target : target + 1] = buffer[source : source + 1]

    def _write(self, slot: int, rows: Sequence[range], parts: Sequence[Parts]) -> None:
        self._written[slot] = rows[0].stop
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
