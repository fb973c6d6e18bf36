"""Chooses the next token from its logits."""

import math
from dataclasses import dataclass

import numpy as np

from .errors import BundleError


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

    def choose(self, logits: np.ndarray, random: np.random.Generator) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        tokens, weights = self.candidates(logits)
        totals = weights.cumsum()
        return int(
            tokens[totals.searchsorted(random.random() * totals[-1], side="right").clip(max=len(tokens) - 1)]
        )

    def candidates(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that may be drawn, and weights in proportion to their chances."""
        limited = 0 < self.top_k < len(logits)
        tokens = np.argpartition(logits, -self.top_k)[-self.top_k :] if limited else np.arange(len(logits))
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - logits.max()) / self.temperature)
        if self.top_p == 1:
            return tokens, weights
        total = weights.sum()
        # Tokens under this weight cannot add up to the part that is cut, so they need no sorting.
        likely = np.flatnonzero(weights >= (1 - self.top_p) * total / len(weights))
        order = likely[np.argsort(-weights[likely], kind="stable")]
        kept = order[: weights[order].cumsum().searchsorted(self.top_p * total) + 1]
        return tokens[kept], weights[kept]
