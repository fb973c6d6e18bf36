"""The tokens that an encoder-decoder's answer is made to begin and end with, as transformers forces them."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ..errors import BundleError
from ..format.manifest import EncoderEntry
from ..generation.settings import GenerationSettings

DETECTED = -1  # in place of the language's token, until the model has heard the source


def opening(encoder: EncoderEntry, language: str | None = None, task: str | None = None) -> list[int]:
    """A language or a task, the caller's or the config's, replaces the config's forced tokens."""
    language = encoder.language if language is None else language
    task = encoder.task if task is None else task
    ids = [encoder.start_id, *(encoder.forced_ids if language is None and task is None else ())]
    if language is not None:
        ids.append(_named("language", language, encoder.languages))
    elif encoder.languages and ids[1:2] in ([], [None]):
        ids[1:2] = [DETECTED]
    if task is not None or (language is not None and encoder.tasks):
        ids.append(_named("task", "transcribe" if task is None else task, encoder.tasks))
    if ids[-1] != encoder.closing_id:
        ids.append(encoder.closing_id)
    return [token for token in ids if token is not None]


def _named(kind: str, name: object, tokens: Mapping[str, int]) -> int:
    if not tokens:
        raise BundleError(f"this model has no choice of {kind}; drop --{kind}")
    if (key := str(name).lower().strip("<|> ")) not in tokens:
        close = difflib.get_close_matches(key[:40], tokens, 3) or list(tokens)[:6]
        raise BundleError(f"this model has no {kind} {name!r:.40}; try one such as {', '.join(close)}")
    return tokens[key]


@dataclasses.dataclass(frozen=True)
class Forcing(GenerationSettings):
    first_id: int | None = None
    last_id: int | None = None  # for an answer that reaches `count` tokens
    count: int = 0

    @staticmethod
    def beside(settings: GenerationSettings, encoder: EncoderEntry, count: int) -> Forcing:
        return Forcing(
            **vars(settings), first_id=encoder.forced_first_id, last_id=encoder.forced_last_id, count=count
        )

    def adjust(
        self, logits: np.ndarray, prompt: Sequence[int], new: Sequence[int], eos_ids: Collection[int]
    ) -> np.ndarray:
        first = self.first_id if len(prompt) == 1 else None
        forced = None if new else first
        if self.last_id is not None and eos_ids and len(new) == self.count - 1:
            forced = self.last_id
        if forced is not None:
            return np.where(np.arange(len(logits)) == forced, np.float32(0), np.float32(-np.inf))
        scores = super().adjust(logits, prompt, new, eos_ids)
        if first is not None and len(new) == 1:  # the model's own first choice is then the second token
            return np.where(np.isin(np.arange(len(scores)), self.begin_suppress_tokens), -np.inf, scores)
        return scores
