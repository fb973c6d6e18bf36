"""How a sequence chooses its tokens, as plain values that can go to the host of the model's head."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from .errors import BundleError

BLOCK = 256  # tokens
Natural = Annotated[int, range(2**31)]


@dataclass(frozen=True)
class Sampling:
    """Applied in transformers' order: temperature, top-k, top-p, min-p. None leaves a cut to the model."""

    temperature: float = 0.0  # 0: greedy
    top_k: int | None = None  # 0: every token
    top_p: float | None = None  # 1: every token
    seed: int | None = None
    min_p: float | None = None  # 0: every token

    def __post_init__(self) -> None:
        top_k, top_p = self._cuts
        for name, valid, wanted in (
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", top_k >= 0, "0 or more"),
            ("top_p", 0 < top_p <= 1, "above 0 and at most 1"),
            ("min_p", 0 <= (self.min_p or 0) <= 1, "from 0 to 1"),
            ("seed", self.seed is None or self.seed >= 0, "0 or more"),
        ):
            if not valid:
                raise BundleError(f"{name} is {getattr(self, name)}; it must be {wanted}")
        if self.temperature == 0 and (top_k > 1 or top_p < 1):
            raise BundleError(
                "top_k and top_p do nothing at temperature 0, which is greedy; give a temperature too"
            )

    @property
    def _cuts(self) -> tuple[int, float]:
        return self.top_k or 0, 1.0 if self.top_p is None else self.top_p

    def weights(self, logits: np.ndarray) -> np.ndarray:
        """For every token, in proportion to its chance. Zeros pad them to whole blocks."""
        top_k, top_p = self._cuts
        padded = np.zeros(-(-len(logits) // BLOCK) * BLOCK, np.float32)
        tokens = _largest(logits, top_k) if 0 < top_k < len(logits) else None
        weights = padded[: len(logits)] if tokens is None else logits[tokens]
        np.subtract(logits if tokens is None else weights, logits.max(), out=weights)
        with np.errstate(over="ignore"):
            weights *= min(max(1 / self.temperature, 1e-30), 1e30)  # within float32
        np.exp(weights, out=weights)
        if top_p < 1:
            total = weights.sum(dtype=np.float64)
            # Tokens under this weight cannot add up to the part that is cut, so they need no sorting.
            likely = np.sort(weights[weights >= float((1 - top_p) * total / len(weights))])[::-1]
            kept = likely[: likely.cumsum(dtype=np.float64).searchsorted(top_p * total) + 1]
            weights *= weights >= kept[-1]
        if self.min_p:
            weights *= weights >= self.min_p  # the largest is 1
        if tokens is not None:
            padded[tokens] = weights
        return padded


def _largest(logits: np.ndarray, count: int) -> np.ndarray:
    """Their places, with any that tie for the last."""
    bounds = logits
    if count <= BLOCK <= len(logits):  # the largest of each column bound them, and are far fewer to search
        bounds = logits[: len(logits) // BLOCK * BLOCK].reshape(-1, BLOCK).max(0)
    tokens = np.flatnonzero(logits >= np.partition(bounds, -count)[-count])
    return tokens[logits[tokens] >= np.partition(logits[tokens], -count)[-count]]


@dataclass(frozen=True)
class SamplingParams:
    """All that is needed to choose a sequence's tokens elsewhere. It is the same for each of them."""

    sampling: Sampling  # with its seed
    sample: Natural  # its number among the samples of that seed
    prompt_tokens: Natural
    logprobs: Natural | None
    eos_ids: tuple[int, ...]
    max_new_tokens: Natural = 0
    generation_config: bool = False  # whether the model's own changes the scores


# For each chunk of a step, its sequence's parameters, or None if nothing reads its rows. A head on another
# host then chooses the tokens itself, and sends them in place of logits. None for the whole step: logits.
ChunkSampling = Sequence[SamplingParams | None] | None
