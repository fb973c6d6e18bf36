"""Continuous batching: sequences share passes of the model, and may join and leave between any two steps."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from ..engines import Chunk, spec_of
from ..errors import BundleError
from ..executor.base import Executor
from ..format.phases import DECODE
from .budget import CacheBudget
from .prefix_cache import PrefixCache
from .sequence import Choice, TokenSequence, sampling_of
from .shared_prompt import SharedPrompt
from .slots import SlotAllocator
from .speculation.draft import DraftModel
from .speculation.pacing import PassCosts
from .speculation.speculator import Speculator


class Scheduler:
    """Takes over the executor's slots. Sequences beyond their number wait, and start as slots come free.

    Under a `budget` they also wait for memory. When the running ones outgrow it, the latest is preempted:
    its slot is freed, and it later reads its inputs again.
    """

    _LOOKAHEAD = 64  # tokens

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
        """`reuse` turns prefix caching on, and `watch` encloses each pass."""
        self._executor, self._costs, self._draft, self._clock = executor, costs, draft, clock
        self._watch = watch or contextlib.nullcontext()
        self._prefixes = PrefixCache() if reuse else None
        self._slots = SlotAllocator(executor, budget, self._prefixes, self._LOOKAHEAD)
        self._waiting: deque[tuple[TokenSequence, SharedPrompt]] = deque()
        self._joined_s: dict[TokenSequence, float] = {}
        self._busy_s = 0.0  # time between steps is the caller's, not the model's
        self._speculator: Speculator | None = None
        self._closed = False
        self._compacts = any(
            spec_of(each.stage).needs_adjacent_slots and each.stage.caches for each in executor.routes[DECODE]
        )

    def __len__(self) -> int:
        """The sequences that have not ended."""
        return len(self._joined_s)

    def add(self, samples: Sequence[TokenSequence]) -> None:
        """Samples of a request share its prefill: if they stand together, or while a slot still holds it."""
        for index, sequence in enumerate(samples):
            request = sequence.request
            if not index or request is not samples[index - 1].request:
                held = (each for each in self._slots.prompts.values() if each.ids is request.prompt)
                prompt = next(held, SharedPrompt(request.prompt, request.open_token))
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
        if not self._slots.vacate(sequence):
            self._waiting = deque(entry for entry in self._waiting if entry[0] is not sequence)

    def close(self) -> None:
        """For when something else takes the slots: its sequences must not go on from another's cache."""
        self._closed, self._speculator = True, None
        self._slots.close()
        vars(self).pop("_executor", None)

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
            return [self._start_shared() or self._start_with_prefill()]
        while preempted := self._slots.preempt(self._joined_s):
            prompt = SharedPrompt([*preempted.request.prompt, *preempted.ids], samples=1)
            self._waiting.appendleft((preempted, prompt))
        if len(self._slots.running) == 1:
            return [self._decode_one()]
        return self._decode_all() if self._slots.running else []

    def _can_start(self) -> bool:
        return bool(self._waiting) and self._slots.can_admit(self._waiting[0][0])

    def _start_shared(self) -> TokenSequence | None:
        """Starts the first waiting sequence, if it can take another sample's prefill."""
        sequence, prompt = self._waiting[0]
        if (slot := self._slots.share(sequence, prompt)) is None:
            return None
        assert prompt.logits is not None
        return self._start(slot, prompt.logits)

    def _start_with_prefill(self) -> TokenSequence:
        (sequence, prompt), executor = self._waiting[0], self._executor
        slot, held = self._slots.allocate(sequence)
        if sequence.request.encoder_input is not None:
            executor.encode(slot, sequence.request.encoder_input)
        if prompt.open_token:
            held = prompt.open_token.position
            prompt.fill(executor.prefill(slot, prompt.ids[:held])[0])
        row = executor.prefill(slot, prompt.ids[held:], held, sampling=prompt.sampling(sequence))[0]
        prompt.keep(row)
        return self._start(slot, row)

    def _start(self, slot: int, row: np.ndarray | Choice) -> TokenSequence:
        sequence, prompt = self._waiting[0]
        sequence.take(row)
        self._slots.seat(slot, sequence, prompt)
        self._waiting.popleft()
        return sequence

    def _decode_one(self) -> TokenSequence:
        """Only a lone sequence speculates: several already share the cost of reading the weights."""
        ((slot, sequence),) = self._slots.running.items()
        if not sequence.request.speculation:
            return self._decode_all()[0]
        if self._speculator is None or self._speculator.sequence is not sequence:
            self._speculator = Speculator(sequence, self._executor, self._costs, self._draft, self._clock)
        self._speculator.advance(slot)
        return sequence

    def _decode_all(self) -> list[TokenSequence]:
        self._speculator = None  # it would miss these tokens
        if self._compacts:
            self._slots.compact()
        running = sorted(self._slots.running.items())
        sequences, chunks = [s for _, s in running], [Chunk(slot, s.position, 1) for slot, s in running]
        rows = self._executor.step([s.ids[-1] for s in sequences], chunks, DECODE, sampling_of(sequences))
        for sequence, logits in zip(sequences, rows, strict=True):
            sequence.take(logits)
        return sequences
