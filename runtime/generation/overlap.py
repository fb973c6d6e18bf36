"""A scheduler that keeps several steps in flight, each at another stage or replica."""

import sys
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..engines.base import Arrays
from ..format.image_tokens import ImageTile
from ..format.phases import DECODE, PREFILL
from .decode_pass import DecodePass
from .pipelined_prefill import piece_tokens
from .prefill import Prefill
from .scheduler import Scheduler
from .sequence import TokenSequence


@dataclass(eq=False)
class _InFlight:
    result: "Future[Any]"
    take: Callable[[Any], list[TokenSequence]]  # is given the result, and returns those that grew
    sequences: dict[int, TokenSequence]  # by slot
    prefill: Prefill | None = None  # that it is a part of; None if it decodes
    is_awaited: bool = False  # by the rest of that prefill


def _take_tile(tile: ImageTile, outputs: Arrays) -> list[TokenSequence]:
    tile.take(outputs)
    return []


class PipelinedScheduler(Scheduler):
    """Prompts enter as slots come free, beside up to `microbatches` decode passes.

    A step starts all that can start, and waits for one pass. Work goes on between steps.
    """

    _LOOKAHEAD = sys.maxsize  # a sequence in flight cannot be preempted, so each has room to its end

    def __init__(self, *arguments: Any, microbatches: int, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._microbatches = microbatches
        self._in_flight: list[_InFlight] = []

    def close(self) -> None:
        wait([each.result for each in self._in_flight])
        self._in_flight = []
        super().close()

    @property
    def _is_working(self) -> bool:
        return bool(self._in_flight) or super()._is_working

    def _advance(self) -> list[TokenSequence]:
        lone = len(self) <= 1 and not self._in_flight
        if self._pipelined or (lone and not self._prefills):  # nothing to overlap, and it may speculate
            return super()._advance()
        if self._sizer:  # ahead of the chunks, in each device's queue
            self._send_microbatches()
        while (entry := self._first_waiting()) and self._slots.can_admit(entry[0]):
            if any(each.prompt is entry[1] for each in self._prefills):
                break
            if started := self._admit(entry):
                return [started]
        self._send_prompts()
        self._send_microbatches()
        done, _ = wait([each.result for each in self._in_flight], return_when=FIRST_COMPLETED)
        return self._land(next(each for each in self._in_flight if each.result in done))

    def _send_prompts(self) -> None:
        """A server keeps just enough chunks in flight to fill the devices: tokens queue behind them."""
        sizer, running, executor = self._sizer, self._decoding().values(), self._executor
        if sizer and running and not any(map(sizer.knows, running)):
            return
        limit_s = sizer.limit_s(running) if sizer and running else None
        each_most = len(executor.devices) if sizer else sys.maxsize
        for prefill in self._prefills:
            while prefill.left:
                parts = [each for each in self._in_flight if each.prefill]
                own = [each for each in parts if each.prefill is prefill]
                full = len(own) >= each_most or len(parts) >= each_most * executor.replicas
                if full or any(each.is_awaited for each in own):
                    break
                self._send_part(prefill, limit_s)

    def _send_part(self, prefill: Prefill, limit_s: float | None) -> None:
        executor, sequences, start = self._executor, {prefill.slot: prefill.sequence}, self._clock()
        if prefill.encoder_input is not None:
            encoded, prefill.encoder_input = executor.submit_encode(prefill.slot, prefill.encoder_input), None
            self._send(_InFlight(encoded, lambda _: [], sequences, prefill, is_awaited=True))
            return
        if tile := prefill.next_tile():
            seen = executor.submit_forward(tile.inputs())
            self._send(_InFlight(seen, partial(_take_tile, tile), sequences, prefill, is_awaited=True))
            return
        sizer = self._sizer
        count = piece_tokens(prefill, executor) if len(self) == 1 else executor.prefill_chunk
        if sizer and limit_s is not None:
            count = sizer.tokens(limit_s, prefill.position)
        piece = prefill.next_piece(count)
        chunk = piece.chunk

        def take(rows: np.ndarray) -> list[TokenSequence]:
            if sizer and limit_s is not None:  # with its time in the queues, as a token behind it would wait
                seconds = self._clock() - start
                sizer.note_chunk(chunk.count, chunk.position, seconds, limit_s, chunk.count == count)
            return self._take_piece(prefill, piece, rows)

        if piece.is_last and chunk.keep == 1:
            result = executor.submit_last(piece.ids, chunk, piece.sampling)
        else:
            result = executor.submit(piece.ids, [chunk], PREFILL, piece.sampling)
        self._send(_InFlight(result, take, sequences, prefill, piece.is_awaited))

    def _send_microbatches(self) -> None:
        running = self._decoding()
        ready = sorted(item for item in running.items() if item[0] not in self._slots.in_flight)
        size = -(-len(self._slots.running) // self._microbatches)
        while ready and sum(each.prefill is None for each in self._in_flight) < self._microbatches:
            batch, ready = dict(ready[:size]), ready[size:]
            self._send_microbatch(batch)

    def _send_microbatch(self, batch: dict[int, TokenSequence]) -> None:
        each, start = DecodePass(batch), self._clock()
        usual = not any(other.prefill for other in self._in_flight)

        def take(rows: np.ndarray) -> list[TokenSequence]:
            if self._sizer and usual:
                self._sizer.note_decode(each.sequences, self._clock() - start)
            return self._take_tokens(each, rows)

        self._send(
            _InFlight(self._executor.submit(each.ids, each.chunks, DECODE, each.sampling), take, batch)
        )

    def _send(self, work: _InFlight) -> None:
        self._in_flight.append(work)
        self._slots.in_flight.update(work.sequences)

    def _land(self, landed: _InFlight) -> list[TokenSequence]:
        try:
            result = landed.result.result()
        except Exception:  # their slots hold half a pass, on which any later piece has built
            spoilt = [each for each in self._in_flight if each.sequences.keys() & landed.sequences]
            wait([each.result for each in spoilt])
            self._retire(spoilt)
            for sequence in landed.sequences.values():
                self.remove(sequence)
            raise
        self._retire([landed])
        return landed.take(result)

    def _retire(self, landed: list[_InFlight]) -> None:
        self._in_flight = [each for each in self._in_flight if each not in landed]
        self._slots.in_flight = {slot for each in self._in_flight for slot in each.sequences}
