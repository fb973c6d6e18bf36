"""Continuous batching: sequences share passes of the model, and may join and leave between any two steps."""

import contextlib
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence

import numpy as np

from ..engines import spec_of
from ..errors import BundleError
from ..executor.base import Executor
from ..format.phases import DECODE, PREFILL
from .budget import CacheBudget
from .chunk_size import ChunkSizer
from .decode_pass import DecodePass
from .pipelined_prefill import PipelinedPrefill
from .prefill import Prefill, PromptPiece, SharedPrompt
from .prefix_cache import PrefixCache
from .sequence import Choice, TokenSequence
from .slots import SlotAllocator
from .speculation.draft import DraftModel
from .speculation.pacing import PassCosts
from .speculation.speculator import Speculator

_Waiting = tuple[TokenSequence, SharedPrompt]
_SHORTER = 4  # times; a prompt that is this much shorter than the rest of another goes ahead of it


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
        self._waiting: deque[_Waiting] = deque()
        self._prefills: list[Prefill] = []  # the first is read next; each has its slot already
        self._pipelined: PipelinedPrefill | None = None  # that one's pieces, while any are in flight
        self._sizer: ChunkSizer | None = None
        self._joined_s: dict[TokenSequence, float] = {}
        self._busy_s = 0.0  # time between steps is the caller's, not the model's
        self._returned_s = 0.0  # from the last step, if that left work in flight
        self._held_up_s = 0.0  # since the running sequences last grew
        self._speculator: Speculator | None = None
        self._closed = False
        self._compacts = any(
            spec_of(each.stage).needs_adjacent_slots and each.stage.caches for each in executor.routes[DECODE]
        )
        self.work: Counter[TokenSequence] = Counter()  # the tokens that the last step read for each

    def __len__(self) -> int:
        """The sequences that have not ended."""
        return len(self._joined_s)

    def interleave(self) -> None:
        """Makes it fair, for a server: sequences go on while prompts are read, and short prompts go first.

        Otherwise prompts come first, in order and in whole chunks, which ends a batch soonest.
        """
        stages = [engine.stage for engine in self._executor.routes[PREFILL]]
        self._sizer = ChunkSizer(stages, self._executor.prefill_chunk)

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
        """Gives up on a sequence, even amid its prefill. One that ends leaves by itself."""
        self._joined_s.pop(sequence, None)
        if self._pipelined and self._pipelined.prefill.sequence is sequence:
            self._end_pipelined(self._pipelined)
        self._end_prefill(sequence)
        if not self._slots.vacate(sequence):
            self._waiting = deque(entry for entry in self._waiting if entry[0] is not sequence)

    def close(self) -> None:
        """For when something else takes the slots: its sequences must not go on from another's cache."""
        if self._pipelined:
            self._pipelined.drain()
        self._closed, self._speculator, self._pipelined = True, None, None
        self._slots.close()
        vars(self).pop("_executor", None)

    def step(self) -> list[TokenSequence]:
        """Reads a chunk of a prompt, advances the running sequences, or both. Returns those that grew."""
        if self._closed:
            raise BundleError("a later request has taken over this one's cache; finish each before the next")
        start = self._returned_s if self._is_working else self._clock()
        self.work.clear()
        with self._watch:
            grown = self._advance()
        self._returned_s = self._clock()
        self._busy_s += self._returned_s - start
        for sequence in grown:
            sequence.last_token_s = self._busy_s - self._joined_s[sequence]
            if len(sequence.ids) <= 1:
                sequence.first_token_s = sequence.last_token_s
            if sequence.finish:
                self.remove(sequence)
        return grown

    @property
    def _is_working(self) -> bool:
        """Whether passes go on between steps."""
        return self._pipelined is not None

    def _advance(self) -> list[TokenSequence]:
        if self._pipelined:
            return self._read_pipelined(self._pipelined)
        if self._sizer and self._decoding():
            return self._advance_fairly(self._sizer)
        self._held_up_s = 0.0
        if (started := self._prepare()) is not None:
            return started
        if self._prefills and 0 < self._executor.pipeline_chunk < self._prefills[0].left:
            self._pipelined = PipelinedPrefill(self._prefills[0])
            return self._read_pipelined(self._pipelined)
        if self._prefills:
            return self._read(self._prefills[0].next_piece(self._executor.prefill_chunk), {})
        self._preempt()
        return self._decode()

    def _advance_fairly(self, sizer: ChunkSizer) -> list[TokenSequence]:
        """One step that keeps the running sequences' wait within the sizer's limit."""
        self._preempt()
        running, start = self._decoding(), self._clock()
        if (
            not running
            or not (self._waiting or self._prefills)
            or not all(map(sizer.knows, running.values()))
        ):
            return self._decode()
        limit_s = sizer.limit_s(running.values())
        # Copying a slot or running an encoder cannot be cut up, and takes from the next chunk's time.
        started = self._prepare() if self._held_up_s < limit_s / 2 else None
        self._held_up_s += self._clock() - start
        if started is not None:
            return started
        if not self._prefills or self._held_up_s >= limit_s / 2:
            return self._decode()
        prefill, start = self._prefills[0], self._clock()
        beside = sum([1 + len(each.forced) for each in running.values()]) if self._shares_passes else 0
        piece = prefill.next_piece(count := sizer.tokens(limit_s - self._held_up_s, prefill.position, beside))
        grown, chunk, self._held_up_s = self._read(piece, running), piece.chunk, 0.0
        sizer.note_chunk(chunk.count, chunk.position, self._clock() - start, limit_s, chunk.count == count)
        return grown

    @property
    def _shares_passes(self) -> bool:
        """Whether the same stages prefill and decode. A change of plan may change that."""
        return self._executor.routes[PREFILL] == self._executor.routes[DECODE]

    def _decoding(self) -> dict[int, TokenSequence]:
        """By slot, the sequences whose prompts have been read."""
        reading = [prefill.slot for prefill in self._prefills]
        return {slot: each for slot, each in self._slots.running.items() if slot not in reading}

    def _preempt(self) -> None:
        while sequence := self._slots.preempt(self._joined_s):
            prefill = self._end_prefill(sequence)
            again = SharedPrompt([*sequence.request.prompt, *sequence.ids], samples=1)
            self._waiting.appendleft((sequence, prefill.prompt if prefill else again))

    # Prompts

    def _prepare(self) -> list[TokenSequence] | None:
        """Gets the next prompt ready to be read. If that is a whole step, it returns those that grew."""
        entry = (
            next(filter(self._overtakes, self._waiting), None) if self._prefills else self._first_waiting()
        )
        if entry and self._slots.can_admit(entry[0]) and (started := self._admit(entry)):
            return [started]
        if self._prefills and (tile := self._prefills[0].next_tile()):
            tile.take(self._executor.forward(tile.inputs()))
            self.work[self._prefills[0].sequence] = tile.tokens
            return []
        if not self._prefills or (prefill := self._prefills[0]).encoder_input is None:
            return None
        self._executor.encode(prefill.slot, prefill.encoder_input)
        self.work[prefill.sequence], prefill.encoder_input = 1, None
        return [] if self._sizer else None

    def _first_waiting(self) -> _Waiting | None:
        return self._waiting[0] if self._waiting else None

    def _overtakes(self, entry: _Waiting) -> bool:
        """A prompt yields to others for at most its own length, so it cannot starve."""
        if not (self._sizer and self._prefills):
            return False
        first, length = self._prefills[0], len(entry[1].ids)
        return _SHORTER * length <= first.left and first.yielded + length <= len(first.prompt.ids)

    def _admit(self, entry: _Waiting) -> TokenSequence | None:
        """Gives a sequence its slot. Returns it if another sample's prefill has served, and it has begun."""
        sequence, prompt = entry
        overtakes = self._overtakes(entry)
        if (slot := self._slots.share(sequence, prompt)) is not None:
            assert prompt.logits is not None
            self._waiting.remove(entry)
            return self._start(slot, sequence, prompt, prompt.logits)
        slot, held, snapshot = self._slots.allocate(sequence, reuse=not prompt.lacks_logprobs(sequence))
        self._waiting.remove(entry)
        prefill = Prefill(sequence, prompt, slot, held, snapshot, sequence.request.encoder_input)
        for other in self._prefills if overtakes else ():
            other.yielded += prefill.left
        self._prefills.insert(0 if overtakes else len(self._prefills), prefill)
        return None

    def _read(self, piece: PromptPiece, running: dict[int, TokenSequence]) -> list[TokenSequence]:
        """A piece of the first prompt. The `running` share its pass if they can, or else follow it."""
        executor, prefill = self._executor, self._prefills[0]
        if not running or not self._shares_passes:
            rows = executor.step(piece.ids, [piece.chunk], PREFILL, piece.sampling)
            return self._take_piece(prefill, piece, rows) + self._run(running)
        both = DecodePass(running)
        sampling = [*both.sampling, *piece.sampling] if both.sampling and piece.sampling else None
        rows = executor.step([*both.ids, *piece.ids], [*both.chunks, piece.chunk], DECODE, sampling)
        return self._take_tokens(both, rows) + self._take_piece(prefill, piece, rows[both.rows :])

    def _read_pipelined(self, pipelined: PipelinedPrefill) -> list[TokenSequence]:
        """Takes one piece's result. Nothing else starts beside them, so they run out for a short prompt."""
        overtaken = any(self._overtakes(entry) and self._slots.can_admit(entry[0]) for entry in self._waiting)
        try:
            if pipelined.is_empty or not overtaken:
                pipelined.fill(self._executor)
            piece, rows = pipelined.take()
        except Exception:  # the slot holds half a pass, on which the later pieces have built
            self.remove(pipelined.prefill.sequence)
            if self._prefixes:
                self._prefixes.forget(pipelined.prefill.slot)
            raise
        if pipelined.is_empty:
            self._pipelined = None
        return self._take_piece(pipelined.prefill, piece, rows)

    def _end_pipelined(self, pipelined: PipelinedPrefill) -> None:
        """For a prompt that is given up. Prefix caching keeps what was in flight, if it arrives."""
        prefill, self._pipelined = pipelined.prefill, None
        if pipelined.drain():
            self._slots.note_read(prefill.slot, prefill.position, snapshot=False)
        elif self._prefixes:
            self._prefixes.forget(prefill.slot)

    def _take_piece(self, prefill: Prefill, piece: PromptPiece, rows: np.ndarray) -> list[TokenSequence]:
        if prefill not in self._prefills:  # it was removed meanwhile
            return []
        self.work[prefill.sequence] += len(piece.ids)
        prefill.take(piece, rows)
        if not piece.is_last:
            self._slots.note_read(prefill.slot, piece.chunk.end, piece.chunk.end == prefill.snapshot)
            return []
        self._prefills.remove(prefill)
        return [self._start(prefill.slot, prefill.sequence, prefill.prompt, rows[-1])]

    def _start(
        self, slot: int, sequence: TokenSequence, prompt: SharedPrompt, row: np.ndarray | Choice
    ) -> TokenSequence:
        if not sequence.ids:
            sequence.prompt_logprobs = prompt.logprobs
        if sequence.remaining:
            sequence.take(row)
        else:
            sequence.finish = "length"
        self.work[sequence] += 1
        self._slots.seat(slot, sequence, prompt)
        return sequence

    def _end_prefill(self, sequence: TokenSequence) -> Prefill | None:
        prefill = next((each for each in self._prefills if each.sequence is sequence), None)
        if prefill:
            self._prefills.remove(prefill)
        return prefill

    # Running sequences

    def _decode(self) -> list[TokenSequence]:
        """Only a lone sequence speculates: several already share the cost of reading the weights."""
        if self._compacts and self._slots.running and not self._prefills:
            self._slots.compact()
        running, start = self._decoding(), self._clock()
        grown = [*running.values()]
        if len(grown) == 1 and grown[0].request.speculation and not grown[0].forced:
            self._speculate(*running.popitem())
        else:
            grown = self._run(running)
        self._held_up_s = 0.0
        if self._sizer and grown:
            self._sizer.note_decode(grown, self._clock() - start)
        return grown

    def _speculate(self, slot: int, sequence: TokenSequence) -> None:
        if self._speculator is None or self._speculator.sequence is not sequence:
            self._speculator = Speculator(sequence, self._executor, self._costs, self._draft, self._clock)
        self._speculator.advance(slot)
        self.work[sequence] = 1

    def _run(self, running: dict[int, TokenSequence]) -> list[TokenSequence]:
        if not running:
            return []
        each = DecodePass(running)
        return self._take_tokens(each, self._executor.step(each.ids, each.chunks, DECODE, each.sampling))

    def _take_tokens(self, done: DecodePass, rows: np.ndarray) -> list[TokenSequence]:
        for sequence, chunk in zip(done.sequences, done.chunks, strict=True):
            self.work[sequence] = chunk.count
        return done.take(rows, self._slots.running)
