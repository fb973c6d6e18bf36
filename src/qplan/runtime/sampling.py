"""Chooses the next token from its logits."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from .errors import BundleError

_BLOCK = 256  # tokens


@dataclass(frozen=True)
class Sampling:
    """Applied in transformers' order: temperature, top-k, top-p."""

    temperature: float = 0.0  # 0: greedy
    top_k: int = 0  # 0: every token
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, valid, wanted in (
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", self.top_k >= 0, "0 or more"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("seed", self.seed is None or self.seed >= 0, "0 or more"),
        ):
            if not valid:
                raise BundleError(f"{name} is {getattr(self, name)}; it must be {wanted}")
        if self.temperature == 0 and (self.top_k > 1 or self.top_p < 1):
            raise BundleError(
                "top_k and top_p do nothing at temperature 0, which is greedy; give a temperature too"
            )

    def weights(self, logits: np.ndarray) -> np.ndarray:
        """For every token, in proportion to its chance. Zeros pad them to whole blocks."""
        padded = np.zeros(-(-len(logits) // _BLOCK) * _BLOCK, np.float32)
        tokens = _largest(logits, self.top_k) if 0 < self.top_k < len(logits) else None
        weights = padded[: len(logits)] if tokens is None else logits[tokens]
        np.subtract(logits if tokens is None else weights, logits.max(), out=weights)
        with np.errstate(over="ignore"):
            weights *= min(max(1 / self.temperature, 1e-30), 1e30)  # within float32
        np.exp(weights, out=weights)
        if self.top_p < 1:
            total = weights.sum(dtype=np.float64)
            # Tokens under this weight cannot add up to the part that is cut, so they need no sorting.
            likely = np.sort(weights[weights >= float((1 - self.top_p) * total / len(weights))])[::-1]
            kept = likely[: likely.cumsum(dtype=np.float64).searchsorted(self.top_p * total) + 1]
            weights *= weights >= kept[-1]
        if tokens is not None:
            padded[tokens] = weights
        return padded


def _largest(logits: np.ndarray, count: int) -> np.ndarray:
    """Their places, with any that tie for the last."""
    bounds = logits
    if count <= _BLOCK <= len(logits):  # the largest of each column bound them, and are far fewer to search
        bounds = logits[: len(logits) // _BLOCK * _BLOCK].reshape(-1, _BLOCK).max(0)
    tokens = np.flatnonzero(logits >= np.partition(bounds, -count)[-count])
    return tokens[logits[tokens] >= np.partition(logits[tokens], -count)[-count]]


class Sampler:
    """Draws one answer's tokens. The noise for each depends only on the seed, the sample and its place."""

    def __init__(self, sampling: Sampling, sample: int = 0) -> None:
        self._sampling, self._sample = sampling, sample
        self._entropy = np.random.SeedSequence(sampling.seed).entropy if sampling.temperature else None

    def choose(self, logits: np.ndarray, index: int) -> int:
        """The largest weight over exponential noise is an exact draw (the Gumbel-max trick).

        Unlike a search of cumulative weights, it mostly draws the same token from similar logits, such as a
        draft model's. Drawing a block and then a token in it takes far less noise than one draw over all.
        """
        if not self._sampling.temperature:
            return int(logits.argmax())
        blocks = self._sampling.weights(logits).reshape(-1, _BLOCK)
        seed = np.random.SeedSequence(self._entropy, spawn_key=(self._sample, index))
        noise = np.random.default_rng(seed).standard_exponential(_BLOCK + len(blocks)) + 1e-300
        block = int((blocks.sum(1) / noise[_BLOCK:]).argmax())
        return block * _BLOCK + int((blocks[block] / noise[:_BLOCK]).argmax())
