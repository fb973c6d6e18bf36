"""A prompt that is prefilled once for all the samples of its request."""

from dataclasses import dataclass

import numpy as np

from ..sampling_params import ChunkSampling
from .sequence import Choice, OpenToken, TokenSequence, sampling_of


@dataclass(eq=False)
class SharedPrompt:
    ids: list[int]
    open_token: OpenToken | None = None  # until it is filled
    logits: np.ndarray | None = None  # of its last token
    samples: int = 0

    def sampling(self, sequence: TokenSequence) -> ChunkSampling:
        """For its prefill. Several samples need the logits themselves."""
        return sampling_of([sequence]) if self.samples == 1 else None

    def fill(self, logits: np.ndarray) -> None:
        """Chooses the open token, given the logits of the one before it."""
        assert self.open_token
        candidates = self.open_token.candidates
        self.ids[self.open_token.position] = candidates[logits[candidates].argmax()]
        self.open_token = None

    def keep(self, row: np.ndarray | Choice) -> None:
        self.logits = None if isinstance(row, Choice) else row
