"""Chunked prefill: a prompt is read into its slot piece by piece, once for all the samples of its request."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..engines import Chunk
from ..format.image_tokens import ImageTile, piece_end, with_images
from ..sampling_params import ChunkSampling
from .sequence import Choice, Logprobs, OpenToken, TokenSequence

_MOST_SCORED = 64  # tokens in a piece that gives a row of logits for each


@dataclass(eq=False)
class SharedPrompt:
    ids: list[int]
    open_token: OpenToken | None = None  # until it is filled
    logits: np.ndarray | None = None  # of its last token
    samples: int = 0
    logprobs: list[Logprobs] = field(default_factory=list)  # of its tokens after the first, if asked for

    def lacks_logprobs(self, sequence: TokenSequence) -> bool:
        wanted = sequence.request.prompt_logprobs is not None and not sequence.ids
        return wanted and len(self.logprobs) < len(self.ids) - 1


class PromptPiece(NamedTuple):
    ids: Sequence[int]
    chunk: Chunk
    sampling: ChunkSampling
    is_last: bool
    is_awaited: bool  # no later piece may start before its result is taken


@dataclass(eq=False)
class Prefill:
    """One prompt on its way into a slot."""

    sequence: TokenSequence
    prompt: SharedPrompt
    slot: int
    position: int  # of the first token that no piece has had
    snapshot: int = 0  # a length at which prefix caching wants a copy of the slot
    encoder_input: np.ndarray | None = None  # until the encoder has been given it
    yielded: int = 0  # tokens of shorter prompts that have gone ahead of it

    @property
    def left(self) -> int:
        return len(self.prompt.ids) - self.position

    def next_tile(self) -> ImageTile | None:
        """One that the tower has yet to read. Those of a cached prefix are never needed."""
        tiles = (token.tile for at, token in self.sequence.request.images.items() if at >= self.position)
        return next((tile for tile in tiles if tile.features is None), None)

    def next_piece(self, most: int) -> PromptPiece:
        """Of at most that many tokens, unless more must attend to each other."""
        prompt, start, images = self.prompt, self.position, self.sequence.request.images
        pause = prompt.open_token.position if prompt.open_token else self.snapshot
        scored = prompt.lacks_logprobs(self.sequence)
        count = min(most, _MOST_SCORED if scored else most, pause - start if pause > start else self.left)
        self.position = end = piece_end(start, start + count, images.get(start + count - 1))
        ids, count = with_images(prompt.ids[start:end], start, images), end - start
        sampling: ChunkSampling = [None]
        if scored or (prompt.open_token and end == pause):
            sampling = None
        elif not self.left:  # several samples need the logits themselves
            params = self.sequence.sampling() if prompt.samples == 1 else None
            sampling = [params] if params else None
        chunk = Chunk(self.slot, start, count, count if scored else 1)
        return PromptPiece(ids, chunk, sampling, not self.left, scored or end == pause)

    def take(self, piece: PromptPiece, rows: np.ndarray) -> None:
        """Notes what the prompt needs of a piece's logits."""
        prompt, chunk = self.prompt, piece.chunk
        if prompt.lacks_logprobs(self.sequence):
            count, following = self.sequence.request.prompt_logprobs or 0, prompt.ids[chunk.position + 1 :]
            scores = [Logprobs.of(row, token, count) for row, token in zip(rows, following, strict=False)]
            prompt.logprobs[chunk.position :] = scores
        if prompt.open_token and chunk.end == prompt.open_token.position:
            candidates = prompt.open_token.candidates
            prompt.ids[chunk.end], prompt.open_token = candidates[rows[-1][candidates].argmax()], None
        if piece.is_last:  # an engine may write its next result over this one
            prompt.logits = None if isinstance(rows[-1], Choice) else rows[-1].copy()
