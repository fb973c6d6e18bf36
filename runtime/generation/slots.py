"""Gives sequences their cache slots: reuses what a slot holds, and keeps all within the memory budget."""

from collections.abc import Iterable, Mapping

from ..executor.base import Executor
from .budget import CacheBudget
from .prefill import SharedPrompt
from .prefix_cache import PrefixCache
from .sequence import TokenSequence


class SlotAllocator:
    """Knows what each slot holds. Under a `budget` it frees idle slots, and then preempts, to make room.

    A sequence is admitted only if each has room for `lookahead` more tokens.
    """

    def __init__(
        self, executor: Executor, budget: CacheBudget | None, prefixes: PrefixCache | None, lookahead: int
    ) -> None:
        self._executor, self._budget, self._prefixes, self._lookahead = executor, budget, prefixes, lookahead
        self.running: dict[int, TokenSequence] = {}
        self.prompts: dict[int, SharedPrompt] = {}  # one stays there after its sequence has left
        self.in_flight: set[int] = set()  # none of these is free, even if its sequence has left

    def can_admit(self, sequence: TokenSequence) -> bool:
        if not (free := self._free()):
            return False
        if self._budget is None:
            return True
        busy = {slot: 0 for slot in range(self._executor.slots) if slot not in free}
        busy |= {slot: self._room_for(other) for slot, other in self.running.items()}
        return self._budget.fits(busy, self._room_for(sequence))

    def share(self, sequence: TokenSequence, prompt: SharedPrompt) -> int | None:
        """A slot that holds the prompt, if another sample's prefill can serve. Decoding rewinds to it."""
        if prompt.logits is None:
            return None
        length, free = len(prompt.ids), self._free()
        holders = [
            s for s, held in self.prompts.items() if held is prompt and self._executor.can_resume(s, length)
        ]
        if (slot := next((slot for slot in holders if slot in free), None)) is not None:
            self._make_room(slot, self._room_for(sequence), keeps=True)
            return slot
        return free[0] if holders and self._copy(holders[0], free[0], sequence, length) else None

    def allocate(self, sequence: TokenSequence, reuse: bool) -> tuple[int, int, int]:
        """Takes a slot for its prefill. Also returns the tokens found there, and a length to snapshot at."""
        free = self._free()
        slot, kept, snapshot = free[0], 0, 0
        if self._prefixes and not reuse:
            slot = self._prefixes.least_useful(free)
        elif self._prefixes and sequence.request.encoder_input is None:
            slot, source, kept, snapshot = self._prefixes.place(sequence, free, self._executor.resume_point)
            if kept and source != slot and not self._copy(source, slot, sequence, kept):
                displaced = source in free and not self._fits({slot: self._room_for(sequence), source: 0})
                slot, kept = (source, kept) if displaced else (slot, 0)
        if self._prefixes:
            self._prefixes.forget(slot)
        self.prompts.pop(slot, None)
        self._make_room(slot, self._room_for(sequence), keeps=bool(kept))
        if not sequence.ids:
            sequence.reused_tokens = kept
        self.running[slot] = sequence
        return slot, kept, snapshot

    def note_read(self, slot: int, length: int, snapshot: bool) -> None:
        """Amid a prefill. If that is given up, a client that asks again goes on from here."""
        if self._prefixes and (sequence := self.running[slot]).request.encoder_input is None:
            self._prefixes.note(slot, sequence, length)
            if snapshot:
                self._snapshot(slot, sequence, length)

    def seat(self, slot: int, sequence: TokenSequence, prompt: SharedPrompt) -> None:
        """For a sequence whose prompt the slot now holds."""
        self.prompts[slot], self.running[slot] = prompt, sequence
        if self._prefixes:
            self._prefixes.note(slot, sequence)

    def vacate(self, sequence: TokenSequence) -> bool:
        """Whether it had a slot. The slot keeps its tokens, for others to reuse."""
        count = len(self.running)
        self.running = {slot: other for slot, other in self.running.items() if other is not sequence}
        return len(self.running) < count

    def preempt(self, by_age: Iterable[TokenSequence]) -> TokenSequence | None:
        """Makes room for each sequence's next token. If there is none, it evicts and returns the youngest."""
        if self._budget is None:
            return None
        wanted = {slot: sequence.position + 1 for slot, sequence in self.running.items()}
        if self._budget.fits(wanted):
            for slot in self._budget.claim(wanted, self._free()):
                self._evict(slot)
            return None
        order = list(by_age)
        slot = max(self.running, key=lambda each: order.index(self.running[each]))
        self._evict(slot)
        return self.running.pop(slot)

    def compact(self) -> None:
        """Moves the running sequences into adjacent slots, as far as the budget allows."""
        running = self.running
        while (last := max(running)) - (first := min(running)) >= len(running):
            gap = next(slot for slot in range(first, last) if slot not in running)
            if not self._copy(last, gap, running[last], running[last].position):
                return
            if self._prefixes:  # the copy stops here, and the sequence grows on
                self._prefixes.forget(last)
            self.seat(gap, running.pop(last), self.prompts[last])

    def close(self) -> None:
        """A stream that is kept must not keep old engines loaded."""
        vars(self).pop("_executor", None)

    def _free(self) -> list[int]:
        taken = self.running.keys() | self.in_flight
        return [slot for slot in range(self._executor.slots) if slot not in taken]

    def _room_for(self, sequence: TokenSequence) -> int:
        """In tokens."""
        return sequence.position + 1 + min(sequence.remaining, self._lookahead)

    def _copy(self, source: int, slot: int, sequence: TokenSequence, useful: int) -> bool:
        """A whole slot, for its first `useful` tokens. False if that would take too much of the budget."""
        if self._budget:
            tokens = max(self._executor.length(source), room := self._room_for(sequence))
            if tokens > max(room, 2 * useful) or not self._fits({source: 0, slot: tokens}):
                return False
            self._make_room(slot, tokens, keeps=False, spared=source)
        self._executor.fork(source, slot)
        return True

    def _snapshot(self, slot: int, sequence: TokenSequence, length: int) -> None:
        """Copies a slot that holds `length` tokens to an idle one."""
        assert self._prefixes
        if not (idle := self._free()):
            return
        if not self._fits({(spare := self._prefixes.least_useful(idle)): length}):
            return
        self._make_room(spare, length, keeps=False, spared=slot)
        self._prefixes.forget(spare)
        self.prompts.pop(spare, None)
        self._executor.fork(slot, spare)
        self._prefixes.note(spare, sequence, length)

    def _fits(self, more: Mapping[int, int]) -> bool:
        """Whether these slots can hold that many tokens, beside every slot that is in use."""
        taken = dict.fromkeys(self.running.keys() | self.in_flight, 0)
        return self._budget is None or self._budget.fits(taken | {**more})

    def _make_room(self, slot: int, tokens: int, keeps: bool, spared: int | None = None) -> None:
        """Frees idle slots, but for `spared`; and this one, unless its new sequence `keeps` what is there."""
        if self._budget:
            if not keeps and self._budget.is_oversized(slot, tokens):
                self._evict(slot)
            for each in self._budget.claim({slot: tokens}, set(self._free()) - {spared}):
                self._evict(each)

    def _evict(self, slot: int) -> None:
        assert self._budget
        self.prompts.pop(slot, None)
        if self._prefixes:
            self._prefixes.forget(slot)
        self._executor.free(slot)
        self._budget.release(slot)
