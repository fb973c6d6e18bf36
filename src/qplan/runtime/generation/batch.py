"""Answers that share passes of the model. They may join and leave between any two steps."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..engines import Chunk
from ..errors import BundleError
from ..speculation.draft import Draft
from ..speculation.pacing import PassCosts
from ..speculation.speculator import Speculator
from ..stepping.stepper import DECODE, Stepper, Takers
from .answer import Answer, Choice
from .prefixes import Prefixes


@dataclass(eq=False)
class SharedPrompt:
    """What the samples of one request share."""

    ids: Sequence[int]
    logits: np.ndarray | None = None  # of its last token
    samples: int = 0

    def takers(self, answer: Answer) -> Takers:
        """Several samples need the logits themselves."""
        return [answer] if self.samples == 1 else None

    def keep(self, row: np.ndarray | Choice) -> None:
        self.logits = None if isinstance(row, Choice) else row


class Batch:
    """Takes over the pipeline's slots. Answers beyond their number wait, and start as slots come free."""

    def __init__(
        self,
        pipeline: Stepper,
        costs: PassCosts,
        draft: Draft | None = None,
        clock: Callable[[], float] = time.perf_counter,
        reuse: bool = False,
    ) -> None:
        """With `reuse`, a prompt skips whatever beginning of it an earlier answer has left in a slot."""
        self._prefixes = Prefixes() if reuse else None
        self._pipeline, self._costs, self._draft, self._clock = pipeline, costs, draft, clock
        self._waiting: deque[tuple[Answer, SharedPrompt]] = deque()
        self._running: dict[int, Answer] = {}  # by slot
        self._prompts: dict[int, SharedPrompt] = {}  # by slot; it stays there after its answer has left
        self._joined_s: dict[Answer, float] = {}
        self._busy_s = 0.0  # time between steps is the caller's, not the model's
        self._speculator: Speculator | None = None
        self._closed = False
        # ONNX Runtime reads the weights once for each run of neighbouring slots.
        self._needs_neighbours = any(
            engine.stage.backend == "onnx" and engine.stage.caches for engine in pipeline.routes[DECODE]
        )

    def __len__(self) -> int:
        """The answers that have not ended."""
        return len(self._joined_s)

    def add(self, samples: Sequence[Answer]) -> None:
        """Samples of a request share its prefill: if they stand together, or while a slot still holds it."""
        for index, answer in enumerate(samples):
            if not index or answer.request is not samples[index - 1].request:
                held = (each for each in self._prompts.values() if each.ids is answer.request.prompt)
                prompt = next(held, SharedPrompt(answer.request.prompt))
            prompt.samples += 1
            self._waiting.append((answer, prompt))
            self._joined_s[answer] = self._busy_s

    def remove(self, answer: Answer) -> None:
        """Gives up on an answer. One that ends leaves by itself."""
        self._joined_s.pop(answer, None)
        self._running = {slot: other for slot, other in self._running.items() if other is not answer}
        if not answer.ids:
            self._waiting = deque(entry for entry in self._waiting if entry[0] is not answer)

    def close(self) -> None:
        """For when something else takes the slots: its answers must not go on from another's cache."""
        self._closed, self._speculator = True, None
        vars(self).pop("_pipeline", None)  # a stream that is kept must not keep old engines loaded

    def step(self) -> list[Answer]:
        """Starts one waiting answer, or else runs one pass for all the others. Returns those that grew."""
        if self._closed:
            raise BundleError("a later request has taken over this one's cache; finish each before the next")
        start = self._clock()
        grown = self._advance()
        self._busy_s += self._clock() - start
        for answer in grown:
            answer.last_token_s = self._busy_s - self._joined_s[answer]
            if len(answer.ids) == 1:
                answer.first_token_s = answer.last_token_s
            if answer.finish:
                self.remove(answer)
        return grown

    def _advance(self) -> list[Answer]:
        if self._waiting and self._free_slots():
            return [self._start_next()]
        if len(self._running) == 1:
            return [self._decode_one()]
        return self._decode_all() if self._running else []

    def _free_slots(self) -> list[int]:
        return [slot for slot in range(self._pipeline.slots) if slot not in self._running]

    def _start_next(self) -> Answer:
        """A slot that has run a sample of this prompt still begins with it; decoding rewinds to there."""
        (answer, prompt), free = self._waiting[0], self._free_slots()
        holders = [slot for slot, held in self._prompts.items() if held is prompt]
        if prompt.logits is None or not holders:
            slot, kept = self._prepare(answer, free)
            prompt.keep(
                row := self._pipeline.prefill(slot, prompt.ids[kept:], kept, takers=prompt.takers(answer))[0]
            )
        else:
            row = prompt.logits
            slot = next((slot for slot in holders if slot in free), free[0])
            if slot not in holders:
                self._pipeline.fork(holders[0], slot)
        answer.take(row)
        self._seat(slot, answer, prompt)
        self._waiting.popleft()
        return answer

    def _prepare(self, answer: Answer, free: Sequence[int]) -> tuple[int, int]:
        """A slot for its prompt, and the number of its tokens that are there already."""
        slot, kept = free[0], 0
        if answer.request.source:
            self._prompts.pop(slot, None)
            return slot, answer.request.source.load(self._pipeline, slot)
        if self._prefixes:
            slot, source, kept = self._prefixes.place(answer.request.prompt, free)
            self._prefixes.forget(slot)
            if kept and source != slot:
                self._pipeline.fork(source, slot)
        self._prompts.pop(slot, None)
        answer.reused_tokens = kept
        return slot, kept

    def _seat(self, slot: int, answer: Answer, prompt: SharedPrompt) -> None:
        self._prompts[slot], self._running[slot] = prompt, answer
        if self._prefixes:
            self._prefixes.note(slot, answer)

    def _decode_one(self) -> Answer:
        """Only a lone answer speculates: several already share the cost of reading the weights."""
        ((slot, answer),) = self._running.items()
        if not answer.request.speculation:
            return self._decode_all()[0]
        if self._speculator is None or self._speculator.answer is not answer:
            self._speculator = Speculator(answer, self._pipeline, self._costs, self._draft, self._clock)
        self._speculator.advance(slot)
        return answer

    def _decode_all(self) -> list[Answer]:
        self._speculator = None  # it would miss these tokens
        if self._needs_neighbours:
            self._close_gaps()
        running = sorted(self._running.items())
        answers, chunks = [a for _, a in running], [Chunk(slot, a.position, 1) for slot, a in running]
        rows = self._pipeline.step([answer.ids[-1] for answer in answers], chunks, DECODE, answers)
        for answer, logits in zip(answers, rows, strict=True):
            answer.take(logits)
        return answers

    def _close_gaps(self) -> None:
        while (last := max(self._running)) - (first := min(self._running)) >= len(self._running):
            gap = next(slot for slot in range(first, last) if slot not in self._running)
            self._pipeline.fork(last, gap)
            if self._prefixes:  # the copy stops here, and the answer grows on
                self._prefixes.forget(last)
            self._seat(gap, self._running.pop(last), self._prompts[last])
