"""A plan with stages on workers. A pass goes from each straight to the next, and then back to the runner."""

import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import cache, partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from ..engines import Chunk, Engine, State
from ..engines.base import Arrays
from ..executor.base import Executor
from ..executor.pipeline import Pipeline
from ..executor.stage_threads import StageTask
from ..format.manifest import StageEntry
from ..format.state import own_state
from ..sampling_params import ChunkSampling, SamplingParams
from . import frames
from .direct import DirectLinks
from .frames import Call, Frame, Message, Pass
from .sampling import least_version, rows_of, sent_for
from .stages import chunk_table, read_by, still_live

T = TypeVar("T")
_log = logging.getLogger("qplan")


class RemoteEngine(Engine):
    def __init__(self, stage: StageEntry, links: DirectLinks, host: str) -> None:
        super().__init__(stage, 0, 0)  # the worker keeps the books
        self.request: Callable[[Message, Arrays], Future[Frame]] = partial(links.request, host)
        self.run_alone: Callable[[Message, Arrays], Frame] = partial(links.call, host)
        self._network, self._host = links.network, host

    @property
    def shares_state_layout(self) -> bool:
        status = self._network.status_of(self._host)
        return status is None or status.state_layout == frames.STATE_LAYOUT

    @property
    def sampling_version(self) -> int:
        status = self._network.status_of(self._host)
        return status.sampling if status else 1

    def fork(self, source: int, target: int) -> None:
        self.request(Call("fork", self.stage.name, source, target), {}).result()

    def free(self, slot: int) -> None:
        self.request(Call("free", self.stage.name, slot), {}).result()

    def export_state(self, slot: int) -> State:
        return self.request(Call("export", self.stage.name, slot), {}).result().arrays

    def import_state(self, slot: int, state: Mapping[str, np.ndarray], length: int) -> None:
        own = own_state(self.stage.caches, state)
        self.request(Call("import", self.stage.name, slot, length), own).result()

    def _run(self, inputs: Arrays, chunks: Sequence[Chunk]) -> Arrays:
        raise NotImplementedError("its passes go out as whole stage tasks")


class RemotePipeline(Pipeline):
    submit_last = Executor.submit_last  # the cache is handed over when it is first decoded

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._tokens: list[list[int]] = [[] for _ in range(self.slots)]  # for the penalties
        self._warned = False
        self._is_alone = False  # whether the pass that is running overlaps no other
        self._legs = cache(_legs)
        self._sent: dict[tuple[str, ...], Pass] = {}  # the latest, by its route

    def fork(self, source: int, target: int) -> None:
        super().fork(source, target)
        self._tokens[target] = list(self._tokens[source])

    def _run(self, tasks: Sequence[StageTask], result: Callable[[], T]) -> T:
        self._drain()
        self._is_alone = True
        try:
            return super()._run(tasks, result)
        finally:
            self._is_alone = False

    def _hand_over(self, slot: int, phase: str, length: int) -> None:
        """Where a worker of another release lays its state out differently, the phase reads the tokens."""
        if all(engine.shares_state_layout for engine in self.engines if isinstance(engine, RemoteEngine)):
            super()._hand_over(slot, phase, length)
            return
        if not self._warned:
            _log.warning("its workers are of another release, so each phase reads the prompt; compile again")
            self._warned = True
        for ids, chunk, _ in self._pieces(slot, self._tokens[slot][:length], 0, False, None):
            self._run(*self._pass(self.routes[phase], {"in.ids": np.array([ids], np.int64)}, [chunk], [None]))
        self._current[phase][slot] = length

    def _encode_tasks(self, route: Sequence[Engine], live: Arrays, slot: int) -> list[StageTask]:
        here = partial(super()._encode_tasks, live=live, slot=slot)
        return self._across_hosts(route, live, here, None, slot)

    def _stage_tasks(
        self,
        route: Sequence[Engine],
        live: Arrays,
        chunks: Sequence[Chunk],
        wanted: Sequence[SamplingParams | None] = (),
    ) -> list[StageTask]:
        live.update(chunk_table(chunks))
        here = partial(super()._stage_tasks, live=live, chunks=chunks)
        return self._across_hosts(route, live, here, tuple(wanted) if wanted else None)

    def _pass(
        self, route: Sequence[Engine], live: Arrays, chunks: Sequence[Chunk], sampling: ChunkSampling
    ) -> tuple[list[StageTask], Callable[[], np.ndarray]]:
        ids = iter(live["in.ids"][0].tolist())
        for chunk in chunks:
            self._tokens[chunk.slot][chunk.position :] = islice(ids, chunk.count)
        version = route[-1].sampling_version if isinstance(route[-1], RemoteEngine) else 0
        # A head of an earlier release would skip the keys that it does not know, so it sends its logits.
        if sampling is None or version < least_version(sampling):
            return super()._pass(route, live, chunks, sampling)
        wanted, arrays = sent_for(chunks, sampling, self._tokens)
        live.update(arrays)
        return self._stage_tasks(route, live, chunks, wanted), partial(rows_of, live)

    def _across_hosts(
        self,
        route: Sequence[Engine],
        live: Arrays,
        here: Callable[[Sequence[Engine]], list[StageTask]],
        draws: tuple[SamplingParams | None, ...] | None,
        encodes: int | None = None,
    ) -> list[StageTask]:
        """One task for each run of stages on workers, and `here`'s for the stages in this process."""
        tasks: list[StageTask] = []
        for engine, names, read in self._legs(tuple(route)):
            if isinstance(engine, RemoteEngine):
                sent = self._sent.get(names)  # it is much the same for each token, and takes long to hash
                if sent is None or sent.draws != draws or sent.encodes != encodes:
                    sent = self._sent[names] = Pass(names, draws, None, encodes)
                tasks.append((engine.stage.device, partial(self._send, engine, sent, live, read)))
            else:
                tasks += here([engine])
        return tasks

    def _send(
        self, first: RemoteEngine, message: Pass, live: Arrays, read: frozenset[str]
    ) -> "Future[None] | None":
        if self._is_alone:
            live.update(first.run_alone(message, still_live(live, read)).arrays)
            return None
        landed: Future[None] = Future()
        first.request(message, still_live(live, read)).add_done_callback(partial(_land, landed, live))
        return landed


def _legs(route: Sequence[Engine]) -> list[tuple[Engine, tuple[str, ...], frozenset[str]]]:
    """The engines that the runner starts, each with the stages from there on, and what they read."""
    remote, stages = [isinstance(each, RemoteEngine) for each in route], [each.stage for each in route]
    return [
        (engine, tuple(stage.name for stage in stages[at:]), read_by(stages[at:]))
        for at, engine in enumerate(route)
        if not (at and remote[at] and remote[at - 1])
    ]


def _land(landed: "Future[None]", live: Arrays, reply: "Future[Frame]") -> None:
    if error := reply.exception():
        landed.set_exception(error)
        return
    live.update(reply.result().arrays)
    landed.set_result(None)
