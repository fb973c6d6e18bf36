"""Chunked prefill. Gaps are judged on scripted machines with a fake clock, and tokens on real engines."""

import dataclasses
import itertools
import statistics
import threading
import types

import numpy as np
import pytest
import zoo
from harness import before_each, executor_of
from servers import serving as served

from qplan.data.plan import Search
from qplan.runtime import Bundle, Sampling
from qplan.runtime.generation.chunk_size import ChunkSizer
from qplan.runtime.generation.scheduler import Scheduler
from qplan.runtime.generation.sequence import Request, TokenSequence
from qplan.runtime.generation.speculation.pacing import PassCosts

# Seconds: to read the weights; for a token; and for a token for each thousand before it.
MACHINES = {
    "135M on a workstation": (4e-3, 2e-4, 1.3e-4),
    "8B on a Pi": (0.4, 0.1, 0.01),
    "a GPU": (8e-3, 5e-5, 1e-5),
}


class Machine:
    slots, vocabulary, rewind, prefill_chunk, pipeline_chunk = 8, 4, None, 512, 0

    def __init__(self, costs, width=1):
        stage = types.SimpleNamespace(backend="tvm", caches=(), options={"graphs": [f"body.{width}"]})
        self.routes = dict.fromkeys(("prefill", "decode"), (types.SimpleNamespace(stage=stage),))
        self.costs, self.now, self.passes, self.noise = costs, 0.0, [], np.random.default_rng(0)

    def resume_point(self, slot, position):
        return position

    def can_resume(self, slot, position):
        return True

    def step(self, ids, chunks, phase, sampling):
        fixed, token, attention = self.costs
        work = sum(c.count * (token + attention * (c.position + c.count / 2) / 1000) for c in chunks)
        self.now += (fixed + work) * self.noise.uniform(1, 1.2)
        self.passes.append(chunks)
        return np.zeros((len(chunks), self.vocabulary), np.float32)


def sequence(prompt, count):
    return TokenSequence(Request(prompt, count, Sampling(), (), (), False, False), 0, 10**6, None)


def serving(machine, streams=1):
    scheduler = Scheduler(machine, PassCosts(), clock=lambda: machine.now, reuse=True)
    scheduler.interleave()
    scheduler.add(running := [sequence([3] * 20, 10**5) for _ in range(streams)])
    return scheduler, running


def gaps_until(machine, scheduler, stream, awaited, tokens=1):
    """The stream's, while the scheduler is stepped until each that is awaited has that many tokens."""
    stamps = [machine.now]
    while any(len(each.ids) < tokens for each in awaited):
        stamps += [machine.now for each in scheduler.step() if each is stream]
    return np.diff(stamps)


