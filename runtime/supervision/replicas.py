"""Several copies of a pipeline as one. Slots are dealt among them in turn, and they work at the same time.

A copy that has no sound plan hands its slots to the others, which replay their inputs.
"""

import itertools
import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from ..engines import Chunk
from ..engines.base import Arrays
from ..errors import BundleError, StageError
from ..executor.base import Executor, phase_of
from ..executor.hidden_states import HiddenRows
from ..format.manifest import Manifest
from ..sampling_params import ChunkSampling
from .in_flight import InFlightSteps
from .supervisor import Health, Supervisor

T = TypeVar("T")
_Place = tuple[Supervisor, int]  # a copy, and one of its own slots
_log = logging.getLogger("qplan")


def slots_of_each(slots: int, copies: int) -> int:
    """Cache slots for one replica: twice its share, so that it can take over a failed replica's requests."""
    return 2 * -(-slots // copies)


class Replicas(Executor):
    def __init__(self, manifest: Manifest, slots: int, copies: Sequence[Supervisor]) -> None:
        super().__init__(manifest, slots)
        self.copies, self._turns = copies, itertools.count()
        self.engines, self.routes, self.replicas = copies[0].engines, copies[0].routes, len(copies)
        self._places = [self._home(slot) for slot in range(slots)]
        self._avoided: set[Supervisor] = set()
        self._joiner, self._lock = ThreadPoolExecutor(slots, "qplan replicas"), threading.RLock()
        self._in_flight = InFlightSteps(
            self._lock, partial(Replicas._retrying, weakref.proxy(self)), lambda *_: None
        )

    @property
    def switches(self) -> int:
        return sum(copy.switches for copy in self.copies)

    @property
    def temperatures(self) -> dict[str, float]:
        """The replicas share their devices."""
        return {name: degrees for copy in self.copies for name, degrees in copy.temperatures.items()}

    def track_devices(self) -> list[str]:
        tracked: list[str] = []
        for copy in self.copies:
            copy.tracked = tracked
        return tracked

    def workers(self) -> list[str]:
        """Replicas share their machines."""
        return sorted({worker for copy in self.copies for worker in copy.workers()})

    def each_plan(self, only_up: bool = False) -> Iterator[tuple[str, Executor]]:
        for number, copy in enumerate(self.copies):
            yield from ((f"replica {number}, {name}", plan) for name, plan in copy.each_plan(only_up))

    def forward(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        return self._run(lambda: self._next().forward(inputs))

    def submit_forward(self, inputs: Mapping[str, np.ndarray]) -> Future[Arrays]:
        return self._submit(lambda: self._next().submit_forward(inputs), ())

    def encode(self, slot: int, encoder_input: np.ndarray) -> None:
        self._run(lambda: Supervisor.encode(*self._place(slot), encoder_input))

    def submit_encode(self, slot: int, encoder_input: np.ndarray) -> Future[None]:
        return self._submit(lambda: Supervisor.submit_encode(*self._place(slot), encoder_input), [slot])

    def step(
        self,
        ids: Sequence[int],
        chunks: Sequence[Chunk],
        phase: str | None = None,
        sampling: ChunkSampling = None,
    ) -> np.ndarray:
        return self.submit(ids, chunks, phase or phase_of(chunks), sampling).result()

    def submit(
        self, ids: Sequence[int], chunks: Sequence[Chunk], phase: str, sampling: ChunkSampling = None
    ) -> Future[np.ndarray]:
        if not chunks or sum(chunk.count for chunk in chunks) != len(ids):
            raise BundleError(f"{len(ids)} token ids do not fill the chunks {list(chunks)}")
        with self._lock:
            self._in_flight.before_rewinding(chunks, self.length)
            return self._submit(partial(self._deal, ids, chunks, phase, sampling), [c.slot for c in chunks])

    def length(self, slot: int) -> int:
        self._check_slot(slot)
        with self._lock:
            copy, own = self._places[slot]
            return copy.length(own)

    def can_resume(self, slot: int, position: int) -> bool:
        with self._lock:
            copy, own = self._places[slot]
            return copy.can_resume(own, position)

    def resume_point(self, slot: int, position: int) -> int:
        with self._lock:
            copy, own = self._places[slot]
            return copy.resume_point(own, position)

    def hidden_rows(self, slot: int) -> HiddenRows | None:
        with self._lock:
            copy, own = self._places[slot]
            return copy.hidden_rows(own)

    def fork(self, source: int, target: int) -> None:
        """Between two replicas, the target replays the inputs."""

        def copy_slot() -> None:
            (giver, given), (taker, taken) = self._place(source), self._place(target)
            if giver is taker:
                giver.fork(given, taken)
            else:
                taker.adopt(taken, giver.inputs_of(given))

        self._run(copy_slot)

    def free(self, slot: int) -> None:
        self._run(lambda: Supervisor.free(*self._place(slot)))

    def close(self) -> None:
        for copy in self.copies:
            copy.close()

    def _run(self, work: Callable[[], T]) -> T:
        with self._lock:
            self._in_flight.drain()
            return self._retrying(work, None)

    def _submit(self, start: Callable[[], Future[T]], slots: Sequence[int]) -> Future[T]:
        """A pass that cannot even start moves at once, since the next may continue its slot."""
        with self._lock:
            return self._in_flight.add(partial(self._retrying, start, None), slots)

    def _retrying(self, work: Callable[[], T], fault: StageError | None) -> T:
        for _ in self.copies:
            if fault and all(self._health(copy) is Health.STRANDED for copy in self.copies):
                break
            try:
                return work()
            except StageError as error:
                fault = error
        assert fault
        raise fault

    def _deal(
        self, ids: Sequence[int], chunks: Sequence[Chunk], phase: str, sampling: ChunkSampling
    ) -> Future[np.ndarray]:
        starts = [0, *itertools.accumulate(chunk.count for chunk in chunks)]
        places = [self._place(chunk.slot) for chunk in chunks]
        shares: dict[Supervisor, list[int]] = {}
        for index, (copy, _) in enumerate(places):
            shares.setdefault(copy, []).append(index)
        parts = [
            copy.submit(
                [token for i in own for token in ids[starts[i] : starts[i + 1]]],
                [replace(chunks[i], slot=places[i][1]) for i in own],
                phase,
                sampling and [sampling[i] for i in own],
            )
            for copy, own in shares.items()
        ]
        if len(parts) == 1:
            return parts[0]
        owners = [i for own in shares.values() for i in own for _ in range(chunks[i].keep)]

        def joined() -> np.ndarray:
            wait(parts)
            rows = [part.result() for part in parts]
            if len({each.ndim for each in rows}) > 1:  # a standby's head is here, and another's on a worker
                rows = [np.fromiter(each, object, len(each)) for each in rows]
            return np.concatenate(rows)[np.argsort(owners, kind="stable")]

        return self._joiner.submit(joined)

    def _next(self) -> Supervisor:
        healths = [self._health(copy) for copy in self.copies]
        best = [copy for copy, health in zip(self.copies, healths, strict=True) if health == min(healths)]
        return best[next(self._turns) % len(best)]

    def _home(self, slot: int) -> _Place:
        return self.copies[slot % len(self.copies)], slot // len(self.copies)

    def _place(self, slot: int) -> _Place:
        """Where the slot runs, after moving it if that is better: home, or else to a sounder copy."""
        self._check_slot(slot)
        now, (home, row), count = self._places[slot], self._home(slot), len(self.copies)
        if self._health(home) is Health.SOUND:
            best = home, row
        else:
            turned = (self.copies[(slot + row + k) % count] for k in range(count))  # spreads the guests
            guest = [(copy, copy.slots // 2 + row) for copy in turned if copy is not home]
            free = [place for place in [(home, row), *guest] if place not in self._places]
            best = min([now, *free], key=lambda place: self._health(place[0]))
        if best != now:
            best[0].adopt(best[1], now[0].inputs_of(now[1]))
            self._places[slot] = best
        return best

    def _health(self, copy: Supervisor) -> Health:
        health, why = copy.health()
        if (health is Health.SOUND) == (copy in self._avoided):
            self._avoided ^= {copy}
            news = f"has no sound plan, so others take its requests if they can: {why}"
            _log.warning("replica %d %s", self.copies.index(copy), news if health else "can be used again")
        return health
