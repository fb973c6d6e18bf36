"""Steps a decoder through its cache in each way that its runner does, for verification."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from qplan.build.verify.runner import Steps
from qplan.passes.eager import shapes
from qplan.passes.program import ENCODER_INPUT
from qplan.runtime.engines import Chunk
from qplan.runtime.engines.base import Arrays
from qplan.runtime.format.manifest import DecoderEntry, Manifest
from qplan.runtime.format.phases import DECODE, PREFILL
from qplan.runtime.format.state import RowState

TOKENS = 160  # engines attend to a long cache in segments, of up to 128 keys
# A longer window is read from the mask when tracing, and not run past. Its ring still wraps within TOKENS.
_LONGEST_WINDOW = 1024
_PAST_WINDOW = 16
_BRIEF_TOKENS = 10  # of the answers to an encoder's other inputs
# The last tokens: a chunk wide enough for the threaded prefill kernels, a draft, and single ones.
_CHUNK_TOKENS, _DRAFT_TOKENS, _SINGLE_TOKENS = 40, 5, 7


@dataclass(frozen=True)
class DecoderStep:
    case: int
    kind: str
    places: list[int]
    logits: np.ndarray
    what: str  # for a message


def random_cases(contents: Manifest, decoder: DecoderEntry, encoder_cases: Sequence[Arrays]) -> list[Arrays]:
    """One long sequence, past the rows that hold each window; and a brief one for each other encoder case."""
    windows = [spec.window or 0 for stage in contents.stages for spec in stage.kv_caches]
    reaches = [window for window in windows if window <= _LONGEST_WINDOW]
    reaches += [
        spec.most_rows or 0
        for spec in contents.caches
        if isinstance(spec, RowState) and (spec.lookback or 0) < _LONGEST_WINDOW
    ]
    past_window = max(reaches, default=0) + _PAST_WINDOW
    length = min(decoder.max_context, max(TOKENS, past_window))
    ids = np.random.default_rng(0).integers(0, decoder.vocabulary, length)
    first, *others = encoder_cases
    return [{"ids": ids[None], **first}, *({"ids": ids[None, :_BRIEF_TOKENS], **each} for each in others)]


def hardened(case: Arrays, decoder: DecoderEntry) -> Arrays:
    """With the vocabulary's first and last token, and a run of one token, whose attention scores tie."""
    ids = case["ids"].copy()
    run = ids[0, ids.shape[1] // 4 :][: ids.shape[1] // 8]
    run[:], run[:1], run[1:2] = ids[0, 0], 0, decoder.vocabulary - 1
    return {**case, "ids": ids}


def stepped(
    pipeline: Steps, contents: Manifest, decoder: DecoderEntry, cases: Sequence[Arrays]
) -> Iterator[DecoderStep]:
    # The encoder's least input goes first, since an engine may keep a kernel that it chose for one token.
    for index, case in sorted(enumerate(cases), key=lambda pair: np.size(pair[1].get(ENCODER_INPUT, 0))):
        given = ""
        if ENCODER_INPUT in case:
            pipeline.encode(0, case[ENCODER_INPUT])
            given = f" for {shapes({contents.inputs[0].name: case[ENCODER_INPUT]})}"
        for kind, places, logits in _steps(pipeline, case["ids"][0].tolist(), decoder):
            yield DecoderStep(
                index, kind, places, logits, f"the logits of tokens {min(places)} to {max(places)}{given}"
            )
    if cases[1:] and ENCODER_INPUT in cases[0]:
        yield from _side_by_side(pipeline, cases[:2])


def _side_by_side(pipeline: Steps, cases: Sequence[Arrays]) -> Iterator[DecoderStep]:
    """Decodes one token for each case in one pass, as a server does, each against its own encoder input."""
    for slot, case in enumerate(cases):
        pipeline.encode(slot, case[ENCODER_INPUT])
        pipeline.step(case["ids"][0, :1].tolist(), [Chunk(slot, 0, 1)], PREFILL)
    ids, chunks = [int(case["ids"][0, 1]) for case in cases], [Chunk(i, 1, 1) for i in range(len(cases))]
    for index, row in enumerate(pipeline.step(ids, chunks, DECODE).copy()):
        yield DecoderStep(index, "a batch", [1], row[None], "the logits of a batch of two requests")


def _steps(
    pipeline: Steps, ids: list[int], decoder: DecoderEntry
) -> Iterator[tuple[str, list[int], np.ndarray]]:
    """Yields each pass's kind, its positions and their logits."""
    last = len(ids) - 1
    singles = max(1, len(ids) - _SINGLE_TOKENS)
    draft = max(1, singles - _DRAFT_TOKENS)
    chunk = max(draft // 2, draft - _CHUNK_TOKENS)
    edges = sorted({*range(0, chunk, decoder.prefill_chunk), chunk, draft, *range(singles, last + 1)})
    for start, stop in pairwise(edges):
        whole = Chunk(0, start, stop - start, stop - start)
        logits = pipeline.step(ids[start:stop], [whole], PREFILL if start < draft else DECODE)
        kind = "a prefill" if start < chunk else "a second prefill" if start < draft else "a draft"
        yield kind if start < singles else "a decode step", list(range(start, stop)), logits.copy()
    # Slot 0 takes other tokens and rewinds, so that the fork goes wrong if it reads that slot's cache.
    pipeline.fork(0, 1)
    others = [(token + 1) % decoder.vocabulary for token in ids[singles:]]
    pipeline.step(others, [Chunk(0, singles, len(others))], DECODE)
    both = [Chunk(0, singles, 1), Chunk(1, last, 1)]
    yield "a batch", [singles, last], pipeline.step([ids[singles], ids[last]], both, DECODE).copy()
