"""What every engine offers: sequences held in slots, behind five calls."""

from __future__ import annotations

import contextlib
import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..errors import BundleError, StageError, WrongResultError
from ..format.manifest import StageEntry, Tensor
from ..format.state import RewindLimits, RowState
from ..format.token_inputs import AHEAD, TOKEN_INPUTS, text_input
from .chunk import Chunk
from .recurrent import RecurrentBuffers
from .turns import turn_of

Arrays = dict[str, np.ndarray]
State = Arrays  # a sequence's, in the tensors that each `StateSpec.layout` names
Parts = Sequence[np.ndarray]  # of one spec, in the order of its layout
NONE: Mapping[str, Any] = MappingProxyType({})


class Engine(ABC):
    """One loaded stage. A subclass runs passes and stores state; the bookkeeping is here."""

    most_tokens: int | None = None  # it runs a longer chunk in pieces
    cpu_folder: Path | None = None  # its bundle's, if it computes on the cores that bundles share
    wraps = False  # another engine, which holds the recurrent state

    def __init__(self, stage: StageEntry, slots: int, max_context: int) -> None:
        self.stage, self.max_context = stage, max_context
        self.lengths = [0] * slots
        self.limits = RewindLimits(stage.caches, slots)
        self._stored: Sequence[RowState] = stage.kv_caches  # what `_read` and `_write` serve
        specs = stage.recurrent_states if slots and not self.wraps else []
        self._recurrent = RecurrentBuffers(specs, slots, reserve) if specs else None
        self._states = self._recurrent.live if self._recurrent else []  # [slots, ...]; `_run` updates them
        self._input_names = [tensor.name for tensor in stage.inputs]
        self._optional = optional_inputs(stage)
        self._checks: Mapping[str, str] = stage.options.get("checks", NONE)
        self._halves = stage.options.get("arithmetic") == "fp16"

    def step(self, inputs: Mapping[str, np.ndarray], chunks: Sequence[Chunk] = ()) -> Arrays:
        """Runs the stage. For a decoder, `inputs` hold the chunks' tokens end to end.

        A chunk discards whatever its slot holds from its position on. `limits` says how far back that may be.
        """
        self._check(chunks)
        passes = self._passes(chunks) if chunks and self.stage.caches else [chunks]
        if len(passes) == 1:
            return self._run_pass(inputs, chunks)
        results, start = [], 0
        for part in passes:
            stop = start + sum(chunk.count for chunk in part)
            own = {
                tensor.name: inputs[tensor.name].take(range(start, stop), tensor.shape.index("tokens"))
                for tensor in self.stage.inputs
                if tensor.name in inputs and "tokens" in tensor.shape
            }
            results.append(self._run_pass(own, part))
            start = stop
        return {
            tensor.name: np.concatenate(
                [result[tensor.name] for result in results],
                tensor.shape.index("tokens" if "tokens" in tensor.shape else "rows"),
            )
            for tensor in self.stage.outputs
            if tensor.name not in self._checks
        }

    def fork(self, source: int, target: int) -> None:
        """Makes `target` a copy of `source`; the two then go their own ways."""
        for slot in (source, target):
            self._check([Chunk(slot, 0, 1)])
        if self.lengths[source] and self._stored and source != target:
            self._copy(source, target, self._rows_held(source))
        if self._recurrent and source != target:
            self._recurrent.fork(source, target)
        self.lengths[target] = self.lengths[source]
        self.limits.fork(source, target)

    def free(self, slot: int) -> None:
        self.lengths[slot] = 0
        self.limits.free(slot)
        if self._recurrent:
            self._recurrent.free(slot)

    def remember(self, slot: int, results: Mapping[str, np.ndarray]) -> None:
        """Starts a sequence that attends to an encoder's results. It keeps those that the stage reads."""
        self.import_state(slot, results, 0)

    def export_state(self, slot: int) -> State:
        """A copy of all that the slot can still go on from, in the layout that every engine shares."""
        state: State = self._recurrent.export(slot) if self._recurrent and self.lengths[slot] else {}
        if not (self.lengths[slot] and self._stored):
            return state
        held = self._rows_held(slot)
        for spec, rows, parts in zip(self._stored, held, self._read(slot, held), strict=True):
            state.update(zip(spec.layout(len(rows)), parts, strict=True))
            if rows.start:
                state[spec.start_name] = np.array([rows.start], np.int64)
        return state

    def import_state(self, slot: int, state: Mapping[str, np.ndarray], length: int) -> None:
        """Takes the first `length` tokens of this stage's own state; `state` may hold other stages' too."""
        self._check([Chunk(slot, 0, max(length, 1))])
        try:
            earliest = self.limits.earliest_in(state, length)
            if earliest > length:
                raise ValueError(f"it no longer has the rows that position {length} reads")
            wanted = [range(spec.first_row(earliest), length) for spec in self._stored] if length else []
            parts = [_taken(state, spec, rows) for spec, rows in zip(self._stored, wanted, strict=False)]
            if self._recurrent:
                self._recurrent.restore(slot, state, length)
        except (ValueError, OverflowError) as error:
            raise BundleError(f"{self.stage.place}: the state cannot be imported: {error}") from error
        if parts:
            self._write(slot, wanted, parts)
        self.lengths[slot], self.limits.earliest[slot] = length, earliest

    def allocate(self, shape: Sequence[int], dtype: DTypeLike) -> Any:
        """Zeros in the device's memory. A run of the first axis can be taken, assigned, or made an array."""
        return reserve(shape, dtype)

    def call(self, inputs: Arrays, held: Mapping[str, Any] = NONE, into: Mapping[str, Any] = NONE) -> Arrays:
        """Runs a stateless graph. The inputs in `held` are read in place, and `into` takes those outputs."""
        given = {**inputs, **held}
        outputs = self._run({name: given[name] for name in self._input_names}, ())
        for name, rows in into.items():
            rows[:] = outputs.pop(name)
        return outputs

    @abstractmethod
    def _run(self, inputs: Arrays, chunks: Sequence[Chunk]) -> Arrays: ...

    def _read(self, slot: int, rows: Sequence[range]) -> list[Parts]:
        """For an engine that has caches: these positions of each, in its spec's layout."""
        raise NotImplementedError

    def _write(self, slot: int, rows: Sequence[range], parts: Sequence[Parts]) -> None:
        """The reverse of `_read`. What the slot held at earlier positions must not reach a result."""
        raise NotImplementedError

    def _copy(self, source: int, target: int, rows: Sequence[range]) -> None:
        """An engine that owns its buffers copies them as they are, which is faster and rounds nothing."""
        self._write(target, rows, self._read(source, rows))

    def _rows_held(self, slot: int) -> list[range]:
        """For each cache, the positions that a later pass may read."""
        earliest, length = self.limits.earliest[slot], self.lengths[slot]
        return [range(spec.first_row(earliest), length) for spec in self._stored]

    def _passes(self, chunks: Sequence[Chunk]) -> list[Sequence[Chunk]]:
        """Parts the chunks, in order, into runs that the engine can take at once."""
        return [chunks]

    def _run_pass(self, inputs: Mapping[str, np.ndarray], chunks: Sequence[Chunk]) -> Arrays:
        derived = DERIVED if chunks else {}
        if self._optional and chunks:
            inputs = self._completed(inputs, chunks)
        given = {
            name: derived[name](chunks) if name in derived else inputs[name] for name in self._input_names
        }
        self._note_limits(chunks)  # a pass that fails has overwritten a ring's rows too
        if self._recurrent:
            for chunk in chunks:
                self._recurrent.begin(chunk)
        try:
            with turn_of(self.cpu_folder):
                outputs = self._run(given, chunks)
        except Exception as error:  # each engine has exception types of its own
            raise StageError(f"{self.stage.place} failed: {gist(error)}", [self.stage.device]) from error
        for name, message in self._checks.items():
            if outputs.pop(name).any():
                raise BundleError(message)
        # -inf is left to masks and log-probabilities.
        if self._halves and not all(array.max(initial=0) < math.inf for array in outputs.values()):
            raise WrongResultError(
                f"{self.stage.place} gave NaN or infinity: it computes in fp16, which ends at 65,504;"
                " compile with these layers on a CPU, or on a GPU with --weights fp32"
            )
        for chunk in chunks:
            self.lengths[chunk.slot] = chunk.end
            if self._recurrent:
                self._recurrent.end(chunk)
        return outputs

    def _completed(self, inputs: Mapping[str, np.ndarray], chunks: Sequence[Chunk]) -> Arrays:
        """With the optional inputs that it lacks, as they are for text."""
        positions = positions_of(chunks)
        if (ahead := inputs.get(f"in.{AHEAD}")) is not None:
            ends = np.repeat([chunk.end for chunk in chunks], [chunk.count for chunk in chunks])
            if ahead.min() < 0 or (ahead >= ends - positions).any():  # a kernel would read past its rows
                raise BundleError(f"{self.stage.place}: an image's tokens must all be read in one chunk")
        absent = (tensor for tensor in self._optional if tensor.name not in inputs)
        return {**inputs, **{x.name: text_input(x.name[3:], positions, x.shape) for x in absent}}

    def _note_limits(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            if self.limits.bounded or not chunk.position:  # most steps of most models change nothing
                self.limits.note(chunk.slot, chunk.position, chunk.end)

    def _check(self, chunks: Sequence[Chunk]) -> None:
        """The engines trust these numbers, and would write outside their buffers."""
        if len({chunk.slot for chunk in chunks}) < len(chunks) or (self.stage.caches and not chunks):
            raise BundleError(f"{self.stage.place}: a step needs one chunk for each of its sequences")
        for chunk in chunks:
            if not 0 <= chunk.slot < len(self.lengths):
                raise BundleError(
                    f"there is no slot {chunk.slot}; load the bundle with more than {len(self.lengths)}"
                )
            if not (0 <= chunk.position <= self.lengths[chunk.slot] and 1 <= chunk.keep <= chunk.count):
                raise BundleError(
                    f"{chunk} does not continue the {self.lengths[chunk.slot]} tokens in its slot"
                )
            if 0 < chunk.position < self.limits.earliest[chunk.slot]:
                raise BundleError(
                    f"{self.stage.place} keeps only recent tokens, so {chunk} cannot rewind its slot past"
                    f" position {self.limits.earliest[chunk.slot]}; start again from position 0"
                )
            if self._recurrent and not self._recurrent.snapshots.allows(chunk.slot, chunk.position):
                raise BundleError(
                    f"{self.stage.place} has no snapshot of its recurrent state where {chunk} begins; start"
                    " again from position 0"
                )
            if chunk.end > self.max_context:
                raise BundleError(f"{chunk.end} tokens pass the bundle's context of {self.max_context}")


def optional_inputs(stage: StageEntry) -> list[Tensor]:
    """Those that a decoder's pass of plain text leaves out."""
    return [tensor for tensor in stage.inputs if tensor.name.removeprefix("in.") in TOKEN_INPUTS]


def _taken(state: Mapping[str, np.ndarray], spec: RowState, rows: range) -> Parts:
    """These positions of one spec's tensors in an export."""
    first, parts = rows.start - spec.start_in(state), []
    for name, shape in spec.layout(len(rows)).items():
        given = np.asarray(state.get(name, ()), np.float32)
        parts.append(given[..., first : first + len(rows), :] if given.ndim == len(shape) else given)
        if first < 0 or parts[-1].shape != shape:
            raise ValueError(f"it lacks {name}={list(shape)}")
    return parts


def from_zero(part: np.ndarray, rows: range) -> np.ndarray:
    """Imported keys or values, with zeros for the positions before them, which are masked but may be read."""
    return np.pad(part, ((0, 0), (rows.start, 0), (0, 0))) if rows.start else part


def single_tokens_together(chunks: Sequence[Chunk]) -> list[Sequence[Chunk]]:
    """Passes for a graph that takes one sequence of many tokens, or many of one."""
    runs = [(single, list(run)) for single, run in groupby(chunks, lambda chunk: chunk.count == 1)]
    return [part for single, run in runs for part in ([run] if single else [[chunk] for chunk in run])]


def positions_of(chunks: Sequence[Chunk]) -> np.ndarray:
    """[1, tokens]"""
    return np.array(
        [[position for chunk in chunks for position in range(chunk.position, chunk.end)]], np.int64
    )


def _rows_of(chunks: Sequence[Chunk]) -> np.ndarray:
    ends = zip(chunks, accumulate(chunk.count for chunk in chunks), strict=True)
    return np.array([row for chunk, end in ends for row in range(end - chunk.keep, end)], np.int64)


DERIVED = {
    "in.positions": positions_of,
    "in.rows": _rows_of,
}  # a decoder's inputs that follow from the chunks


def reserve(shape: Sequence[int], dtype: DTypeLike = np.float32) -> np.ndarray:
    """Page-aligned zeros that take memory only as they are written."""
    memory = mmap.mmap(-1, np.dtype(dtype).itemsize * math.prod(shape), access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # one token would take a huge page in every head
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)


def gist(error: Exception) -> str:
    return " ".join(str(error).split())[-400:] or type(error).__name__
