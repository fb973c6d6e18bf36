"""Choosing tokens beside the head, so that a few bytes come back in place of a row of logits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Annotated

import numpy as np

from ..engines import Chunk
from ..engines.base import Arrays
from ..generation.sampling import Sampler, Sampling
from ..generation.sequence import Choice, Logprobs, TokenSequence
from ..generation.settings import GenerationSettings

Natural = Annotated[int, range(2**31)]
_NO_TOKEN = -1


@dataclass(frozen=True)
class SamplingParams:
    """How an answer chooses its tokens. It is the same for all of them."""

    sampling: Sampling
    sample: Natural
    prompt_tokens: Natural
    logprobs: Natural | None
    eos_ids: tuple[int, ...]


ChunkSampling = tuple[SamplingParams | None, ...]  # for each chunk


def sampling_of(
    ids: Sequence[int], chunks: Sequence[Chunk], samplers: Sequence[TokenSequence | None]
) -> tuple[ChunkSampling, Arrays]:
    """With each text that the generation config reads. Drafted tokens count in it as accepted."""
    texts = {
        _text(chunk): np.array([*answer.request.prompt, *answer.ids, *ids[end - chunk.keep + 1 : end]], "i4")
        for chunk, end, answer in zip(chunks, accumulate(c.count for c in chunks), samplers, strict=True)
        if answer and answer.request.settings.adjusts
    }
    return tuple(_draw(answer) if answer else None for answer in samplers), texts


def choose(
    live: Arrays, chunks: Sequence[Chunk], draws: ChunkSampling, settings: GenerationSettings
) -> Arrays:
    """On the worker: a token for each row of logits, and its logprobs where they are wanted."""
    choices = list(_choices(live, chunks, draws, settings))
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


def _draw(answer: TokenSequence) -> SamplingParams:
    request = answer.request
    return SamplingParams(
        *answer.sampler.seeded, len(request.prompt), request.logprobs, tuple(request.eos_ids)
    )


def _choices(
    live: Arrays, chunks: Sequence[Chunk], draws: ChunkSampling, settings: GenerationSettings
) -> Iterator[Choice | None]:
    rows = iter(live["out.logits"][0])
    for chunk, draw in zip(chunks, draws, strict=True):
        for length in range(chunk.end - chunk.keep + 1, chunk.end + 1):  # of the text that the row continues
            scores = logits = next(rows)
            if draw is None:
                yield None
                continue
            if (text := live.get(_text(chunk))) is not None:
                prompt, new = text[: draw.prompt_tokens].tolist(), text[draw.prompt_tokens : length].tolist()
                scores = settings.adjust(logits, prompt, new, draw.eos_ids)
            token = Sampler(draw.sampling, draw.sample).choose(scores, length - draw.prompt_tokens)
            yield Choice.of(token, logits, draw.logprobs)


def _logprobs(token: int, numbers: np.ndarray | None) -> Logprobs | None:
    if numbers is None:
        return None
    logprob, entropy, *top = numbers.tolist()
    return Logprobs(token, logprob, list(zip(map(int, top[::2]), top[1::2], strict=True)), entropy)
