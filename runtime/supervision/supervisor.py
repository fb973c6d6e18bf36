"""Runs whichever plan the policy chooses. It keeps each slot's inputs, to rebuild a cache by replay."""

from __future__ import annotations

import enum
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from ..engines import Chunk
from ..engines.base import Arrays
from ..errors import BundleError, LostError, StageError
from ..executor.base import Executor
from ..executor.hidden_states import HiddenRows
from ..executor.pipeline import Pipeline
from ..executor.replay import SlotInputs
from ..format.manifest import Manifest, PlanEntry
from ..links import Links
from ..sampling_params import ChunkSampling
from .in_flight import InFlightSteps
from .policy import Policy
from .power import PowerLimit
from .resources import Resources

T = TypeVar("T")
# In heartbeats: how long a device that is back must stay so, and how long to wait when no plan can run.
_HOLD, _GRACE = 4, 2
_log = logging.getLogger("qplan")


class Health(enum.IntEnum):
    SOUND = 0
    DOUBTED = 1  # its best plan has a device that has lately failed or come back
    STRANDED = 2  # no plan can run


class Supervisor(Executor):
    def __init__(self, folder: Path, manifest: Manifest, slots: int, links: Links, ports: int = 0) -> None:
        super().__init__(manifest, slots)
        assert manifest.deployment
        self._deployment, self._grace_s = manifest.deployment, _GRACE * links.heartbeat_s
        self._inputs = [SlotInputs() for _ in range(slots)]
        self._lock = threading.RLock()
        resources = self._resources = Resources(folder, manifest, slots, links, ports)
        self._network, self._pipelines = resources.network, resources.pipelines
        power = PowerLimit(self._deployment, resources.read_meters, links.replicas)
        hold_s = _HOLD * links.heartbeat_s
        self._policy = Policy(manifest, resources.read_sensors, resources.down, time.monotonic, hold_s, power)
        # A cycle would keep the engines and the workers until the next collection of garbage.
        this = weakref.proxy(self)
        self._in_flight = InFlightSteps(
            self._lock, partial(Supervisor._retrying, this), self._policy.governor.worked
        )
        self.tracked: list[str] = []
        self._switches = 0
        self.plan: PlanEntry = self._policy.plans[0]
        self._enter(self.plan)
        try:
            if self._network:
                self._network.await_start()
            if links.replicas == 1 or self._choose()[0]:  # others may stand in for a stranded replica
                self.settle()
        except BaseException:
            self.close()
            raise
        for why in dict.fromkeys(resources.down().values()):
            _log.warning("going on without %s", why)

    @property
    def switches(self) -> int:
        return self._switches

    @property
    def temperatures(self) -> dict[str, float]:
        return dict(self._policy.governor.temperatures)

    def health(self) -> tuple[Health, str]:
        """With why, if it is not sound."""
        with self._lock:
            plan, cause = self._choose()
            if plan is None:
                return Health.STRANDED, cause
            doubts = self._policy.doubts(plan)
            return Health.DOUBTED if doubts else Health.SOUND, doubts

    def settle(self) -> None:
        """Starts afresh on the best plan. Raises if none can run."""
        with self._lock:
            self._settle(restart=True)

    def track_devices(self) -> list[str]:
        self.tracked = []
        return self.tracked

    def forward(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        return self._run(lambda: self._pipeline.forward(inputs))

    def submit_forward(self, inputs: Mapping[str, np.ndarray]) -> Future[Arrays]:
        with self._lock:
            return self._submit(lambda: self._pipeline.submit_forward(inputs), ())

    def encode(self, slot: int, encoder_input: np.ndarray) -> None:
        self._check_slot(slot)
        with self._lock:
            self._in_flight.drain()
            self._inputs[slot] = SlotInputs()
            self._run(lambda: self._pipeline.encode(slot, encoder_input))
            self._inputs[slot] = SlotInputs(encoder_input)

    def submit_encode(self, slot: int, encoder_input: np.ndarray) -> Future[None]:
        self._check_slot(slot)
        with self._lock:
            future = self._submit(lambda: self._pipeline.submit_encode(slot, encoder_input), [slot])
            self._inputs[slot] = SlotInputs(encoder_input)
            return future

    def step(
        self,
        ids: Sequence[int],
        chunks: Sequence[Chunk],
        phase: str | None = None,
        sampling: ChunkSampling = None,
    ) -> np.ndarray:
        rows = self._run(lambda: self._replayed(chunks).step(ids, chunks, phase, sampling))
        self._record(ids, chunks)
        return rows

    def submit(
        self, ids: Sequence[int], chunks: Sequence[Chunk], phase: str, sampling: ChunkSampling = None
    ) -> Future[np.ndarray]:
        with self._lock:
            self._in_flight.before_rewinding(chunks, self.length)
            slots = [chunk.slot for chunk in chunks]
            future = self._submit(lambda: self._replayed(chunks).submit(ids, chunks, phase, sampling), slots)
            self._record(ids, chunks)
            return future

    def length(self, slot: int) -> int:
        self._check_slot(slot)
        return len(self._inputs[slot].tokens)

    def can_resume(self, slot: int, position: int) -> bool:
        return self._pipeline.can_resume(slot, position)

    def resume_point(self, slot: int, position: int) -> int:
        return self._pipeline.resume_point(slot, position)

    def hidden_rows(self, slot: int) -> HiddenRows | None:
        return self._pipeline.hidden_rows(slot)

    def fork(self, source: int, target: int) -> None:
        self._check_slot(target)
        self._run(lambda: self._replayed([Chunk(source, self.length(source), 1)]).fork(source, target))
        self._inputs[target] = self.inputs_of(source)

    def inputs_of(self, slot: int) -> SlotInputs:
        return self._inputs[slot].copy()

    def adopt(self, slot: int, inputs: SlotInputs) -> None:
        """The slot holds these from now on. They are replayed when it is next stepped."""
        self.free(slot)
        self._inputs[slot] = inputs

    def free(self, slot: int) -> None:
        self._check_slot(slot)
        self._run(lambda: self._pipeline.free(slot))
        self._inputs[slot] = SlotInputs()

    def close(self) -> None:
        if self._network:
            self._network.close()

    def workers(self) -> list[str]:
        statuses = self._network.statuses() if self._network else {}
        return sorted(f"{host}={status.hardware}" for host, status in statuses.items())

    def each_plan(self, only_up: bool = False) -> Iterator[tuple[str, Pipeline]]:
        down = self._resources.down()
        if not only_up and (problems := [*down.values(), *self._resources.read_sensors()[1].values()]):
            raise BundleError("; ".join(dict.fromkeys(problems)))
        current = self.plan
        for plan in self._policy.plans:
            if down.keys().isdisjoint(self._policy.devices[plan.name]):
                self._enter(plan)
                yield f"plan {plan.name!r}", self._pipeline
        self._enter(current)

    def _run(self, work: Callable[[], T]) -> T:
        with self._lock:
            self._in_flight.drain()
            self._pace()
            start_s = time.monotonic()
            result = self._retrying(work, None)
            self._policy.governor.worked(start_s, time.monotonic())
            return result

    def _submit(self, start: Callable[[], Future[T]], slots: Sequence[int]) -> Future[T]:
        self._pace()
        self._note_devices()
        return self._in_flight.add(start, slots)

    def _pace(self) -> None:
        self._settle()
        while pause_s := self._policy.pause_s(self.plan):
            self._in_flight.drain()
            time.sleep(pause_s)
            self._settle()

    def _retrying(self, work: Callable[[], T], fault: StageError | None) -> T:
        """Each plan gets a turn, and one more for a link that came straight back."""
        for _ in range(len(self._pipelines) + 2):
            if fault:
                self._policy.blame(fault)
                self._settle(restart=True, fault=fault)
            try:
                result = work()
            except StageError as error:
                fault = error
            else:
                self._note_devices()
                return result
        assert fault
        self._policy.blame(fault)
        self._enter(self.plan)
        raise fault

    def _settle(self, restart: bool = False, fault: StageError | None = None) -> None:
        """Moves to the plan that the policy wants. With `restart`, even the current one starts afresh."""
        plan, cause = self._choose()
        if plan is self.plan and not restart and not self._lapsed:
            return
        if not restart:
            self._in_flight.drain()  # a failure among them may itself change the plan
            plan, cause = self._choose()
        patience_s = time.monotonic() + self._grace_s
        while plan is None and self._network and (left_s := patience_s - time.monotonic()) > 0:
            self._network.await_change(min(left_s, 0.05))
            plan, cause = self._choose()
        if plan is None:
            raise self._stranded(cause)
        if plan is not self.plan:
            self._switches += 1
            _log.warning("switching from the plan %r to %r: %s", self.plan.name, plan.name, cause)
        elif fault:
            _log.warning("starting the plan %r again: %s", plan.name, fault)
        if plan is not self.plan or restart or self._lapsed:
            self._enter(plan)

    def _choose(self) -> tuple[PlanEntry | None, str]:
        plan, cause = self._policy.choose(self.plan)
        self._lapsed |= plan is None
        return plan, cause

    def _enter(self, plan: PlanEntry) -> None:
        self.plan, self._pipeline = plan, self._pipelines[plan.name]
        self._lapsed = False  # there has been a time when no plan could run, so the caches are gone
        self.engines, self.routes = self._pipeline.engines, self._pipeline.routes
        for pipeline in self._pipelines.values():
            pipeline.forget()
        self._resources.use(plan)

    def _stranded(self, cause: str) -> LostError:
        down = self._resources.down()
        lost = [stage for stage in self.stages if stage.device in down]
        cure = "if it is not running, start it with `run.py worker`" + (
            "" if self._policy.plans[1:] else ", or compile with survive_failures"
        )
        what = " and ".join(stage.place for stage in lost) or "a stage"
        verb = "are" if lost[1:] else "is"
        return LostError(f"{what} {verb} down, and no standby plan can run: {cause}; {cure}", list(down))

    def _replayed(self, chunks: Sequence[Chunk]) -> Pipeline:
        """The current plan, with its cache rebuilt as far as each chunk needs."""
        for chunk in chunks:
            self._check_slot(chunk.slot)
            self._inputs[chunk.slot].replay(self._pipeline, chunk.slot, chunk.position)
        return self._pipeline

    def _record(self, ids: Sequence[int], chunks: Sequence[Chunk]) -> None:
        start = 0
        for chunk in chunks:
            self._inputs[chunk.slot].tokens[chunk.position :] = ids[start : start + chunk.count]
            start += chunk.count

    def _note_devices(self) -> None:
        self.tracked += [name for name in self._policy.devices[self.plan.name] if name not in self.tracked]
