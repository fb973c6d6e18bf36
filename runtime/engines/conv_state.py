"""Holds what a stage's causal convolutions have read, around whichever engine runs the stage.

Every token's row is kept, and not only the last few, so that a sequence can be rewound to any position.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..format.manifest import StageEntry, Tensor
from .base import Arrays, Chunk, Engine, reserve
from .pages import release
from .plain import dynamic_axes, joined, pieces


class ConvStateEngine(Engine):
    """As state, a row's first half stands where a key would, and its second half where a value would."""

    def __init__(
        self, stage: StageEntry, load: Callable[[StageEntry], Engine], slots: int, max_context: int
    ) -> None:
        super().__init__(stage, slots, max_context)
        self._histories = [cache for cache in stage.caches if cache.lags]
        inputs, outputs = [*stage.inputs], [*stage.outputs]
        for index, cache in enumerate(self._histories):
            leading = (1, "tokens", len(cache.lags))
            inputs.append(Tensor(f"history.{index}.past", "float32", (*leading, cache.width)))
            inputs.append(Tensor(f"history.{index}.inside", "int64", (*leading, 1)))
            outputs.append(Tensor(f"history.{index}.new", "float32", (1, "tokens", cache.width)))
        attentions = [cache for cache in stage.caches if not cache.lags]
        self._inner = load(dataclasses.replace(stage, inputs=inputs, outputs=outputs, caches=attentions))
        self._rows = {c.key: reserve((slots, max_context, 2 * c.head_size)) for c in self._histories}

    def step(self, inputs: Mapping[str, np.ndarray], chunks: Sequence[Chunk] = ()) -> Arrays:
        self._check(chunks)
        most = self._inner.most_tokens
        if most is None or all(chunk.count <= most for chunk in chunks):
            return self._run(dict(inputs), chunks)
        # The engine would part these chunks itself, and a piece needs the rows of the one before.
        axes, results = dynamic_axes(self.stage.inputs), []
        for start, piece in pieces(chunks, most):
            span = range(start, start + piece.count)
            own = {name: inputs[name].take(span, axis) for name, axis in axes.items() if name in inputs}
            results.append(self._run(own, [dataclasses.replace(piece, keep=piece.keep or 1)]))
            if not piece.keep:
                results[-1].pop("out.logits", None)
        return joined(results, self.stage.outputs)

    def remember(self, slot: int, results: Mapping[str, np.ndarray]) -> None:
        self._inner.remember(slot, results)

    def free(self, slot: int) -> None:
        super().free(slot)
        self._inner.free(slot)
        release(self._rows.values(), slot)

    def _run(self, inputs: Arrays, chunks: Sequence[Chunk]) -> Arrays:
        slots, starts, positions = np.array(
            [(chunk.slot, chunk.position, at) for chunk in chunks for at in range(chunk.position, chunk.end)]
        ).T
        for index, cache in enumerate(self._histories):
            wanted = positions[:, None] - cache.lags
            inside = wanted >= starts[:, None]
            tokens, lags = np.nonzero(~inside & (wanted >= 0))
            past = inputs[f"history.{index}.past"] = np.zeros((1, *wanted.shape, cache.width), np.float32)
            past[0, tokens, lags] = self._rows[cache.key][slots[tokens], wanted[tokens, lags], : cache.width]
            inputs[f"history.{index}.inside"] = inside[None, ..., None].astype(np.int64)
        outputs = dict(self._inner.step(inputs, chunks))
        for index, cache in enumerate(self._histories):
            self._rows[cache.key][slots, positions, : cache.width] = outputs.pop(f"history.{index}.new")[0]
        for chunk in chunks:
            self.lengths[chunk.slot] = chunk.end
        return outputs

    def _read(self, slot: int, length: int) -> list[tuple[np.ndarray, np.ndarray]]:
        state = self._inner.export_state(slot)
        for key, rows in self._rows.items():
            first, second = np.split(rows[slot, None, :length], 2, 2)
            state[key] = first.copy(), second.copy()
        return [state[cache.key] for cache in self.stage.caches]

    def _write(self, slot: int, parts: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
        state, length = (
            dict(zip((c.key for c in self.stage.caches), parts, strict=True)),
            parts[0][0].shape[1],
        )
        self._inner.import_state(slot, state, length)
        for key, rows in self._rows.items():
            rows[slot, :length] = np.concatenate(state[key], 2)[0]

    def _copy(self, source: int, target: int, length: int) -> None:
        self._inner.fork(source, target)
        for rows in self._rows.values():
            rows[target, :length] = rows[source, :length]
