"""Runs a plan's stages in order, handing each the live tensors that it reads."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from .engines import Chunk, State, open_engine
from .errors import BundleError, WrongResultError
from .manifest import Manifest


class Pipeline:
    """The engines' five calls, over the whole model. One thread may use it at a time."""

    def __init__(self, folder: Path, manifest: Manifest, slots: int = 1) -> None:
        self._manifest = manifest
        stages = {stage.name: stage for stage in manifest.stages}
        max_context = manifest.decoder.max_context if manifest.decoder else 0
        order = next(iter(manifest.phases.values()))
        self.engines = [open_engine(stages[name], folder, slots, max_context) for name in order]

    @property
    def devices(self) -> list[str]:
        return list(dict.fromkeys(engine.stage.device for engine in self.engines))

    def forward(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        live = self._run({f"in.{name}": array for name, array in inputs.items()}, ())
        return {name: live[f"out.{name}"] for name in self._manifest.outputs}

    def step(self, ids: Sequence[int], chunks: Sequence[Chunk]) -> np.ndarray:
        """`ids` are the chunks' tokens end to end.

        Returns one row of logits for each token that they keep.
        """
        assert self._manifest.decoder is not None
        vocabulary = self._manifest.decoder.vocabulary
        if not chunks or len(ids) != sum(chunk.count for chunk in chunks):
            raise BundleError(f"{len(ids)} token ids do not fill the chunks {list(chunks)}")
        if wrong := [token for token in ids if not 0 <= token < vocabulary]:
            raise BundleError(
                f"token id {wrong[0]} is outside the vocabulary; ids run from 0 to {vocabulary - 1}"
            )
        live = self._run({"in.ids": np.array([ids], np.int64)}, chunks)
        logits = live["out.logits"][0]
        if not np.isfinite(logits.max()):
            stages = (engine.stage for engine in self.engines)
            first = next(
                stage for stage in stages if not all(np.isfinite(live[t.name]).all() for t in stage.outputs)
            )
            raise WrongResultError(
                f"{first.place} gave NaN or infinity; run `run.py check`, and try this input in PyTorch"
            )
        return logits

    def fork(self, source: int, target: int) -> None:
        for engine in self.engines:
            engine.fork(source, target)

    def free(self, slot: int) -> None:
        for engine in self.engines:
            engine.free(slot)

    def export_state(self, slot: int) -> State:
        return {key: pair for engine in self.engines for key, pair in engine.export_state(slot).items()}

    def import_state(self, slot: int, state: State, length: int) -> None:
        """The state may come from any bundle of the same model, however it is split."""
        for engine in self.engines:
            engine.import_state(slot, state, length)

    def _run(self, live: dict[str, np.ndarray], chunks: Sequence[Chunk]) -> dict[str, np.ndarray]:
        for engine in self.engines:
            live |= engine.step(live, chunks)
        return live
