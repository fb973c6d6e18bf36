"""Sequences that share passes of the model. They may join and leave between any two steps."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..engines import Chunk
from ..errors import BundleError
from ..executor.base import DECODE, Executor, Samplers
from .budget import CacheBudget
from .prefix_cache import PrefixCache
from .sequence import Choice, TokenSequence
from .speculation.draft import DraftModel
from .speculation.pacing import PassCosts
from .speculation.speculator import Speculator


@dataclass(eq=False)
class SharedPrompt:
    """What the samples of one request share."""

    ids: Sequence[int]
    logits: np.ndarray | None = None  # of its last token
    samples: int = 0

    def samplers(self, sequence: TokenSequence) -> Samplers:
        """Several samples need the logits themselves."""
        return [sequence] if self.samples == 1 else None

    def keep(self, row: np.ndarray | Choice) -> None:
        self.logits = None if isinstance(row, Choice) else row


class Scheduler:
    """Takes over the pipeline's slots. Sequences beyond their number wait, and start as slots come free.

    Under a `budget` they also wait for memory. When the running ones outgrow it, the latest is preempted:
    its slot is freed, and it later reads its tokens again.
    """

    _LOOKAHEAD = 64  # a sequence starts only if each has room for this many more tokens

    def __init__(
        self,
        executor: Executor,
        costs: PassCosts,
        draft: DraftModel | None = None,
        clock: Callable[[], float] = time.perf_counter,
        reuse: bool = False,
        budget: CacheBudget | None = None,
        watch: contextlib.AbstractContextManager[None] | None = None,
    ) -> None:
        """With `reuse`, a prompt skips whatever beginning of it an earlier sequence has left in a slot.

        `watch` encloses each pass.
        """
        self._budget, self._watch = budget, watch or contextlib.nullcontext()
        self._prefixes = PrefixCache() if reuse else None
        self._executor, self._costs, self._draft, self._clock = executor, costs, draft, clock
        self._waiting: deque[tuple[TokenSequence, SharedPrompt]] = deque()
        self._running: dict[int, TokenSequence] = {}  # by slot
        self._prompts: dict[int, SharedPrompt] = {}  # by slot; it stays there after its sequence has left
        self._joined_s: dict[TokenSequence, float] = {}
        self._busy_s = 0.0  # time between steps is the caller's, not the model's
        self._speculator: Speculator | None = None
        self._closed = False
        # ONNX Runtime reads the weights once for each run of neighbouring slots.
        self._needs_neighbours = any(
            engine.stage.backend == "onnx" and engine.stage.caches for engine in executor.routes[DECODE]
        )

    def __len__(self) -> int:
        """The sequences that have not ended."""
        return len(self._joined_s)

    def add(self, samples: Sequence[TokenSequence]) -> None:
        """Samples of a request share its prefill: if they stand together, or while a slot still holds it."""
        for index, sequence in enumerate(samples):
            if not index or sequence.request is not samples[index - 1].request:
                held = (each for each in self._prompts.values() if each.ids is sequence.request.prompt)
                prompt = next(held, SharedPrompt(sequence.request.prompt))
            prompt.samples += 1
            self._waiting.append((sequence, prompt))
            self._joined_s[sequence] = self._busy_s

    def assign(self, sequences: Sequence[TokenSequence], client: int) -> None:
        """Before they are added. Prefixes are reused only within a client."""
        if self._prefixes:
            self._prefixes.assign(sequences, client)

    def remove(self, sequence: TokenSequence) -> None:
        """Gives up on a sequence. One that ends leaves by itself."""
        self._joined_s.pop(sequence, None)
        running = len(self._running)
        self._running = {slot: other for slot, other in self._running.items() if other is not sequence}
        if running == len(self._running):
            self._waiting = deque(entry for entry in self._waiting if entry[0] is not sequence)

    def close(self) -> None:
        """For when something else takes the slots: its sequences must not go on from another's cache."""
        self._closed, self._speculator = True, None
        vars(self).pop("_pipeline", None)  # a stream that is kept must not keep old engines loaded

    def step(self) -> list[TokenSequence]:
        """Starts one waiting sequence, or else runs one pass for all the others. Returns those that grew."""
        if self._closed:
            raise BundleError("a later request has taken over this one's cache; finish each before the next")
        start = self._clock()
        with self._watch:
            grown = self._advance()
        self._busy_s += self._clock() - start
        for sequence in grown:
            sequence.last_token_s = self._busy_s - self._joined_s[sequence]
            if len(sequence.ids) == 1:
                sequence.first_token_s = sequence.last_token_s
            if sequence.finish:
                self.remove(sequence)
        return grown

    def _advance(self) -> list[TokenSequence]:
        if self._can_start():
            return [self._start_next()]
        self._make_room_to_grow()
        if len(self._running) == 1:
            return [self._decode_one()]
        return self._decode_all() if self._running else []

    def _free_slots(self) -> list[int]:
        return [slot for slot in range(self._executor.slots) if slot not in self._running]

    def _can_start(self) -> bool:
        if not (self._waiting and (free := self._free_slots())):
            return False
        if self._budget is None:
            return True
        busy = {slot: 0 for slot in range(self._executor.slots) if slot not in free}
        busy |= {slot: self._soon(sequence) for slot, sequence in self._running.items()}
        return self._budget.fits(busy, self._soon(self._waiting[0][0]))

    def _start_next(self) -> TokenSequence:
        """A slot that has run a sample of this prompt still begins with it; decoding rewinds to there."""
        (sequence, prompt), free = self._waiting[0], self._free_slots()
        holders = [slot for slot, held in self._prompts.items() if held is prompt]
        slot = next((slot for slot in holders if slot in free), free[0])
        row = prompt.logits if holders else None
        if row is not None and slot in holders:
            self._make_room(slot, self._soon(sequence), keeps=True)
        elif row is None or not self._copy(holders[0], slot, sequence, len(prompt.ids)):
            slot, kept = self._prepare(sequence, free)
            prompt.keep(
                row := self._executor.prefill(
                    slot, prompt.ids[kept:], kept, samplers=prompt.samplers(sequence)
                )[0]
            )
        sequence.take(row)
        self._seat(slot, sequence, prompt)
        self._waiting.popleft()
        return sequence

    def _prepare(self, sequence: TokenSequence, free: Sequence[int]) -> tuple[int, int]:
        """A slot for its prompt, and the number of its tokens that are there already."""
        slot, source, kept = free[0], free[0], 0
        if self._prefixes and not sequence.request.source:
            slot, source, kept = self._prefixes.place(sequence, free, lambda *_: True)
            if kept and source != slot and not self._copy(source, slot, sequence, kept):
                displaced = source in free and not self._fits({slot: self._soon(sequence), source: 0})
                slot, kept = (source, kept) if displaced else (slot, 0)
            self._prefixes.forget(slot)
        self._prompts.pop(slot, None)
        self._make_room(slot, self._soon(sequence), keeps=bool(kept))
        if sequence.request.source:
            return slot, sequence.request.source.load(self._executor, slot)
        if not sequence.ids:
            sequence.reused_tokens = kept
        return slot, kept

    def _copy(self, source: int, slot: int, sequence: TokenSequence, useful: int) -> bool:
        """A whole slot, for its first `useful` tokens. False if that would take too much of the budget."""
        if self._budget:
            tokens = max(self._executor.length(source), self._soon(sequence))
            if tokens > max(self._soon(sequence), 2 * useful) or not self._fits({source: 0, slot: tokens}):
                return False
            self._make_room(slot, tokens, keeps=False, spared=source)
        self._executor.fork(source, slot)
        return True

    def _soon(self, sequence: TokenSequence) -> int:
        """The tokens that it is given room for."""
        return sequence.position + 1 + min(sequence.remaining, self._LOOKAHEAD)

    def _fits(self, more: Mapping[int, int]) -> bool:
        """Whether these slots can hold that many tokens, beside every slot that is in use."""
        if self._budget is None:
            return True
        free = self._free_slots()
        return self._budget.fits(
            {slot: 0 for slot in range(self._executor.slots) if slot not in free} | {**more}
        )

    def _make_room(self, slot: int, tokens: int, keeps: bool, spared: int | None = None) -> None:
        """Frees idle slots, but for `spared`; and this one, unless its new sequence `keeps` what is there."""
        if self._budget:
            if not keeps and self._budget.is_oversized(slot, tokens):
                self._evict(slot)
            for each in self._budget.claim({slot: tokens}, set(self._free_slots()) - {spared}):
                self._evict(each)

    def _make_room_to_grow(self) -> None:
        while self._budget:
            wanted = {slot: sequence.position + 1 for slot, sequence in self._running.items()}
            if self._budget.fits(wanted):
                for slot in self._budget.claim(wanted, self._free_slots()):
                    self._evict(slot)
                return
            order = list(self._joined_s)
            slot = max(self._running, key=lambda each: order.index(self._running[each]))
            sequence = self._running.pop(slot)
            prompt = SharedPrompt([*sequence.request.prompt, *sequence.ids], samples=1)
            self._waiting.appendleft((sequence, prompt))
            self._evict(slot)

    def _evict(self, slot: int) -> None:
        assert self._budget
        self._prompts.pop(slot, None)
        if self._prefixes:
            self._prefixes.forget(slot)
        self._executor.free(slot)
        self._budget.release(slot)

    def _seat(self, slot: int, sequence: TokenSequence, prompt: SharedPrompt) -> None:
        self._prompts[slot], self._running[slot] = prompt, sequence
        if self._prefixes:
            self._prefixes.note(slot, sequence)

    def _decode_one(self) -> TokenSequence:
        """Only a lone sequence speculates: several already share the cost of reading the weights."""
        ((slot, sequence),) = self._running.items()
        if not sequence.request.speculation:
            return self._decode_all()[0]
        if self._speculator is None or self._speculator.answer is not sequence:
            self._speculator = Speculator(sequence, self._executor, self._costs, self._draft, self._clock)
        self._speculator.advance(slot)
        return sequence

    def _decode_all(self) -> list[TokenSequence]:
        self._speculator = None  # it would miss these tokens
        if self._needs_neighbours:
            self._close_gaps()
        running = sorted(self._running.items())
        sequences, chunks = [a for _, a in running], [Chunk(slot, a.position, 1) for slot, a in running]
        rows = self._executor.step([sequence.ids[-1] for sequence in sequences], chunks, DECODE, sequences)
        for sequence, logits in zip(sequences, rows, strict=True):
            sequence.take(logits)
        return sequences

    def _close_gaps(self) -> None:
        while (last := max(self._running)) - (first := min(self._running)) >= len(self._running):
            gap = next(slot for slot in range(first, last) if slot not in self._running)
            if not self._copy(last, gap, self._running[last], self._running[last].position):
                return
            if self._prefixes:  # the copy stops here, and the sequence grows on
                self._prefixes.forget(last)
            self._seat(gap, self._running.pop(last), self._prompts[last])
