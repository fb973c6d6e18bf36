"""Chooses the next token from its logits."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

import numpy as np

from ..sampling_params import BLOCK, Sampling


class Sampler:
    """Draws one sequence's tokens. The noise for each depends only on the seed, the sample and its place."""

    def __init__(self, sampling: Sampling, sample: int = 0) -> None:
        self._sampling, self._sample = sampling, sample
        self._entropy = np.random.SeedSequence(sampling.seed).entropy if sampling.temperature else None

    @property
    def seeded(self) -> tuple[Sampling, int]:
        """The arguments of a sampler that draws just as this one, even if it was given no seed."""
        return replace(self._sampling, seed=cast(int | None, self._entropy)), self._sample

    def choose(self, logits: np.ndarray, index: int) -> int:
        """The largest weight over exponential noise is an exact draw (the Gumbel-max trick).

        Unlike a search of cumulative weights, it mostly draws the same token from similar logits, such as a
        draft model's. Drawing a block and then a token in it takes far less noise than one draw over all.
        """
        if not self._sampling.temperature:
            return int(logits.argmax())
        blocks = self._sampling.weights(logits).reshape(-1, BLOCK)
        seed = np.random.SeedSequence(self._entropy, spawn_key=(self._sample, index))
        noise = np.random.default_rng(seed).standard_exponential(BLOCK + len(blocks)) + 1e-300
        block = int((blocks.sum(1) / noise[BLOCK:]).argmax())
        return block * BLOCK + int((blocks[block] / noise[:BLOCK]).argmax())
