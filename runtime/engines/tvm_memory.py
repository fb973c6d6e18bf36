"""What a TVM stage on a CPU keeps in memory: its mapped weights, and caches in its kernels' layout."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ..cpus import usable_cpus
from ..format.manifest import StageEntry
from ..format.state import RowState, WindowCache, ring_row
from .base import Arrays, Chunk, Engine, Parts, reserve
from .pages import release
from .spaced import map_apart

_QUANT_MAX = {"int8": 127, "int16": 8191}  # of a cache, as the kernels were built


class TvmMemory(Engine):
    """A subclass runs the library over `_resident`: each cache's buffers, the states and the weights."""

    def __init__(self, stage: StageEntry, file: Path, slots: int, max_context: int) -> None:
        super().__init__(stage, slots, max_context)
        self._threads = stage.threads or usable_cpus()
        self._caches = [
            [reserve((slots, *shape), dtype) for dtype, shape in buffers]
            for buffers in stage.options["caches"]
        ]
        listed = [
            (file.parent / item["file"], item["dtype"], item["shape"]) for item in stage.options["weights"]
        ]
        files = map_apart(
            {path: np.dtype(dtype).itemsize * math.prod(shape) for path, dtype, shape in listed}
        )
        weights = [files[path].view(dtype).reshape(shape) for path, dtype, shape in listed]
        self._resident = [
            *(buffer for buffers in self._caches for buffer in buffers),
            *self._states,
            *weights,
        ]

    def free(self, slot: int) -> None:
        super().free(slot)
        release((buffer for buffers in self._caches for buffer in buffers), slot)

    def _arguments(self, inputs: Arrays, chunks: Sequence[Chunk]) -> list[np.ndarray]:
        """The inputs, and then the slot of each token."""
        arrays = list(inputs.values())
        if self._caches or self._states:
            arrays.append(np.array([[chunk.slot for chunk in chunks for _ in range(chunk.count)]], np.int64))
        return arrays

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
