"""Runs a plan's stages in order, handing each the live tensors that it reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np

from ..engines import Chunk, Engine, State
from ..engines.base import Arrays
from ..engines.group import open_stage
from ..errors import BundleError, not_finite
from ..format.manifest import Manifest
from ..format.phases import DECODE, ENCODE, FORWARD, PREFILL, VISION
from ..format.state import REWIND, SNAPSHOT_POSITIONS, RewindLimits
from ..format.vision import FEATURES
from ..sampling_params import ChunkSampling
from . import encoding
from .base import Executor, check_ids, phase_of
from .hidden_states import OUTPUT, HiddenRows, HiddenStates
from .rereading import TOKENS, Rereader
from .token_feed import TokenFeed

if TYPE_CHECKING:
    from concurrent.futures import Future

    from .stage_threads import StageTask, StageThreads

T = TypeVar("T")
_OTHER = {PREFILL: DECODE, DECODE: PREFILL}


class Pipeline(Executor):
    """One plan. Where its phases run on different stages, a slot's state follows it from one to the other."""

    def __init__(
        self, folder: Path, manifest: Manifest, slots: int = 1, engines: Mapping[str, Engine] | None = None
    ) -> None:
        """`engines` are those of its stages that are loaded already, by name."""
        super().__init__(manifest, slots)
        stages = {stage.name: stage for stage in manifest.stages}
        used = dict.fromkeys(name for names in manifest.phases.values() for name in names)
        loaded = {
            name: (engines or {}).get(name) or open_stage(manifest, stages[name], folder, slots)
            for name in used
        }
        self.engines = list(loaded.values())
        self.routes = {phase: [loaded[name] for name in names] for phase, names in manifest.phases.items()}
        # The engines that only this phase uses, and how many of each slot's tokens they hold up to date.
        # An engine's own count may be higher, if the other phase has since rewound the slot.
        self._own = {
            phase: [e for e in route if e not in self.routes[_OTHER.get(phase, phase)]]
            for phase, route in self.routes.items()
        }
        self._current = {phase: [0] * slots for phase in self.routes}
        self._limits = RewindLimits((spec for stage in self.stages for spec in stage.caches), slots)
        recurrent = any(stage.recurrent_states for stage in self.stages)
        self._rereader = Rereader(self._limits, slots) if recurrent else None
        self._awaits_encoder = [ENCODE in self.routes] * slots
        self._feed = TokenFeed(self.stages, slots)
        self._hidden = HiddenStates()
        self._returns_hidden = any(x.name == OUTPUT for stage in self.stages for x in stage.outputs)
        self._threads: StageThreads | None = None

    def forward(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        return self._run(*self._forward_job(inputs))

    def submit_forward(self, inputs: Mapping[str, np.ndarray]) -> Future[Arrays]:
        return self._submit(*self._forward_job(inputs))

    def encode(self, slot: int, encoder_input: np.ndarray) -> None:
        self._run(self._encode_job(slot, encoder_input), lambda: None)
        self._awaits_encoder[slot] = False

    def submit_encode(self, slot: int, encoder_input: np.ndarray) -> Future[None]:
        future = self._submit(self._encode_job(slot, encoder_input), lambda: None)
        self._awaits_encoder[slot] = False
        return future

    def awaits_encoder(self, slot: int) -> bool:
        """Whether the slot needs `encode` before it can take tokens."""
        return self._awaits_encoder[slot]

    def step(
        self,
        ids: Sequence[int],
        chunks: Sequence[Chunk],
        phase: str | None = None,
        sampling: ChunkSampling = None,
    ) -> np.ndarray:
        phase = phase_of(chunks) if phase is None else phase
        ids, chunks = self._prepare(ids, chunks, phase)
        try:
            logits = self._run(*self._step_job(ids, chunks, phase, sampling))
        except BaseException:
            for chunk in chunks:
                if self._rereader:  # some stages have moved on, and cannot come back
                    self._rereader.snapshots.free(chunk.slot)
            raise
        self._note(ids, chunks, phase)
        return logits

    def submit(
        self, ids: Sequence[int], chunks: Sequence[Chunk], phase: str, sampling: ChunkSampling = None
    ) -> Future[np.ndarray]:
        ids, chunks = self._prepare(ids, chunks, phase)
        future = self._submit(*self._step_job(ids, chunks, phase, sampling))
        self._note(ids, chunks, phase)
        return future

    def submit_last(self, ids: Sequence[int], chunk: Chunk, sampling: ChunkSampling) -> Future[np.ndarray]:
        """It hands the cache over too, ahead of later prompts."""
        ids, (chunk,) = self._prepare(ids, [chunk], PREFILL)
        slot, (steps, logits) = chunk.slot, self._step_job(ids, [chunk], PREFILL, None)
        state: State = {}

        def step_and_export(engine: Engine, step: Callable[[], object]) -> None:
            step()
            if engine in self._own[PREFILL]:
                state.update(engine.export_state(slot))

        tasks: list[StageTask] = [
            (device, partial(step_and_export, engine, step))
            for engine, (device, step) in zip(self.routes[PREFILL], steps, strict=True)
        ]
        tasks += [
            (e.stage.device, partial(e.import_state, slot, state, chunk.end)) for e in self._own[DECODE]
        ]
        future = self._submit(tasks, logits)
        self._note(ids, [chunk], PREFILL)
        self._current[DECODE][slot] = chunk.end
        return future

    def length(self, slot: int) -> int:
        self._check_slot(slot)
        return max(self._current[PREFILL][slot], self._current[DECODE][slot])

    def can_resume(self, slot: int, position: int) -> bool:
        if self._rereader:
            return min(position, self.length(slot)) - self.resume_point(slot, position) <= REWIND
        return self._limits.allows(slot, position)

    def resume_point(self, slot: int, position: int) -> int:
        if self._rereader:
            return self._rereader.resume_point(slot, position)
        return super().resume_point(slot, position)

    def hidden_rows(self, slot: int) -> HiddenRows | None:
        return self._hidden.rows.get(slot)

    def fork(self, source: int, target: int) -> None:
        """Copies the slot on the decode stages, so that a prompt is handed over once for all its samples."""
        length = self.length(source)
        self.length(target)
        self._drain()
        if self._current[DECODE][source] < length:
            self._hand_over(source, DECODE, length)
        if source != target:
            for engine in self.routes[DECODE]:
                engine.fork(source, target)
            self._current[PREFILL][target], self._current[DECODE][target] = 0, length
            self._awaits_encoder[target] = self._awaits_encoder[source]
            self._limits.fork(source, target)
            self._feed.fork(source, target)
            self._hidden.fork(source, target)
            if self._rereader:
                self._rereader.fork(source, target)

    def free(self, slot: int) -> None:
        self._empty(slot)
        self._drain()
        for engine in self.engines:
            engine.free(slot)

    def forget(self) -> None:
        """Takes every slot as empty, and asks nothing of the engines, which may be gone."""
        self._drain()
        for slot in range(self.slots):
            self._empty(slot)

    def close(self) -> None:
        self._drain()

    def export_state(self, slot: int) -> State:
        length = self.length(slot)
        self._drain()
        self._feed.check_exportable(slot)
        state = _export(self.routes[DECODE if self._current[DECODE][slot] == length else PREFILL], slot)
        return state | ({TOKENS: np.array(self._rereader.tokens[slot], np.int64)} if self._rereader else {})

    def import_state(self, slot: int, state: State, length: int) -> None:
        """The state may come from any bundle of the same model, however it is split."""
        if not self._rereader:
            self._import(slot, state, length)
            return
        if len(tokens := state.get(TOKENS, np.empty(0))) < length:
            raise BundleError(f"the state cannot be imported: it lacks {TOKENS}=[{length}]")
        points = [int(each) for each in state.get(SNAPSHOT_POSITIONS, ()) if each <= length]
        start = max([0, *(each for each in points if self._limits.earliest_in(state, each) <= each)])
        self._import(slot, state, start)
        self._rereader.restore(slot, state, start)
        self._reread(slot, start, tokens[start:length].tolist(), PREFILL)

    def _import(self, slot: int, state: State, length: int) -> None:
        self._drain()
        try:
            for engine in self.routes[DECODE]:
                engine.import_state(slot, state, length)
        except BundleError:  # earlier stages may have taken it
            self.free(slot)
            raise
        self._current[PREFILL][slot], self._current[DECODE][slot] = 0, length
        self._awaits_encoder[slot] = False  # the state holds its results
        self._limits.restore(slot, state, length)
        self._feed.free(slot)
        self._hidden.free(slot)

    def _empty(self, slot: int) -> None:
        self._check_slot(slot)
        self._awaits_encoder[slot] = ENCODE in self.routes
        self._limits.free(slot)
        self._feed.free(slot)
        self._hidden.free(slot)
        if self._rereader:
            self._rereader.free(slot)
        for current in self._current.values():
            current[slot] = 0

    def _encode_job(self, slot: int, encoder_input: np.ndarray) -> list[StageTask]:
        if ENCODE not in self.routes:
            raise BundleError("this model has no encoder")
        self._empty(slot)
        route = encoding.route_of(self.routes, ENCODE)
        return self._encode_tasks(route, {encoding.ENCODER_INPUT: encoder_input}, slot)

    def _encode_tasks(self, route: Sequence[Engine], live: Arrays, slot: int) -> list[StageTask]:
        return [
            (engine.stage.device, partial(encoding.visit, engine, slot, live, engine in self.routes[ENCODE]))
            for engine in route
        ]

    def _forward_job(self, inputs: Mapping[str, np.ndarray]) -> tuple[list[StageTask], Callable[[], Arrays]]:
        live = {f"in.{name}": array for name, array in inputs.items()}
        phase, outputs = (VISION, [FEATURES]) if VISION in self.routes else (FORWARD, self._manifest.outputs)
        return self._stage_tasks(self.routes[phase], live, ()), lambda: {
            name: live[f"out.{name}"] for name in outputs
        }

    def _prepare(
        self, ids: Sequence[int], chunks: Sequence[Chunk], phase: str
    ) -> tuple[Sequence[int], Sequence[Chunk]]:
        """Checks a pass. Returns it with each chunk beginning where the engines can go on."""
        if not len(ids) or len(ids) != sum([chunk.count for chunk in chunks]):
            raise BundleError(f"{len(ids)} token ids do not fill the chunks {list(chunks)}")
        check_ids(ids, self.vocabulary)
        if phase not in _OTHER:
            raise BundleError(f"there is no phase {phase!r}; give {PREFILL!r} or {DECODE!r}")
        for chunk in chunks:
            held = self.length(chunk.slot)
            if self._awaits_encoder[chunk.slot]:
                raise BundleError(f"the encoder has not run for slot {chunk.slot}")
            if chunk.position > held:
                raise BundleError(f"{chunk} does not continue the {held} tokens in its slot")
        if self._rereader:
            first, ids, chunks = self._rereader.split(ids, chunks)
            for slot, position, missing in first:
                self._reread(slot, position, missing, phase)
        return ids, chunks

    def _reread(self, slot: int, position: int, ids: Sequence[int], phase: str) -> None:
        for part, chunk, sampling in self._pieces(slot, ids, position, False, [None]):
            self.step(part, [chunk], phase, sampling)

    def _step_job(
        self, ids: Sequence[int], chunks: Sequence[Chunk], phase: str, sampling: ChunkSampling
    ) -> tuple[list[StageTask], Callable[[], np.ndarray]]:
        for chunk in chunks:
            if chunk.position > self._current[phase][chunk.slot]:
                self._hand_over(chunk.slot, phase, chunk.position)
        live = {"in.ids": np.array([ids], np.int64), **self._feed.inputs(ids, chunks)}
        tasks, logits = self._pass(self.routes[phase], live, chunks, sampling)

        def keeping_hidden() -> np.ndarray:
            self._hidden.note(chunks, live)
            return logits()

        return tasks, keeping_hidden if self._returns_hidden else logits

    def _note(self, ids: Sequence[int], chunks: Sequence[Chunk], phase: str) -> None:
        current, other = self._current[phase], self._current[_OTHER[phase]]
        for chunk in chunks:
            current[chunk.slot] = end = chunk.end
            # The other phase's engines have missed this pass's snapshots.
            other[chunk.slot] = 0 if self._rereader else min(other[chunk.slot], chunk.position)
            if self._limits.bounded or not chunk.position:
                self._limits.note(chunk.slot, chunk.position, end)
        if self._rereader:
            self._rereader.note(ids, chunks)

    def _stage_tasks(self, route: Sequence[Engine], live: Arrays, chunks: Sequence[Chunk]) -> list[StageTask]:
        def run(engine: Engine) -> None:
            live.update(engine.step(live, chunks))

        return [(engine.stage.device, partial(run, engine)) for engine in route]

    def _pass(
        self, route: Sequence[Engine], live: Arrays, chunks: Sequence[Chunk], sampling: ChunkSampling
    ) -> tuple[list[StageTask], Callable[[], np.ndarray]]:
        return self._stage_tasks(route, live, chunks), partial(_logits, route, live)

    def _run(self, tasks: Sequence[StageTask], result: Callable[[], T]) -> T:
        self._drain()
        for _, work in tasks:
            if (elsewhere := work()) is not None:
                cast("Future[object]", elsewhere).result()
        return result()

    def _submit(self, tasks: Sequence[StageTask], result: Callable[[], T]) -> Future[T]:
        if self._threads is None:
            from .stage_threads import StageThreads  # most runs need no threads, and start sooner without

            self._threads = StageThreads(self.devices)
        return self._threads.submit(tasks, result)

    def _drain(self) -> None:
        if self._threads is not None:
            self._threads.drain()

    def _hand_over(self, slot: int, phase: str, length: int) -> None:
        self._drain()
        state = _export(self._own[_OTHER[phase]], slot)
        for engine in self._own[phase]:
            engine.import_state(slot, state, length)
        self._current[phase][slot] = length


def _export(engines: Sequence[Engine], slot: int) -> State:
    return {key: pair for engine in engines for key, pair in engine.export_state(slot).items()}


def _logits(route: Sequence[Engine], live: Arrays) -> np.ndarray:
    logits = live["out.logits"][0]
    if not math.isfinite(logits.item(logits.argmax())):  # as `max`, which runs far more code
        stages = (engine.stage for engine in route)
        # What passed between two workers is not here.
        spoilt = (s for s in stages if not all(np.isfinite(live.get(t.name, 0)).all() for t in s.outputs))
        raise not_finite(next(spoilt).place)
    return logits
