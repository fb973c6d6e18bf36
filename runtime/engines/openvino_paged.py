"""OpenVINO, with a stateful model turned into paged attention as it loads, as OpenVINO GenAI does.

The cache is then a buffer of ours, so a rewind costs nothing and sequences of any lengths share a pass. The
paged kernel also skips the masked half of a prefill, which the stateful one computes.
"""

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import BundleError, require
from ..format.manifest import StageEntry
from .base import Arrays, Chunk, Engine, Parts, positions_of, reserve, single_tokens_together
from .openvino_compiled import Compiled
from .pages import WindowPages, release

_WINDOW_PORT = 10  # of PagedAttentionExtension
_HEADER = 8  # an 8-bit row starts with its scale and its zero point, each a float32
_ROWS = {"f32": (np.float32, 0), "f16": (np.float16, 0), "u8": (np.uint8, _HEADER)}


class PagedEngine(Engine):
    """A slot owns a fixed run of blocks, in caches shaped [blocks, kv_heads, block size, head size]."""

    def __init__(self, stage: StageEntry, file: Path, slots: int, max_context: int) -> None:
        super().__init__(stage, slots, max_context)
        model = require("openvino").Core().read_model(file)
        names = _page(model, stage)
        # Not cached: OpenVINO 2026.5 exports paged attention without its head sizes, and cannot import it.
        self._model = Compiled(stage, model)
        self._request = self._model.request()
        self._block = self._model.model.input(names[0][0]).get_partial_shape()[2].get_length()
        self._blocks = -(-max_context // self._block)
        self._caches = []
        dtype, header = _ROWS[stage.options["properties"]["KV_CACHE_PRECISION"]]
        for cache, size, pair in zip(stage.kv_caches, stage.options["stored_head_sizes"], names, strict=True):
            shape = (cache.kv_heads, self._block, header + size)
            self._caches.append([reserve((slots, self._blocks, *shape), dtype) for _ in pair])
            for name, buffer in zip(pair, self._caches[-1], strict=True):
                self._request.share(name, buffer.reshape(-1, *shape))
        runs = [[buffer[:, None] for buffer in pair] for pair in self._caches]
        self._pages = WindowPages(stage.kv_caches, runs, self._block)

    def free(self, slot: int) -> None:
        super().free(slot)
        release((buffer for pair in self._caches for buffer in pair), slot)

    def _passes(self, chunks: Sequence[Chunk]) -> list[Sequence[Chunk]]:
        return single_tokens_together(chunks) if self._states else [chunks]

    def _run(self, inputs: Arrays, chunks: Sequence[Chunk]) -> Arrays:
        self._pages.slide(chunks)
        blocks = [
            range(chunk.slot * self._blocks, chunk.slot * self._blocks + -(-chunk.end // self._block))
            for chunk in chunks
        ]
        layout = {
            "past_lens": [chunk.position for chunk in chunks],
            "subsequence_begins": [0, *accumulate(chunk.count for chunk in chunks)],
            "block_indices": [block for run in blocks for block in run],
            "block_indices_begins": [0, *accumulate(map(len, blocks))],
            "max_context_len": max(chunk.end for chunk in chunks),
        }
        feeds = {
            **inputs,
            "input_ids": positions_of(chunks)[0],
            **{k: np.array(v, np.int32) for k, v in layout.items()},
        }
        return self._request.infer(feeds, self._states, [chunk.slot for chunk in chunks])

    def _places(self, rows: range) -> tuple[Any, ...]:
        blocks, offsets = np.divmod(np.arange(rows.start, rows.stop), self._block)
        return blocks, slice(None), offsets

    def _read(self, slot: int, rows: Sequence[range]) -> list[Parts]:
        return [
            [_widened(each[slot][self._places(own)]).swapaxes(0, 1)[..., : spec.head_size] for each in pair]
            for spec, own, pair in zip(self.stage.kv_caches, rows, self._caches, strict=True)
        ]

    def _write(self, slot: int, rows: Sequence[range], parts: Sequence[Parts]) -> None:
        self._pages.restart(slot, rows)
        for buffers, own, pair in zip(self._caches, rows, parts, strict=True):
            for buffer, part in zip(buffers, pair, strict=True):
                stored = _as_bytes(part, buffer.shape[-1]) if buffer.dtype == np.uint8 else part
                buffer[slot][self._places(own)] = stored.swapaxes(0, 1)

    def _copy(self, source: int, target: int, rows: Sequence[range]) -> None:
        self._pages.restart(target, rows)
        for pair, own in zip(self._caches, rows, strict=True):
            used = slice(own.start // self._block, -(-own.stop // self._block))
            for buffer in pair:
                buffer[target, used] = buffer[source, used]


def _widened(rows: np.ndarray) -> np.ndarray:
    if rows.dtype != np.uint8:
        return rows.astype(np.float32, copy=False)
    scale, zero = np.split(np.ascontiguousarray(rows[..., :_HEADER]).view(np.float32), 2, -1)
    return (rows[..., _HEADER:] - zero) * scale


def _as_bytes(rows: np.ndarray, width: int) -> np.ndarray:
    rows = np.pad(rows, ((0, 0), (0, 0), (0, width - _HEADER - rows.shape[-1])))
    low, high = rows.min(-1, keepdims=True), rows.max(-1, keepdims=True)
    scale = np.where(high > low, (high - low) / 255, 1)
    header = np.ascontiguousarray(np.concatenate([scale, -low / scale], -1), np.float32)
    values = np.nan_to_num(np.rint((rows - low) / scale)).astype(np.uint8)  # a NaN lives on in the header
    return np.concatenate([header.view(np.uint8), values], -1)


def _page(model: Any, stage: StageEntry) -> list[list[str]]:
    """Rewrites the model, and returns the names of each cache's key and value inputs."""
    require("openvino._offline_transformations").paged_attention_transformation(model)
    nodes = [node for node in model.get_ordered_ops() if node.get_type_name() == "PagedAttentionExtension"]
    if len(nodes) != len(stage.kv_caches):
        raise BundleError(
            f"{stage.place}: this OpenVINO cannot page its cache; run: pip install -r requirements.txt"
        )
    constant = require("openvino.opset13").constant
    # Each attention feeds the next, so they are in order.
    for node, cache in zip(nodes, stage.kv_caches, strict=True):
        node.input(_WINDOW_PORT).replace_source_output(constant(cache.window or 0, np.int32).output(0))
    for parameter in model.get_parameters():
        if not parameter.output(0).get_target_inputs():
            model.remove_parameter(parameter)
    return [[node.input_value(port).get_any_name() for port in (3, 4)] for node in nodes]
