"""OpenVINO, running a model as it was emitted. Each slot is an infer request with its own state.

Setting state copies all of it, so a rewind only masks the discarded rows, until they are too many.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import require
from ..format.manifest import StageEntry
from .base import NONE, Arrays, Chunk, Engine, Parts, from_zero, positions_of, single_tokens_together
from .openvino_cache import cache_folder
from .openvino_compiled import Compiled, InferRequest

_MOST_DISCARDED = 128  # rows; they cost memory and time as if they were context
_DISCARDED = np.iinfo(np.int64).max  # as a position: later than any token that could look at it
_BEAMS = np.zeros(1, np.int32)


class OpenVinoEngine(Engine):
    def __init__(self, stage: StageEntry, file: Path, slots: int, max_context: int) -> None:
        super().__init__(stage, slots, max_context)
        self._ov = require("openvino")
        model = self._graph_in(file) if "graph" in stage.options else str(file)
        self._model = Compiled(stage, model, cache_folder(file))
        self._requests: dict[int, InferRequest] = {}
        self._positions = [np.zeros(0, np.int64)] * slots  # of each row of a slot's state
        self._windows = {cache.window or 0 for cache in stage.kv_caches}

    def _graph_in(self, file: Path) -> Any:
        """One of several that stand side by side."""
        whole = self._ov.Core().read_model(file)
        parameters, results = (slice(*span) for span in self.stage.options["graph"])
        return self._ov.Model(whole.get_results()[results], whole.get_parameters()[parameters])

    def call(self, inputs: Arrays, held: Mapping[str, Any] = NONE, into: Mapping[str, Any] = NONE) -> Arrays:
        request = self._request(0)
        for name, array in held.items():
            request.share(name, array)
        outputs = request.infer(inputs)
        for name, rows in into.items():
            rows[:] = outputs.pop(name)
        return outputs

    def free(self, slot: int) -> None:
        super().free(slot)
        self._requests.pop(slot, None)

    def _passes(self, chunks: Sequence[Chunk]) -> list[Sequence[Chunk]]:
        return [[chunk] for chunk in chunks] if self._stored else single_tokens_together(chunks)

    def _run(self, inputs: Arrays, chunks: Sequence[Chunk]) -> Arrays:
        slot = 0
        if self._stored:
            slot = chunks[0].slot
            inputs = {
                **inputs,
                "input_ids": positions_of(chunks),
                "beam_idx": _BEAMS,
                **self._masks(chunks[0]),
            }
        return self._request(slot).infer(inputs, self._states, [chunk.slot for chunk in chunks])

    def _masks(self, chunk: Chunk) -> Arrays:
        """Discards the slot's rows from the chunk's position on, and notes those that the chunk adds."""
        slot, held = chunk.slot, self._positions[chunk.slot]
        if chunk.position == 0:
            self._request(slot).raw.reset_state()
            self._positions[slot] = held[:0]
        elif len(held) - chunk.position > _MOST_DISCARDED:
            kept = [range(chunk.position)] * len(self._stored)
            self._write(slot, kept, self._read(slot, kept))
        held = self._positions[slot]
        new = np.arange(chunk.position, chunk.end)
        rows = self._positions[slot] = np.concatenate(
            [np.where(held < chunk.position, held, _DISCARDED), new]
        )
        masks = {}
        for window in self._windows:
            seen = rows <= new[:, None]
            if window:
                seen &= rows > new[:, None] - window
            masks[f"mask.{window}"] = np.where(seen, np.float32(0), np.float32(-np.inf))[None, None]
        return masks

    def _request(self, slot: int) -> InferRequest:
        if slot not in self._requests:
            self._requests[slot] = self._model.request()
        return self._requests[slot]

    def _variables(self, slot: int) -> list[tuple[Any, Any]]:
        named = {variable.name: variable for variable in self._request(slot).raw.query_state()}
        return [(named[f"cache.{i}.key"], named[f"cache.{i}.value"]) for i in range(len(self._stored))]

    def _read(self, slot: int, rows: Sequence[range]) -> list[Parts]:
        places = np.flatnonzero(self._positions[slot] < rows[0].stop)  # of each position
        return [
            [variable.state.data[0][:, places[own.start :]] for variable in pair]
            for pair, own in zip(self._variables(slot), rows, strict=True)
        ]

    def _write(self, slot: int, rows: Sequence[range], parts: Sequence[Parts]) -> None:
        for variables, own, pair in zip(self._variables(slot), rows, parts, strict=True):
            for variable, part in zip(variables, pair, strict=True):
                variable.state = self._ov.Tensor(np.ascontiguousarray(from_zero(part, own)[None]))
        self._positions[slot] = np.arange(rows[0].stop)
