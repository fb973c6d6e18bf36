"""Drafting ahead: the pieces of a long draft follow each other through the hosts, as a prompt's do.

Each piece is sent on the guess that those before it will be accepted. A wrong guess costs only the pieces in
flight, whose tokens the next pass writes over.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...engines import Chunk
from ...executor.base import Executor
from ...format.phases import DECODE, PREFILL
from ...sampling_params import ChunkSampling
from ..sequence import TokenSequence
from .lookup import Lookup
from .pacing import LONGEST_DRAFT

if TYPE_CHECKING:
    from concurrent.futures import Future

PIECE = 8  # tokens
_EVEN = 0.5  # the chance of a whole piece, at which sending the next one ahead neither gains nor loses
LONGEST = 47  # drafted tokens. They reach the user together, and must fit the scheduler's lookahead


def should_pay(length: int, lookup: Lookup, sequence: TokenSequence, executor: Executor) -> bool:
    """In place of a draft of that length. Decoding must cross hosts that work at once."""
    return (
        length >= PIECE - 1
        and sequence.remaining > LONGEST_DRAFT + 1
        and executor.rewind is None  # every state can go back over the pieces
        and not sequence.request.grammar  # whose masks would have to wait for the pieces before
        and executor.pipeline_chunk > 0
        and executor.routes[PREFILL] == executor.routes[DECODE]
        and math.prod(lookup.chances(PIECE)) >= _EVEN
    )


def rows_ahead(
    executor: Executor, ids: Sequence[int], slot: int, position: int, sampling: ChunkSampling
) -> Generator[np.ndarray, None, None]:
    """A row for each token. Once it is closed it sends no more, and has waited for those in flight."""
    starts = deque(range(0, len(ids), PIECE))
    in_flight: deque[Future[np.ndarray]] = deque()
    try:
        while starts or in_flight:
            while starts and len(in_flight) < len(executor.routes[DECODE]):
                piece = ids[(start := starts.popleft()) : start + PIECE]
                chunk = Chunk(slot, position + start, len(piece), len(piece))
                in_flight.append(executor.submit(piece, [chunk], DECODE, sampling))
            yield from in_flight.popleft().result()
    finally:
        for future in in_flight:
            future.exception()  # a guess may fail where the text would not; any other failure comes again
