"""Speculative decoding: drafts some tokens, and has the model read them all in one pass.

The model chooses every token from its own logits, just as it would without a draft. A drafted token that
equals the choice only means that the next row of logits is there already. So a draft cannot change the
distribution, nor what a seed gives.
"""

from collections.abc import Callable, Generator
from contextlib import closing

import numpy as np

from ...engines import Chunk
from ...executor.base import Executor
from ...format.phases import DECODE
from ..sequence import Acceptance, TokenSequence
from . import ahead
from .draft import DraftModel
from .lookup import Lookup
from .pacing import LONGEST_DRAFT, DraftOffer, Pacer, PassCosts

_LEAST_CHANCE = 0.35  # a lookup under this is not worth pricing
_LIKELY_FULL = 0.25  # a sequence that has used this share of its limit is taken to run up to it


class Speculator:
    """Advances one sequence, with drafts from prompt lookup or a draft model whenever they should pay."""

    def __init__(
        self,
        sequence: TokenSequence,
        executor: Executor,
        costs: PassCosts,
        draft: DraftModel | None,
        clock: Callable[[], float],
    ) -> None:
        self.sequence, self._executor, self._draft, self._clock = sequence, executor, draft, clock
        self._lookup, self._pacer = Lookup([*sequence.request.prompt, *sequence.ids]), Pacer(costs)
        # The model's state must be able to go back over a draft that is rejected.
        self._longest = LONGEST_DRAFT if executor.rewind is None else min(LONGEST_DRAFT, executor.rewind)
        self._known = len(sequence.ids)  # of its tokens, to the lookup
        if draft:
            draft.restart(sequence.remaining)

    def advance(self, slot: int) -> None:
        """One pass of the model, which gives the sequence one token or more."""
        sequence, start = self.sequence, self._clock()
        for token in sequence.ids[self._known :]:  # forced ones, and those of shared passes
            self._lookup.push(token)
        if self._draft:
            self._draft.follow(self._executor.hidden_rows(slot))
        source, drafted = self._propose()
        drafted = sequence.allowed(drafted)
        ids, proposed = [sequence.ids[-1], *drafted], self._clock()
        before, accepted = len(sequence.ids), 0
        with closing(self._rows(slot, ids)) as rows:
            for logits in rows:
                self._lookup.push(token := sequence.take(logits))
                if accepted == len(drafted) or token != drafted[accepted]:
                    break
                accepted += 1
                if sequence.finish:
                    break
        seconds, self._known = self._clock() - proposed, len(sequence.ids)
        if not drafted:
            self._pacer.note_plain(seconds)
            return
        self._pacer.note_draft(len(drafted), len(sequence.ids) - before, proposed - start, seconds)
        if self._draft and source == "draft":
            self._draft.note(len(drafted), accepted)
        so_far = sequence.speculation or Acceptance([], 0, 0, 0, 0.0)
        total, kept = so_far.drafted + len(drafted), so_far.accepted + accepted
        sequence.speculation = Acceptance(
            sorted({*so_far.sources, source}), so_far.passes + 1, total, kept, kept / total
        )

    def _rows(self, slot: int, ids: list[int]) -> Generator[np.ndarray, None, None]:
        sequence = self.sequence
        params = sequence.sampling(ids[1:], len(ids))
        sampling = [params] if params else None
        if len(ids) > LONGEST_DRAFT + 1:
            yield from ahead.rows_ahead(self._executor, ids, slot, sequence.position, sampling)
        else:
            chunk = Chunk(slot, sequence.position, len(ids), len(ids))
            yield from self._executor.step(ids, [chunk], DECODE, sampling)

    def _propose(self) -> tuple[str, list[int]]:
        sequence, lookup = self.sequence, self._lookup
        most = min(sequence.remaining - 1, self._longest)
        # A sequence that can end at any token is taken to be halfway through.
        open_ended = sequence.request.eos_ids or sequence.request.stop
        to_come = min(sequence.remaining, len(sequence.ids)) if open_ended else sequence.remaining
        gain, length = 0.0, 0
        if lookup.chance >= _LEAST_CHANCE:
            gain, length = self._pacer.choose(DraftOffer(lookup.chances(most)), to_come)
        if self._draft:
            full = not open_ended or len(sequence.ids) >= _LIKELY_FULL * (
                len(sequence.ids) + sequence.remaining
            )
            offer = self._draft.offer(lookup.tokens, most)
            draft_gain, count = self._pacer.choose(offer, to_come, sequence.remaining if full else 0)
            if count and draft_gain > gain:
                drafted = self._draft.propose(lookup.tokens, count, sequence.sampler, len(sequence.ids))
                return "draft", [min(token, self._executor.vocabulary - 1) for token in drafted]
        elif length and ahead.should_pay(length, lookup, sequence, self._executor):
            length = min(sequence.remaining - 1, ahead.LONGEST)
        return "lookup", lookup.propose(length)
