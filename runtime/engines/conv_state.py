"""Holds the state of a stage's causal convolutions, around whichever engine runs the stage."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..format.manifest import StageEntry, Tensor
from ..format.state import ConvState
from .base import Arrays, Chunk, Engine, Parts, State, reserve
from .pages import release
from .plain import dynamic_axes, joined, pieces


class ConvStateEngine(Engine):
    """Each convolution's latest inputs lie in a ring, by position."""

    wraps = True

    def __init__(
        self, stage: StageEntry, load: Callable[[StageEntry], Engine], slots: int, max_context: int
    ) -> None:
        super().__init__(stage, slots, max_context)
        self._stored = self._convolutions = [spec for spec in stage.caches if isinstance(spec, ConvState)]
        inputs, outputs = [*stage.inputs], [*stage.outputs]
        for index, spec in enumerate(self._convolutions):
            leading = (1, "tokens", len(spec.lags))
            inputs.append(Tensor(f"history.{index}.past", "float32", (*leading, spec.width)))
            inputs.append(Tensor(f"history.{index}.inside", "int64", (*leading, 1)))
            outputs.append(Tensor(f"history.{index}.new", "float32", (1, "tokens", spec.width)))
        others = [spec for spec in stage.caches if spec not in self._convolutions]
        self.inner = load(dataclasses.replace(stage, inputs=inputs, outputs=outputs, caches=others))
        self._rings = [reserve((slots, spec.most_rows, spec.width)) for spec in self._convolutions]

    def step(self, inputs: Mapping[str, np.ndarray], chunks: Sequence[Chunk] = ()) -> Arrays:
        self._check(chunks)
        most = self.inner.most_tokens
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

    def fork(self, source: int, target: int) -> None:
        super().fork(source, target)
        self.inner.fork(source, target)

    def free(self, slot: int) -> None:
        super().free(slot)
        self.inner.free(slot)
        release(self._rings, slot)

    def export_state(self, slot: int) -> State:
        return self.inner.export_state(slot) | super().export_state(slot)

    def import_state(self, slot: int, state: Mapping[str, np.ndarray], length: int) -> None:
        super().import_state(slot, state, length)
        try:
            self.inner.import_state(slot, state, length)
        except BaseException:  # half of the slot is now another sequence's
            self.free(slot)
            raise

    def _run(self, inputs: Arrays, chunks: Sequence[Chunk]) -> Arrays:
        slots, starts, ends, positions = np.array(
            [(c.slot, c.position, c.end, at) for c in chunks for at in range(c.position, c.end)]
        ).T
        for index, (spec, ring) in enumerate(zip(self._convolutions, self._rings, strict=True)):
            wanted = positions[:, None] - spec.lags
            inside = wanted >= starts[:, None]
            tokens, lags = np.nonzero(~inside & (wanted >= 0))
            past = inputs[f"history.{index}.past"] = np.zeros((1, *wanted.shape, spec.width), np.float32)
            past[0, tokens, lags] = ring[slots[tokens], wanted[tokens, lags] % ring.shape[1]]
            inputs[f"history.{index}.inside"] = inside[None, ..., None].astype(np.int64)
        outputs = dict(self.inner.step(inputs, chunks))
        for index, ring in enumerate(self._rings):
            kept = positions >= ends - ring.shape[1]  # a long chunk goes round the ring
            ring[slots[kept], positions[kept] % ring.shape[1]] = outputs.pop(f"history.{index}.new")[0, kept]
        self._note_limits(chunks)
        for chunk in chunks:
            self.lengths[chunk.slot] = chunk.end
        return outputs

    def _read(self, slot: int, rows: Sequence[range]) -> list[Parts]:
        return [[ring[slot].take(own, 0, mode="wrap")] for ring, own in zip(self._rings, rows, strict=True)]

    def _write(self, slot: int, rows: Sequence[range], parts: Sequence[Parts]) -> None:
        for ring, own, (part,) in zip(self._rings, rows, parts, strict=True):
            ring[slot, np.arange(own.start, own.stop) % ring.shape[1]] = part
