"""The generation config of an encoder-decoder, which may force tokens as transformers does."""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from ..format.manifest import DecoderEntry, EncoderEntry
from .settings import GenerationSettings


@dataclasses.dataclass(frozen=True)
class ForcedTokens(GenerationSettings):
    """It sets the first token, and the last one that the request's limit allows."""

    first_id: int | None = None
    last_id: int | None = None

    @staticmethod
    def beside(decoder: DecoderEntry, encoder: EncoderEntry) -> "ForcedTokens":
        usual = dataclasses.asdict(GenerationSettings.of(decoder))
        return ForcedTokens(**usual, first_id=encoder.forced_first_id, last_id=encoder.forced_last_id)

    def adjust(
        self,
        logits: np.ndarray,
        prompt: Sequence[int],
        new: Sequence[int],
        eos_ids: Collection[int],
        limit: int = 0,
    ) -> np.ndarray:
        first = self.first_id if len(prompt) == 1 else None
        forced = None if new else first
        if self.last_id is not None and eos_ids and len(new) == limit - 1:
            forced = self.last_id
        if forced is not None:
            return np.where(np.arange(len(logits)) == forced, np.float32(0), np.float32(-np.inf))
        scores = super().adjust(logits, prompt, new, eos_ids)
        if first is not None and len(new) == 1:  # the model's own first choice is then the second token
            return np.where(np.isin(np.arange(len(scores)), self.begin_suppress_tokens), -np.inf, scores)
        return scores
