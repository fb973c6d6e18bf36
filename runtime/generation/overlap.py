"""Keeps several requests in flight, each at another stage: frames in order, and answers in groups."""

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


def frames(pipeline: Executor, requests: Iterable[Arrays], in_flight: int) -> Iterator[Arrays]:
    """The results in order. A request is read only when there is room for it."""
    flying: deque[Future[Arrays]] = deque()
    source = iter(requests)
    while True:
        while flying and (len(flying) >= in_flight or flying[0].done()):
            yield flying.popleft().result()
        try:
            arrays = next(source)
        except StopIteration:
            break
        except Exception:  # the requests before a bad one still get their results
            yield from (future.result() for future in flying)
            raise
        # A camera fills the same buffer again.
        flying.append(pipeline.submit_forward({name: array.copy() for name, array in arrays.items()}))
    while flying:
        yield flying.popleft().result()


@dataclass(frozen=True, eq=False)
class _Flight:
    passes: "list[Future[np.ndarray]]"  # the last has a row of logits for each answer
    answers: dict[int, TokenSequence]  # by slot
    prompt: SharedPrompt | None = None  # if it is a prefill


class PipelinedScheduler(Scheduler):
    """Prompts enter as slots come free, beside up to `groups` decode passes. Work goes on between steps."""

    _LOOKAHEAD = sys.maxsize  # an answer in flight cannot be preempted, so each has room to its end

    def __init__(self, *arguments: Any, groups: int, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._groups = groups
        self._flights: list[_Flight] = []
        self._returned_s = 0.0

    def close(self) -> None:
        wait([flight.passes[-1] for flight in self._flights])
        super().close()

    def step(self) -> list[TokenSequence]:
        """Starts all that can start, and waits for one pass. Returns the answers that grew."""
        if self._flights:
            self._busy_s += self._clock() - self._returned_s
        grown = super().step()
        self._returned_s = self._clock()
        return grown

    def _advance(self) -> list[TokenSequence]:
        if not self._flights and len(self) <= 1:  # nothing to overlap, and it may speculate
            return super()._advance()
        self._speculator = None
        if started := self._send_prompts():
            return [started]
        self._send_groups()
        done, _ = wait([flight.passes[-1] for flight in self._flights], return_when=FIRST_COMPLETED)
        return self._land(next(flight for flight in self._flights if flight.passes[-1] in done))

    def _free_slots(self) -> list[int]:
        """An answer that was removed in flight keeps its slot until that pass is back."""
        return [slot for slot in super()._free_slots() if slot not in self._flying_slots()]

    def _flying_slots(self) -> set[int]:
        return {slot for flight in self._flights for slot in flight.answers}

    def _send_prompts(self) -> TokenSequence | None:
        """Returns an answer that could start from another sample's prefill."""
        while self._can_start():
            answer, prompt = self._waiting[0]
            if any(flight.prompt is prompt for flight in self._flights):
                break
            if prompt.logits is not None and prompt in self._prompts.values():
                return self._start_next()
            self._waiting.popleft()
            slot, kept = self._prepare(answer, self._free_slots())
            self._running[slot] = answer
            passes = self._pipeline.submit_prefill(slot, prompt.ids[kept:], kept, prompt.samplers(answer))
            self._flights.append(_Flight(passes, {slot: answer}, prompt))
        return None

    def _send_groups(self) -> None:
        flying = self._flying_slots()
        ready = sorted(item for item in self._running.items() if item[0] not in flying)
        size = -(-len(self._running) // self._groups)
        while ready and sum(flight.prompt is None for flight in self._flights) < self._groups:
            group, ready = dict(ready[:size]), ready[size:]
            chunks = [Chunk(slot, answer.position, 1) for slot, answer in group.items()]
            ids = [answer.ids[-1] for answer in group.values()]
            self._flights.append(
                _Flight([self._pipeline.submit(ids, chunks, DECODE, [*group.values()])], group)
            )

    def _land(self, flight: _Flight) -> list[TokenSequence]:
        self._flights.remove(flight)
        try:
            *_, rows = [future.result() for future in flight.passes]
        except Exception:  # their slots hold half a pass
            for answer in flight.answers.values():
                self.remove(answer)
            raise
        grown = []
        for (slot, answer), logits in zip(flight.answers.items(), rows, strict=True):
            if flight.prompt:
                flight.prompt.keep(logits)
                self._prompts[slot] = flight.prompt
            if self._running.get(slot) is answer:
                answer.take(logits)
                if flight.prompt:
                    self._seat(slot, answer, flight.prompt)
                grown.append(answer)
        return grown
