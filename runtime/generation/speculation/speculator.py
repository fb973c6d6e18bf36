"""Speculative decoding: drafts some tokens, and has the model read them all in one pass.

The model chooses every token from its own logits, just as it would without a draft. A drafted token that
equals the choice only means that the next row of logits is there already. So a draft cannot change the
distribution, nor what a seed gives.
"""

from collections.abc import Callable

from ...engines import Chunk
from ...executor.base import DECODE, Executor
from ..sequence import Acceptance, TokenSequence, sampling_of
from .draft import DraftModel
from .lookup import Lookup
from .pacing import LONGEST_DRAFT, Offer, Pacer, PassCosts

_LEAST_CHANCE = 0.35  # a lookup under this is not worth pricing
_LIKELY_FULL = 0.25  # an answer that has used this share of its limit is taken to run up to it


class Speculator:
    def __init__(
        self,
        answer: TokenSequence,
        pipeline: Executor,
        costs: PassCosts,
        draft: DraftModel | None,
        clock: Callable[[], float],
    ) -> None:
        self.answer, self._pipeline, self._draft, self._clock = answer, pipeline, draft, clock
        self._lookup, self._pacer = Lookup([*answer.request.prompt, *answer.ids]), Pacer(costs)
        # The model's state must be able to go back over a draft that is rejected.
        self._longest = LONGEST_DRAFT if pipeline.rewind is None else min(LONGEST_DRAFT, pipeline.rewind)
        if draft:
            draft.restart(answer.remaining)

    def advance(self, slot: int) -> None:
        """One pass of the model, which gives the answer one token or more."""
        answer, start = self.answer, self._clock()
        source, drafted = self._propose()
        ids, proposed = [answer.ids[-1], *drafted], self._clock()
        rows = self._pipeline.step(
            ids, [Chunk(slot, answer.position, len(ids), len(ids))], DECODE, sampling_of([answer])
        )
        before, accepted = len(answer.ids), 0
        for logits in rows:
            self._lookup.push(token := answer.take(logits))
            if accepted == len(drafted) or token != drafted[accepted]:
                break
            accepted += 1
            if answer.finish:
                break
        seconds = self._clock() - proposed
        if not drafted:
            self._pacer.note_plain(seconds)
            return
        self._pacer.note_draft(len(drafted), len(answer.ids) - before, proposed - start, seconds)
        if self._draft and source == "draft":
            self._draft.note(len(drafted), accepted)
        so_far = answer.speculation or Acceptance([], 0, 0, 0, 0.0)
        total, kept = so_far.drafted + len(drafted), so_far.accepted + accepted
        answer.speculation = Acceptance(
            sorted({*so_far.sources, source}), so_far.passes + 1, total, kept, kept / total
        )

    def _propose(self) -> tuple[str, list[int]]:
        answer, lookup = self.answer, self._lookup
        most = min(answer.remaining - 1, self._longest)
        # An answer that can end at any token is taken to be halfway through.
        open_ended = answer.request.eos_ids or answer.request.stop
        to_come = min(answer.remaining, len(answer.ids)) if open_ended else answer.remaining
        gain, length = 0.0, 0
        if lookup.chance >= _LEAST_CHANCE:
            gain, length = self._pacer.choose(Offer(lookup.chances(most)), to_come)
        if self._draft:
            full = not open_ended or len(answer.ids) >= _LIKELY_FULL * (len(answer.ids) + answer.remaining)
            offer = self._draft.offer(lookup.tokens, most)
            draft_gain, count = self._pacer.choose(offer, to_come, answer.remaining if full else 0)
            if count and draft_gain > gain:
                drafted = self._draft.propose(lookup.tokens, count, answer.sampler, len(answer.ids))
                return "draft", [min(token, self._pipeline.vocabulary - 1) for token in drafted]
        return "lookup", lookup.propose(length)
