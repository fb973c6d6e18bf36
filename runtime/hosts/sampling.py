"""Choosing tokens beside the head, so that a few bytes come back in place of a row of logits."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import numpy as np

from ..engines import Chunk
from ..engines.base import Arrays
from ..generation.sampling import Sampler
from ..generation.sequence import Choice, Logprobs
from ..generation.settings import GenerationSettings
from ..sampling_params import SamplingParams

_NO_TOKEN = -1
_Wanted = Sequence[SamplingParams | None]  # for each chunk


def texts_of(chunks: Sequence[Chunk], wanted: _Wanted, tokens: Sequence[list[int]]) -> Arrays:
    """On the runner: of each slot's `tokens`, those that the generation config reads. Drafted ones count."""
    return {
        _text(chunk): np.array(tokens[chunk.slot], "i4")
        for chunk, params in zip(chunks, wanted, strict=True)
        if params and params.generation_config
    }


def choose(
    live: Arrays, chunks: Sequence[Chunk], wanted: _Wanted, settings: Callable[[], GenerationSettings]
) -> Arrays:
    """On the worker: a token for each row of logits, and its logprobs where they are wanted."""
    choices = list(_choices(live, chunks, wanted, settings))
    arrays = {"tokens": np.array([choice.token if choice else _NO_TOKEN for choice in choices], np.int64)}
    for row, choice in enumerate(choices):
        if choice and (noted := choice.logprobs):
            arrays[f"logprobs.{row}"] = np.array([noted.logprob, noted.entropy, *chain(*noted.top)])
    return arrays


def rows_of(arrays: Arrays) -> np.ndarray:
    """On the runner: a `Choice` for each row, from what `choose` gave."""
    tokens = arrays["tokens"].tolist()
    rows = np.empty(len(tokens), object)
    for row, token in enumerate(tokens):
        if token != _NO_TOKEN:
            rows[row] = Choice(token, _logprobs(token, arrays.get(f"logprobs.{row}")))
    return rows


def _text(chunk: Chunk) -> str:
    return f"pass.text.{chunk.slot}"


def _choices(
    live: Arrays, chunks: Sequence[Chunk], wanted: _Wanted, settings: Callable[[], GenerationSettings]
) -> Iterator[Choice | None]:
    rows = iter(live["out.logits"][0])
    for chunk, params in zip(chunks, wanted, strict=True):
        for length in range(chunk.end - chunk.keep + 1, chunk.end + 1):  # of the text that the row continues
            scores = logits = next(rows)
            if params is None:
                yield None
                continue
            if params.generation_config:
                text, edge = live[_text(chunk)][:length].tolist(), params.prompt_tokens
                scores = settings().adjust(
                    logits, text[:edge], text[edge:], params.eos_ids, params.max_new_tokens
                )
            token = Sampler(params.sampling, params.sample).choose(scores, length - params.prompt_tokens)
            yield Choice.of(token, logits, params.logprobs)


def _logprobs(token: int, numbers: np.ndarray | None) -> Logprobs | None:
    if numbers is None:
        return None
    logprob, entropy, *top = numbers.tolist()
    return Logprobs(token, logprob, list(zip(map(int, top[::2]), top[1::2], strict=True)), entropy)
