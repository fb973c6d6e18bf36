"""A scheduler that keeps several steps in flight, each at another stage or replica."""

import sys
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any

from ..engines import Chunk
from ..format.phases import DECODE
from .scheduler import Scheduler
from .sequence import TokenSequence, sampling_of
from .shared_prompt import SharedPrompt

# Work that yields the passes that it waits for, is sent the last one's result, and returns those that grew.
_Work = Generator[Sequence["Future[Any]"], Any, list[TokenSequence]]


@dataclass(eq=False)
class _InFlight:
    work: _Work
    passes: Sequence["Future[Any]"]
    sequences: dict[int, TokenSequence]  # by slot
    prompt: SharedPrompt | None  # that it reads; None if it decodes


class PipelinedScheduler(Scheduler):
    """Prompts enter as slots come free, beside up to `groups` decode passes. Work goes on between steps."""

    _LOOKAHEAD = sys.maxsize  # a sequence in flight cannot be preempted, so each has room to its end

    def __init__(self, *arguments: Any, groups: int, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._groups = groups
        self._in_flight: list[_InFlight] = []
        self._returned_s = 0.0

    def close(self) -> None:
        wait([each.passes[-1] for each in self._in_flight])
        self._in_flight = []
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
        done, _ = wait([each.passes[-1] for each in self._in_flight], return_when=FIRST_COMPLETED)
        return self._resume(next(each for each in self._in_flight if each.passes[-1] in done))

    def _send_prompts(self) -> TokenSequence | None:
        """Returns a sequence that could start from another sample's prefill."""
        while self._can_start():
            sequence, prompt = self._waiting[0]
            if any(each.prompt is prompt for each in self._in_flight):
                break
            if self._start_shared():
                return sequence
            self._waiting.popleft()
            slot, held = self._slots.allocate(sequence)
            self._slots.running[slot] = sequence
            self._send(self._read_prompt(slot, held, sequence, prompt), {slot: sequence}, prompt)
        return None

    def _send_groups(self) -> None:
        slots = self._slots
        ready = sorted(item for item in slots.running.items() if item[0] not in slots.in_flight)
        size = -(-len(slots.running) // self._groups)
        while ready and sum(each.prompt is None for each in self._in_flight) < self._groups:
            group, ready = dict(ready[:size]), ready[size:]
            self._send(self._decode(group), group, None)

    def _read_prompt(self, slot: int, held: int, sequence: TokenSequence, prompt: SharedPrompt) -> _Work:
        executor = self._executor
        if sequence.request.encoder_input is not None:
            yield [executor.submit_encode(slot, sequence.request.encoder_input)]
        if prompt.open_token:
            held = prompt.open_token.position
            (logits,) = yield executor.submit_prefill(slot, prompt.ids[:held])
            prompt.fill(logits)
        (row,) = yield executor.submit_prefill(slot, prompt.ids[held:], held, prompt.sampling(sequence))
        prompt.keep(row)
        self._slots.prompts[slot] = prompt
        if self._slots.running.get(slot) is not sequence:  # it was removed meanwhile
            return []
        sequence.take(row)
        self._slots.seat(slot, sequence, prompt)
        return [sequence]

    def _decode(self, group: dict[int, TokenSequence]) -> _Work:
        sequences, chunks = [*group.values()], [Chunk(slot, s.position, 1) for slot, s in group.items()]
        ids = [sequence.ids[-1] for sequence in sequences]
        rows = yield [self._executor.submit(ids, chunks, DECODE, sampling_of(sequences))]
        grown = []
        for (slot, sequence), row in zip(group.items(), rows, strict=True):
            if self._slots.running.get(slot) is sequence:
                sequence.take(row)
                grown.append(sequence)
        return grown

    def _send(self, work: _Work, sequences: dict[int, TokenSequence], prompt: SharedPrompt | None) -> None:
        self._in_flight.append(_InFlight(work, next(work), sequences, prompt))
        self._slots.in_flight.update(sequences)

    def _resume(self, landed: _InFlight) -> list[TokenSequence]:
        try:
            *_, result = [future.result() for future in landed.passes]
            landed.passes = landed.work.send(result)
        except StopIteration as end:
            self._retire(landed)
            return end.value
        except Exception:  # their slots hold half a pass
            self._retire(landed)
            for sequence in landed.sequences.values():
                self.remove(sequence)
            raise
        return []

    def _retire(self, landed: _InFlight) -> None:
        self._in_flight.remove(landed)
        self._slots.in_flight.difference_update(landed.sequences)
