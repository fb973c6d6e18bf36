"""Pipelined prefill: the pieces of one prompt follow each other through the stages, which all work at once.

A piece needs only the cache that the earlier ones have left in the same stage, and each stage takes its
passes in order. So no piece waits for the result of the one before.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

import numpy as np

from ..executor.base import Executor
from ..format.phases import PREFILL
from .prefill import Prefill, PromptPiece

if TYPE_CHECKING:
    from concurrent.futures import Future

_PIECES_A_STAGE = 2  # one at work and one on its way. More would only delay a cancellation


class PipelinedPrefill:
    """The pieces of one prompt that are in flight, oldest first."""

    def __init__(self, prefill: Prefill) -> None:
        self.prefill = prefill
        self._pieces: deque[tuple[PromptPiece, Future[np.ndarray]]] = deque()

    @property
    def is_empty(self) -> bool:
        return not self._pieces

    def fill(self, executor: Executor) -> None:
        """Sends pieces until the stages have enough, or one's result is needed before the next."""
        prefill, pieces = self.prefill, self._pieces
        while prefill.left and len(pieces) < _PIECES_A_STAGE * len(executor.routes[PREFILL]):
            if pieces and pieces[-1][0].is_awaited:
                return
            piece = prefill.next_piece(piece_tokens(prefill, executor))
            pieces.append((piece, executor.submit(piece.ids, [piece.chunk], PREFILL, piece.sampling)))

    def take(self) -> tuple[PromptPiece, np.ndarray]:
        """Waits for the oldest piece. If it has failed, it stays, for `drain` to find."""
        rows = self._pieces[0][1].result()
        return self._pieces.popleft()[0], rows

    def drain(self) -> bool:
        """Waits for all, and drops their results. Returns whether the slot holds every piece."""
        failures = [future.exception() for _, future in self._pieces]
        self._pieces.clear()
        return not any(failures)


def piece_tokens(prefill: Prefill, executor: Executor) -> int:
    """The size of a lone prompt's next piece.

    In a pipeline the short one goes first. That starts the later stages sooner, and keeps the snapshot of a
    recurrent state, taken before the last piece, clear of the tokens that a chat's next turn changes.
    """
    size = executor.pipeline_chunk
    return prefill.left % size or size if size else executor.prefill_chunk
