"""A small model that proposes the next tokens."""

import time
from collections.abc import Callable, Sequence

from ...engines import Chunk
from ...executor.base import Executor
from ...executor.hidden_states import HiddenRows
from ...format.manifest import DecoderEntry
from ...format.phases import DECODE
from ..sampling import Sampler
from .pacing import LONGEST_DRAFT, Chance, DraftOffer

# Reading a long prompt would cost more than a few new tokens could win back, so a draft that is far behind
# reads only the text's start, which attention leans on, and its end. That cannot change the output.
_HEAD, _LEAST_TAIL, _MOST_TAIL = 4, 12, 44
_PROBE = 16  # tokens in the pass that is timed on loading
_PRIOR = 0.8
_REST = 64  # tokens without a draft, after which bad acceptance is forgotten; it doubles each time


class DraftModel:
    """Proposes tokens for one sequence at a time, which it follows in slot 0 of its own executor."""

    def __init__(
        self, executor: Executor, decoder: DecoderEntry, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._executor, self._decoder, self._clock = executor, decoder, clock
        # Timed here, a draft that is too slow to win never costs a sequence anything.
        probe = min(_PROBE, decoder.max_context)
        self._token_s = min(self._time(1) for _ in range(3))  # the first also pages the weights in
        self._read_s = max(self._time(probe) - self._token_s, 0.0) / probe  # of one more token in a pass
        self.restart(decoder.max_context)

    def restart(self, to_come: int) -> None:
        """For a sequence of at most `to_come` more tokens. A short one can repay less reading."""
        self._window = _HEAD + min(max(to_come // 4, _LEAST_TAIL), _MOST_TAIL)
        self._chance, self._rest, self._last_used = Chance(_PRIOR), _REST, 0
        self._read = 0  # how much of the text it has seen
        self._skipped = 0  # how much of that is missing from its cache

    def follow(self, rows: HiddenRows | None) -> None:
        """Before each offer, with the model's hidden states. A model of its own has no use for them."""

    def offer(self, text: Sequence[int], most: int) -> DraftOffer:
        if self._last_used and len(text) - self._last_used > self._rest and self._chance.value < _PRIOR:
            self._chance, self._rest = Chance(_PRIOR), 2 * self._rest
        behind = min(len(text) - self._read, self._window)
        if self._decoder.max_context < self._window + LONGEST_DRAFT:
            most = min(most, self._decoder.max_context - len(text))
        return DraftOffer([self._chance.value] * most, self._token_s, (behind - 1) * self._read_s)

    def propose(self, text: Sequence[int], count: int, sampler: Sampler, index: int) -> list[int]:
        """Draws as the model will for its tokens from `index` on, so the two agree as often as they can."""
        ids, position = self._unread(text, count)
        drafted: list[int] = []
        for ahead in range(count):
            start = self._clock()
            logits = self._executor.step(ids, [Chunk(0, position, len(ids))], DECODE)[0]
            drafted.append(sampler.choose(logits, index + ahead))
            if len(ids) == 1:  # capped, so that one stall does not bar the draft for good
                self._token_s += (min(self._clock() - start, 2 * self._token_s) - self._token_s) / 8
            position += len(ids)
            ids = [self._drafted(drafted[-1], position)]
        self._read = self._last_used = len(text)
        return drafted

    def note(self, drafted: int, accepted: int) -> None:
        self._read += min(accepted, drafted - 1)  # it has not read its own last token
        for index in range(min(accepted + 1, drafted)):
            self._chance.note(index < accepted)

    def _unread(self, text: Sequence[int], count: int) -> tuple[Sequence[int], int]:
        """The tokens to read before drafting `count`, and the position of the first."""
        ids, position = text[self._read :], self._read - self._skipped
        overflows = position + len(ids) + count - 1 > self._decoder.max_context
        if len(ids) > self._window or overflows or not self._executor.can_resume(0, position):
            self._skipped = max(len(text) - self._window, 0)
            ids, position = [*text[:_HEAD], *text[_HEAD + self._skipped :]], 0
        # Models that share a tokenizer may still pad their tables differently.
        return [min(token, self._decoder.vocabulary - 1) for token in ids], position

    def _drafted(self, token: int, position: int) -> int:
        """Its own token, as it reads that at `position`."""
        return token

    def _time(self, tokens: int) -> float:
        start = self._clock()
        self._executor.step([0] * tokens, [Chunk(0, 0, tokens)], DECODE)
        return self._clock() - start
