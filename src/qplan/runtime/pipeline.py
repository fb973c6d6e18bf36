"""Runs a plan's stages in order, handing each the live tensors that it reads."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from .engines import Chunk, Engine, State, open_engine
from .errors import BundleError, WrongResultError
from .manifest import Manifest

PREFILL, DECODE = "prefill", "decode"
_OTHER = {PREFILL: DECODE, DECODE: PREFILL}


class Pipeline:
    """The engines' five calls, over the whole model. One thread may use it at a time.

    Where the phases run on different stages, a slot's state follows it to whichever phase steps it next.
    """

    def __init__(self, folder: Path, manifest: Manifest, slots: int = 1) -> None:
        self._manifest, self.slots = manifest, slots
        stages = {stage.name: stage for stage in manifest.stages}
        max_context = manifest.decoder.max_context if manifest.decoder else 0
        self.vocabulary = manifest.decoder.vocabulary if manifest.decoder else 0
        used = dict.fromkeys(name for names in manifest.phases.values() for name in names)
        loaded = {name: open_engine(stages[name], folder, slots, max_context) for name in used}
        self.engines = list(loaded.values())
        self.routes = {phase: [loaded[name] for name in names] for phase, names in manifest.phases.items()}
        # The engines that only this phase uses, and how many of each slot's tokens they hold up to date.
        # An engine's own count may be higher, if the other phase has since rewound the slot.
        self._own = {
            phase: [e for e in route if not all(e in other for other in self.routes.values())]
            for phase, route in self.routes.items()
        }
        self._current = {phase: [0] * slots for phase in self.routes}

    @property
    def devices(self) -> list[str]:
        return list(dict.fromkeys(engine.stage.device for engine in self.engines))

    def forward(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        route = next(iter(self.routes.values()))
        live = _run(route, {f"in.{name}": array for name, array in inputs.items()}, ())
        return {name: live[f"out.{name}"] for name in self._manifest.outputs}

    def step(self, ids: Sequence[int], chunks: Sequence[Chunk], phase: str | None = None) -> np.ndarray:
        """`ids` are the chunks' tokens end to end. Returns one row of logits for each token that they keep.

        Without a `phase`, single tokens that continue their slots are decoded, and all else is prefilled.
        """
        if not len(ids) or len(ids) != sum([chunk.count for chunk in chunks]):
            raise BundleError(f"{len(ids)} token ids do not fill the chunks {list(chunks)}")
        check_ids(ids, self.vocabulary)
        if phase is None:
            phase = DECODE if all(chunk.count == 1 and chunk.position for chunk in chunks) else PREFILL
        elif phase not in _OTHER:
            raise BundleError(f"there is no phase {phase!r}; give {PREFILL!r} or {DECODE!r}")
        route, current, other = self.routes[phase], self._current[phase], self._current[_OTHER[phase]]
        for chunk in chunks:
            if chunk.position > (held := self.length(chunk.slot)):
                raise BundleError(f"{chunk} does not continue the {held} tokens in its slot")
            if chunk.position > current[chunk.slot]:
                self._hand_over(chunk.slot, phase, chunk.position)
        live = _run(route, {"in.ids": np.array([ids], np.int64)}, chunks)
        for chunk in chunks:
            current[chunk.slot], other[chunk.slot] = chunk.end, min(other[chunk.slot], chunk.position)
        logits = live["out.logits"][0]
        if not math.isfinite(logits.max()):
            stages = (engine.stage for engine in route)
            first = next(
                stage for stage in stages if not all(np.isfinite(live[t.name]).all() for t in stage.outputs)
            )
            raise WrongResultError(
                f"{first.place} gave NaN or infinity; run `run.py check`, and try this input in PyTorch"
            )
        return logits

    def prefill(
        self, slot: int, ids: Sequence[int], position: int = 0, every_row: bool = False
    ) -> np.ndarray:
        """Steps through any number of tokens. Returns the logits of the last one, or of every one."""
        assert self._manifest.decoder is not None
        size, rows = self._manifest.decoder.prefill_chunk, []
        for start in range(0, len(ids), size):
            part = ids[start : start + size]
            chunk = Chunk(slot, position + start, len(part), len(part) if every_row else 1)
            rows.append(self.step(part, [chunk], PREFILL).copy())
        return np.concatenate(rows) if every_row else rows[-1]

    def length(self, slot: int) -> int:
        if not 0 <= slot < self.slots:
            raise BundleError(f"there is no slot {slot}; load the bundle with more than {self.slots}")
        return max(self._current[PREFILL][slot], self._current[DECODE][slot])

    def fork(self, source: int, target: int) -> None:
        """On the decode stages, so that a prompt is handed over once however many samples follow it."""
        length = self.length(source)
        self.length(target)
        if self._current[DECODE][source] < length:
            self._hand_over(source, DECODE, length)
        if source != target:
            for engine in self.routes[DECODE]:
                engine.fork(source, target)
            self._current[PREFILL][target], self._current[DECODE][target] = 0, length

    def free(self, slot: int) -> None:
        self.length(slot)
        for engine in self.engines:
            engine.free(slot)
        self._current[PREFILL][slot] = self._current[DECODE][slot] = 0

    def export_state(self, slot: int) -> State:
        length = self.length(slot)
        return _export(self.routes[DECODE if self._current[DECODE][slot] == length else PREFILL], slot)

    def import_state(self, slot: int, state: State, length: int) -> None:
        """The state may come from any bundle of the same model, however it is split."""
        for engine in self.routes[DECODE]:
            engine.import_state(slot, state, length)
        self._current[PREFILL][slot], self._current[DECODE][slot] = 0, length

    def _hand_over(self, slot: int, phase: str, length: int) -> None:
        state = _export(self._own[_OTHER[phase]], slot)
        for engine in self._own[phase]:
            engine.import_state(slot, state, length)
        self._current[phase][slot] = length


def check_ids(ids: Sequence[int], vocabulary: int) -> None:
    if min(ids) < 0 or max(ids) >= vocabulary:
        wrong = next(token for token in ids if not 0 <= token < vocabulary)
        raise BundleError(f"token id {wrong} is outside the vocabulary; ids run from 0 to {vocabulary - 1}")


def _export(engines: Sequence[Engine], slot: int) -> State:
    return {key: pair for engine in engines for key, pair in engine.export_state(slot).items()}


def _run(
    route: Sequence[Engine], live: dict[str, np.ndarray], chunks: Sequence[Chunk]
) -> dict[str, np.ndarray]:
    for engine in route:
        live |= engine.step(live, chunks)
    return live
