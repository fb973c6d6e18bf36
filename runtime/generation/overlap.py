"""Keeps several requests in flight, each at another stage: frames in order, and sequences in groups."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..engines import Chunk
from ..engines.base import Arrays
from ..executor.base import DECODE, Executor
from .scheduler import Scheduler, SharedPrompt
from .sequence import TokenSequence


def frames(executor: Executor, requests: Iterable[Arrays], in_flight: int) -> Iterator[Arrays]:
    """The results in order. A request is read only when there is room for it."""
    pending: deque[Future[Arrays]] = deque()
    source = iter(requests)
    while True:
        while pending and (len(pending) >= in_flight or pending[0].done()):
            yield pending.popleft().result()
        try:
            arrays = next(source)
        except StopIteration:
            break
        except Exception:  # the requests before a bad one still get their results
            yield from (future.result() for future in pending)
            raise
        # A camera fills the same buffer again.
        pending.append(executor.submit_forward({name: array.copy() for name, array in arrays.items()}))
    while pending:
        yield pending.popleft().result()


@dataclass(frozen=True, eq=False)
class _InFlightStep:
    passes: "list[Future[np.ndarray]]"  # the last has a row of logits for each sequence
    sequences: dict[int, TokenSequence]  # by slot
    prompt: SharedPrompt | None = None  # if it is a prefill


class PipelinedScheduler(Scheduler):
    """Prompts enter as slots come free, beside up to `groups` decode passes. Work goes on between steps."""

    _LOOKAHEAD = sys.maxsize  # a sequence in flight cannot be preempted, so each has room to its end

    def __init__(self, *arguments: Any, groups: int, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._groups = groups
        self._in_flight: list[_InFlightStep] = []
        self._returned_s = 0.0

    def close(self) -> None:
        wait([step.passes[-1] for step in self._in_flight])
        super().close()

    def step(self) -> list[TokenSequence]:
        """Starts all that can start, and waits for one pass. Returns the sequences that grew."""
        if self._in_flight:
            self._busy_s += self._clock() - self._returned_s
        grown = super().step()
        self._returned_s = self._clock()
        return grown

    def _advance(self) -> list[TokenSequence]:
        if not self._in_flight and len(self) <= 1:  # nothing to overlap, and it may speculate
            return super()._advance()
        self._speculator = None
        if started := self._send_prompts():
            return [started]
        self._send_groups()
        done, _ = wait([step.passes[-1] for step in self._in_flight], return_when=FIRST_COMPLETED)
        return self._land(next(step for step in self._in_flight if step.passes[-1] in done))

    def _free_slots(self) -> list[int]:
        """A sequence that was removed in flight keeps its slot until that pass is back."""
        return [slot for slot in super()._free_slots() if slot not in self._slots_in_flight()]

    def _slots_in_flight(self) -> set[int]:
        return {slot for step in self._in_flight for slot in step.sequences}

    def _send_prompts(self) -> TokenSequence | None:
        """Returns a sequence that could start from another sample's prefill."""
        while self._can_start():
            sequence, prompt = self._waiting[0]
            if any(step.prompt is prompt for step in self._in_flight):
                break
            if prompt.logits is not None and prompt in self._prompts.values():
                return self._start_next()
            self._waiting.popleft()
            slot, kept = self._prepare(sequence, self._free_slots())
            self._running[slot] = sequence
            passes = self._executor.submit_prefill(slot, prompt.ids[kept:], kept, prompt.samplers(sequence))
            self._in_flight.append(_InFlightStep(passes, {slot: sequence}, prompt))
        return None

    def _send_groups(self) -> None:
        pending = self._slots_in_flight()
        ready = sorted(item for item in self._running.items() if item[0] not in pending)
        size = -(-len(self._running) // self._groups)
        while ready and sum(step.prompt is None for step in self._in_flight) < self._groups:
            group, ready = dict(ready[:size]), ready[size:]
            chunks = [Chunk(slot, sequence.position, 1) for slot, sequence in group.items()]
            ids = [sequence.ids[-1] for sequence in group.values()]
            self._in_flight.append(
                _InFlightStep([self._executor.submit(ids, chunks, DECODE, [*group.values()])], group)
            )

    def _land(self, step: _InFlightStep) -> list[TokenSequence]:
        self._in_flight.remove(step)
        try:
            *_, rows = [future.result() for future in step.passes]
        except Exception:  # their slots hold half a pass
            for sequence in step.sequences.values():
                self.remove(sequence)
            raise
        grown = []
        for (slot, sequence), logits in zip(step.sequences.items(), rows, strict=True):
            if step.prompt:
                step.prompt.keep(logits)
                self._prompts[slot] = step.prompt
            if self._running.get(slot) is sequence:
                sequence.take(logits)
                if step.prompt:
                    self._seat(slot, sequence, step.prompt)
                grown.append(sequence)
        return grown
