"""Serves a model that generates, by continuous batching: one thread steps the scheduler for all requests."""

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..bundle import Bundle
from ..generation.best_of.request import BestOfN
from ..generation.scheduler import Scheduler
from ..generation.sequence import GRAMMAR_FAILED, Logprobs, TokenSequence
from ..telemetry.energy import Energy
from ..telemetry.sensors import SensorError
from .requests import Refusal
from .service import Service

_PROBE = -1  # as a client


@dataclass(frozen=True)
class Order:
    """What one request asks for."""

    sequences: Sequence[TokenSequence]  # the samples of the first prompt, then those of the second
    choices: int  # how many of them go back
    prompt_tokens: int
    samples: int = 1  # sequences for each prompt
    stream: bool = False
    stream_usage: bool = False
    logprobs: bool = False
    best_ofs: Sequence[BestOfN] = ()  # for the best of N: one for each prompt, over the same sequences
    explain: bool = False
    counted: bool = True  # in the metrics, which a health check is not
    is_part: bool = False  # of a longer request, which holds its own place in the queue, and times itself

    @property
    def places(self) -> int:
        return 0 if self.is_part else len(self.sequences)

    @property
    def first_samples(self) -> Sequence[TokenSequence]:
        """One for each prompt. A prompt is counted once, however many samples share it."""
        return self.sequences[:: self.samples]


@dataclass(frozen=True)
class Growth:
    """What a sequence has gained since it was last reported."""

    index: int
    text: str
    logprobs: Sequence[Logprobs]
    finish: str | None
    selection: dict[str, Any] | None = None


@dataclass(eq=False)
class ServedRequest:
    """Iterating gives its sequences' growth. Each comes whole, unless streamed with no choice to make."""

    order: Order
    client: int
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    events: "asyncio.Queue[Growth | Refusal | None]" = field(default_factory=asyncio.Queue)
    accepted_s: float = field(default_factory=time.perf_counter)
    ended: bool = False

    async def __aiter__(self) -> AsyncIterator[Growth]:
        while event := await self.events.get():
            if isinstance(event, Refusal):
                raise event
            yield event

    def send(self, growth: Growth) -> None:
        self.post(self.events.put_nowait, growth)

    def post(self, call: Callable[..., object], *arguments: object) -> None:
        """From the scheduler's thread to the server's, which may have stopped during the pass."""
        with contextlib.suppress(RuntimeError):
            self.loop.call_soon_threadsafe(call, *arguments)


@dataclass
class _Member:
    job: ServedRequest
    index: int
    best_of: BestOfN | None
    starts_prompt: bool  # the first of the samples that share it
    tokens: int = 0  # so far; with `pieces`, what has been reported
    pieces: int = 0


