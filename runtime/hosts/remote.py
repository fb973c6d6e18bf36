"""A plan with stages on workers. A pass goes from each straight to the next, and then back to the runner."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial

import numpy as np

from ..engines import Chunk, Engine, State
from ..engines.base import Arrays
from ..executor.base import Executor, Samplers
from ..executor.pipeline import Pipeline
from ..executor.stage_threads import StageTask
from ..format.manifest import StageEntry
from ..format.state import own_state
from ..generation.sequence import TokenSequence
from . import sampling
from .frames import Call, Frame, Message, Pass
from .network import Network
from .stages import chunk_table, still_live


class RemoteEngine(Engine):
    def __init__(self, stage: StageEntry, network: Network, host: str) -> None:
        super().__init__(stage, 0, 0)  # the worker keeps the books
        self.request: Callable[[Message, Arrays], Future[Frame]] = partial(network.request, host)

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
    submit_prefill = Executor.submit_prefill  # the cache is handed over when it is first decoded

    def _stage_tasks(
        self,
        route: Sequence[Engine],
        live: Arrays,
        chunks: Sequence[Chunk],
        wanted: sampling.ChunkSampling | None = None,
    ) -> list[StageTask]:
        def send(first: RemoteEngine, rest: Sequence[StageEntry]) -> Future[None]:
            landed: Future[None] = Future()
            message = Pass(tuple([stage.name for stage in rest]), wanted)
            arrays = still_live(live, rest) | chunk_table(chunks)
            first.request(message, arrays).add_done_callback(partial(take, landed))
            return landed

        def take(landed: Future[None], reply: Future[Frame]) -> None:
            if error := reply.exception():
                landed.set_exception(error)
                return
            live.update(reply.result().arrays)
            landed.set_result(None)

        tasks: list[StageTask] = []
        for index, engine in enumerate(route):
            if not isinstance(engine, RemoteEngine):
                tasks += super()._stage_tasks([engine], live, chunks)
            elif not index or not isinstance(route[index - 1], RemoteEngine):
                tasks.append((engine.stage.device, partial(send, engine, [e.stage for e in route[index:]])))
        return tasks

    def _pass(
        self, route: Sequence[Engine], live: Arrays, chunks: Sequence[Chunk], samplers: Samplers
    ) -> tuple[list[StageTask], Callable[[], np.ndarray]]:
        if samplers is None or not isinstance(route[-1], RemoteEngine) or not _can_choose(samplers):
            return super()._pass(route, live, chunks, samplers)
        wanted, texts = sampling.sampling_of(live["in.ids"][0].tolist(), chunks, samplers)
        live.update(texts)
        return self._stage_tasks(route, live, chunks, wanted), partial(sampling.rows_of, live)


def _can_choose(samplers: Sequence[TokenSequence | None]) -> bool:
    return not any(sequence and sequence.request.keep_logits for sequence in samplers)
