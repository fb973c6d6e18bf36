"""Generation, as layers of generators: logits to tokens, tokens to text, text to an answer."""

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .engines import Chunk
from .errors import BundleError
from .manifest import Decoder
from .pipeline import Pipeline
from .sampling import Sampling
from .text import StopStrings, Tokenizer


@dataclass(frozen=True)
class Completion:
    ids: list[int]  # the new tokens, an end-of-sequence token included
    text: str | None  # None if the bundle has no tokenizer
    finish: str  # "eos", "stop", "length", or "context" when the cache is full
    first_token_s: float  # measured
    per_token_s: float | None  # measured, over the tokens after the first
    devices: list[str]
    logits: np.ndarray | None  # one row for each new token, if they were asked for


def prefill(
    pipeline: Pipeline, decoder: Decoder, prompt: Sequence[int], every_row: bool = False
) -> np.ndarray:
    """Starts slot 0 afresh. Returns the logits of the last token, or of every token."""
    check_prompt(decoder, prompt)
    rows = []
    for start in range(0, len(prompt), decoder.prefill_chunk):
        ids = prompt[start : start + decoder.prefill_chunk]
        rows.append(pipeline.step(ids, [Chunk(0, start, len(ids), len(ids) if every_row else 1)]))
    return np.concatenate(rows) if every_row else rows[-1]


def check_prompt(decoder: Decoder, prompt: Sequence[int]) -> None:
    if not prompt:
        raise BundleError("the prompt is empty; give at least one token")
    if len(prompt) > decoder.max_context:
        raise BundleError(
            f"the prompt has {len(prompt)} tokens, and this bundle's context holds {decoder.max_context};"
            " shorten it, or compile with a larger workload.max_context"
        )


def tokens(
    pipeline: Pipeline, decoder: Decoder, prompt: Sequence[int], sampling: Sampling
) -> Iterator[tuple[int, np.ndarray]]:
    """Each new token with its logits, until the context is full."""
    random = np.random.default_rng(sampling.seed)
    logits = prefill(pipeline, decoder, prompt)[0]
    for position in range(len(prompt), decoder.max_context + 1):
        token = sampling.choose(logits, random)
        yield token, logits
        if position < decoder.max_context:
            logits = pipeline.step([token], [Chunk(0, position, 1)])[0]


class Generation:
    """Iterate over it for the text as it comes; `result()` runs it to its end."""

    def __init__(
        self,
        source: Iterator[tuple[int, np.ndarray]],
        max_new_tokens: int,
        eos_ids: Collection[int],
        tokenizer: Tokenizer | None,
        stops: StopStrings,
        devices: list[str],
        keep_logits: bool,
    ) -> None:
        self._source, self._stops, self._devices = source, stops, devices
        self._tokenizer, self._keep_logits = tokenizer, keep_logits
        self._ids: list[int] = []
        self._logits: list[np.ndarray] = []
        self._seconds: list[float] = []
        self._text: list[str] = []
        self._finish = "context"
        self._pieces = self._text_of(self._ids_until(max_new_tokens, eos_ids))

    def __iter__(self) -> Iterator[str]:
        return self._pieces

    def result(self) -> Completion:
        for _ in self._pieces:
            pass
        first, *later = self._seconds
        return Completion(
            ids=self._ids,
            text="".join(self._text) if self._tokenizer else None,
            finish="stop" if self._stops.found else self._finish,
            first_token_s=first,
            per_token_s=sum(later) / len(later) if later else None,
            devices=self._devices,
            logits=np.stack(self._logits) if self._keep_logits else None,
        )

    def _ids_until(self, max_new_tokens: int, eos_ids: Collection[int]) -> Iterator[int]:
        start = time.perf_counter()
        for token, logits in self._source:
            self._seconds.append(time.perf_counter() - start)
            self._ids.append(token)
            if self._keep_logits:
                self._logits.append(logits)
            yield token
            if token in eos_ids or len(self._ids) == max_new_tokens:
                self._finish = "eos" if token in eos_ids else "length"
                return
            start = time.perf_counter()  # the time that the reader took is not the model's

    def _text_of(self, ids: Iterator[int]) -> Iterator[str]:
        if self._tokenizer:
            pieces = self._stops.filter(self._tokenizer.stream(ids))
        else:
            pieces = (f",{token}" if index else str(token) for index, token in enumerate(ids))
        for piece in pieces:
            self._text.append(piece)
            yield piece