class Generations(Service):
    def __init__(
        self, bundle: Bundle, name: str, waiting: int, most_body_bytes: int, energy: Energy, reuse: bool
    ) -> None:
        super().__init__(bundle, name, bundle.pipeline.slots + waiting, most_body_bytes, energy)
        self._reuse = reuse
        # A job that comes again has lost its client.
        self._inbox: queue.SimpleQueue[ServedRequest | None] = queue.SimpleQueue()
        self._members: dict[TokenSequence, _Member] = {}
        self._thread = threading.Thread(target=self._serve, args=(self._new_scheduler(),), daemon=True)
        self._thread.start()

    def submit(self, order: Order, client: int) -> ServedRequest:
        self._accept(order.places)
        self._inbox.put(job := ServedRequest(order, client))
        return job

    def cancel(self, job: ServedRequest) -> None:
        if not job.ended:
            self.metrics.cancelled.inc()
            self._end(job, Refusal(499, "the client has left"))
            self._inbox.put(job)

    async def probe(self) -> None:
        # Two tokens, so that it finds the last probe's slot by its prefix, and evicts no more conversations.
        task = self.bundle.language_model
        (prompt,), _ = task.sample_prompts(1, 2 if task.takes_text else None)
        sequences = task.sequences(prompt, max_new_tokens=2, ignore_eos=True, generation_config=False)
        async for _growth in self.submit(Order(sequences, 1, 2, counted=False), _PROBE):
            pass

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _end(self, job: ServedRequest, refusal: Refusal | None = None) -> None:
        if not job.ended:
            job.ended = True
            self._release(job.order.places)
            if refusal is None:
                self._passed()
            job.events.put_nowait(refusal)

    def _fail(self, job: ServedRequest, error: Exception) -> None:
        self._end(job, self._failed(error))

    # All below runs in the scheduler's thread.

    def _new_scheduler(self) -> Scheduler:
        scheduler = self.bundle.batch(self.bundle.pipeline.slots, reuse=self._reuse)
        scheduler.interleave()
        return scheduler

    def _serve(self, scheduler: Scheduler) -> None:
        while self._read_inbox(scheduler):
            try:
                self._step(scheduler)
            except Exception as error:  # the caches are now in doubt, so every sequence ends
                jobs, self._members = {member.job for member in self._members.values()}, {}
                for job in jobs:
                    job.post(self._fail, job, error)
                scheduler = self._new_scheduler()
        scheduler.close()

    def _read_inbox(self, scheduler: Scheduler) -> bool:
        while not self._members or not self._inbox.empty():
            if (job := self._inbox.get()) is None:
                return False
            if job.ended:
                self._drop(job, scheduler)
            else:
                self._admit(job, scheduler)
        return True

    def _admit(self, job: ServedRequest, scheduler: Scheduler) -> None:
        sequences, best_ofs = job.order.sequences, job.order.best_ofs
        candidates_of = {sequence: best_of for best_of in best_ofs for sequence in best_of.answers}
        firsts = set(job.order.first_samples)
        for index, sequence in enumerate(sequences):
            self._members[sequence] = _Member(job, index, candidates_of.get(sequence), sequence in firsts)
        scheduler.assign(sequences, job.client)
        scheduler.add(() if best_ofs else sequences)
        for best_of in best_ofs:
            best_of.advance(scheduler)

    def _drop(self, job: ServedRequest, scheduler: Scheduler) -> None:
        for sequence in job.order.sequences:
            self._members.pop(sequence, None)
            scheduler.remove(sequence)

    def _step(self, scheduler: Scheduler) -> None:
        """The sequences that a pass serves share its energy, by their tokens in it."""
        if not self._members:
            return
        before_j, before_s = self._joules(scheduler), time.perf_counter()
        grown = scheduler.step()
        spent_j, spent_s = self._joules(scheduler) - before_j, time.perf_counter() - before_s
        best_ofs: dict[BestOfN, ServedRequest] = {}
        for sequence, tokens in scheduler.work.items():
            if (member := self._members.get(sequence)) and member.best_of:
                share = tokens / scheduler.work.total()
                member.best_of.spent_j += spent_j * share
                member.best_of.spent_s += spent_s * share
                best_ofs[member.best_of] = member.job
        for sequence in grown:
            if not (member := self._members.get(sequence)):
                continue
            if sequence.finish == "grammar" and not member.best_of:
                self._drop(member.job, scheduler)
                member.job.post(self._end, member.job, Refusal(400, GRAMMAR_FAILED, "invalid_value"))
            else:
                self._report(sequence, member)
        for best_of, job in best_ofs.items():
            if best_of.advance(scheduler):
                self._announce(best_of, job)

    def _joules(self, scheduler: Scheduler) -> float:
        """Read only for the best of N, so a meter that fails ends only them."""
        jobs = {member.job for member in self._members.values() if member.best_of}
        try:
            return self.energy.joules() if jobs else 0.0
        except SensorError as error:
            for job in jobs:
                self._drop(job, scheduler)
                job.post(self._end, job, Refusal(503, str(error), "meter_failed"))
            return 0.0

    def _report(self, sequence: TokenSequence, member: _Member) -> None:
        job, new = member.job, sequence.logprobs[member.tokens :]
        if job.order.counted:
            self._count(sequence, member)
        member.tokens = len(sequence.ids)
        if member.best_of:
            return
        if job.order.stream:
            text, member.pieces = "".join(sequence.pieces[member.pieces :]), len(sequence.pieces)
            if text or new or sequence.finish:
                job.send(Growth(member.index, text, new, sequence.finish))
        elif sequence.finish:
            job.send(_whole(member.index, sequence))
        if sequence.finish:
            self._retire([sequence], job)

    def _count(self, sequence: TokenSequence, member: _Member) -> None:
        metrics = self.metrics
        if not member.tokens:
            metrics.first_token.observe(time.perf_counter() - member.job.accepted_s)
            metrics.tokens.labels("prompt").inc(sequence.request.prompt_tokens * member.starts_prompt)
            metrics.tokens.labels("reused").inc(sequence.reused_tokens * member.starts_prompt)
        metrics.tokens.labels("generated").inc(len(sequence.ids) - member.tokens)
        if sequence.finish and sequence.per_token_s is not None:
            metrics.per_token.observe(sequence.per_token_s)

    def _announce(self, best_of: BestOfN, job: ServedRequest) -> None:
        order = job.order
        wanted = order.choices // len(order.best_ofs)
        for place, verdict in enumerate(best_of.verdicts[:wanted]):
            report = None if place else best_of.report(self.energy, order.explain)
            job.send(
                _whole(order.best_ofs.index(best_of) * wanted + place, best_of.drawn[verdict.index], report)
            )
        self._retire(best_of.answers, job)

    def _retire(self, sequences: Sequence[TokenSequence], job: ServedRequest) -> None:
        for sequence in sequences:
            del self._members[sequence]
        if not any(other in self._members for other in job.order.sequences):
            if job.order.counted and not job.order.is_part:
                self.metrics.latency.observe(time.perf_counter() - job.accepted_s)
            job.post(self._end, job)


def _whole(index: int, sequence: TokenSequence, selection: dict[str, Any] | None = None) -> Growth:
    return Growth(index, "".join(sequence.pieces), sequence.logprobs, sequence.finish, selection)