def prompts(count, length, new_tokens=1):
    return [sequence([n % 4, n // 4, *[0] * (length - 2)], new_tokens) for n in range(count)]


@pytest.mark.parametrize("new_tokens", [1, 16])
@pytest.mark.parametrize("name", MACHINES)
def test_seven_long_prompts_neither_stall_a_stream_nor_lose_much(name, new_tokens):
    seconds = []
    for streams in (0, 1):
        scheduler, running = serving(machine := Machine(MACHINES[name]), streams)
        stream = running[0] if streams else None
        usual = gaps_until(machine, scheduler, stream, running, 20)
        scheduler.add(long := prompts(7, 2000, new_tokens))
        start = machine.now
        gaps = gaps_until(machine, scheduler, stream, long)
        seconds.append(machine.now - start)
    assert max(gaps) < 10 * statistics.median(usual)
    assert seconds[0] / seconds[1] > 0.85


def test_chunks_shrink_as_the_context_deepens_and_after_a_jump_into_it():
    scheduler, (stream,) = serving(machine := Machine(MACHINES["135M on a workstation"]))
    usual = gaps_until(machine, scheduler, stream, [stream], 20)
    deep, shallow, resumed = (sequence(each, 1) for each in ([0] * 8000, [1] * 600, [0] * 8000 + [1] * 300))
    for each in (deep, shallow, resumed):
        scheduler.add([each])
        assert max(gaps_until(machine, scheduler, stream, [each])) < 10 * statistics.median(usual)
    assert resumed.reused_tokens == 8000


def test_a_static_graph_gets_whole_widths():
    scheduler, (stream,) = serving(machine := Machine(MACHINES["8B on a Pi"], width=64))
    scheduler.add(long := prompts(1, 640))
    gaps_until(machine, scheduler, stream, long)
    assert [chunks[1].count for chunks in machine.passes if chunks[1:]] == [64] * 10


@pytest.mark.parametrize("streams", [0, 1])
def test_a_cancelled_prompt_gets_no_further_pass_and_its_client_may_go_on_later(streams):
    scheduler, _ = serving(machine := Machine(MACHINES["a GPU"]), streams)
    scheduler.add([left := sequence([0] * 32000, 5)])
    while len(machine.passes) < 12:
        scheduler.step()
    read = machine.passes[-1][-1].end
    scheduler.remove(left)
    scheduler.add([short := sequence([1, 2], 1)])
    assert short in scheduler.step() and sum(chunk.count for chunk in machine.passes[-1]) == 2 + streams
    machine.length, machine.fork = lambda slot: read, lambda *_: None
    scheduler.add([again := sequence([0] * 32000, 5)])
    scheduler.step()
    assert 512 < again.reused_tokens == read <= 12 * 512


def test_a_client_that_leaves_amid_its_prompt_frees_the_server_after_that_chunk(decoder_bundle, monkeypatch):
    bundle = Bundle(decoder_bundle("llama", "ort,ov,tvm"), 1)
    counts, has_begun, has_left = [], threading.Event(), threading.Event()

    def note(ids, *_):
        counts.append(len(ids))
        has_begun.set()
        assert has_left.wait(60)

    monkeypatch.setattr(executor_of(bundle), "prefill_chunk", 16)
    with served(bundle) as server:
        before_each(monkeypatch, executor_of(bundle), "step", note)
        leaving = server.send("/v1/completions", {"prompt": [5] * 200})
        assert has_begun.wait(60)
        leaving.close()
        server.until("qplan_cancelled_total", 1)
        has_left.set()
        assert server.call("/v1/completions", {"prompt": [6, 7, 8], "max_tokens": 1})[0] == 200
    assert counts == [16, 3]


def test_a_short_prompt_goes_ahead_of_a_long_one_but_cannot_starve_it():
    scheduler, _ = serving(Machine(MACHINES["a GPU"]), 0)
    scheduler.add([long := sequence([0] * 4000, 1)])
    served = 0
    while not long.ids:
        scheduler.assign([short := sequence([1] * 100, 1)], served)
        scheduler.add([short])
        while not (short.ids or long.ids):
            scheduler.step()
        served += not long.ids
    assert served == 40


@pytest.mark.parametrize("way", ["one pass", "two passes", "overlapped"])
def test_tokens_do_not_depend_on_the_chunks(way, decoder_bundle, monkeypatch):
    split = Search(prefill="ort:3,ov", decode="ort:3,tvm") if way == "two passes" else "ort,ov,tvm"
    bundle, random = Bundle(decoder_bundle("llama", split), 4), np.random.default_rng(0)
    if way == "overlapped":
        bundle.manifest = dataclasses.replace(bundle.manifest, overlap=4, groups=2)
    start = random.integers(2, zoo.VOCABULARY, 60).tolist()
    texts = [
        start[:5],
        *([*start, *random.integers(2, zoo.VOCABULARY, n).tolist()] for n in (90, 3, 200, 40)),
    ]
    options = {"max_new_tokens": 30, "ignore_eos": True, "sampling": Sampling(1.0, seed=0)}
    expected = bundle.generate_batch(texts, 2, **options)
    sizes, passes = itertools.cycle([1, 7, 33]), []
    monkeypatch.setattr(ChunkSizer, "tokens", lambda *_: next(sizes))
    for call in ("step", "submit"):
        before_each(monkeypatch, executor_of(bundle), call, lambda ids, chunks, *_: passes.append(chunks))
    scheduler, sequences = bundle.batch(4, reuse=True), []
    scheduler.interleave()
    for text in texts:
        sequences += (samples := bundle.answers(text, 2, **options))
        scheduler.add(samples)
        while not samples[0].ids:
            scheduler.step()
    while scheduler:
        scheduler.step()
    assert [each.ids for each in sequences] == [each.ids for each in expected]
    assert any(each.reused_tokens for each in sequences)
    assert {len(chunks) > 1 for chunks in passes if chunks[-1].count == 33} == {way == "one pass"}
