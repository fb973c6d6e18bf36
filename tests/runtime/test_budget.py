"""By default, the slots share the memory that the plan counts for caches."""

import ctypes
import dataclasses
import json
import math
import mmap

import numpy as np
import pytest
import zoo
from harness import engines_of, executor_of
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from installs import install

from qplan.runtime import Bundle, Sampling
from qplan.runtime.cli import main
from qplan.runtime.engines import onnx_cuda, onnx_runtime
from qplan.runtime.engines.base import reserve
from qplan.runtime.engines.pages import release
from qplan.runtime.serving import server

CONTEXT = zoo.POSITIONS


@pytest.fixture(scope="module")
def folder(decoder_bundle):
    return decoder_bundle("llama", "ort,ov,tvm")


@pytest.fixture(scope="module")
def on_onnx(decoder_bundle):
    """It also moves answers into neighbouring slots."""
    return decoder_bundle("llama", "ort")


@pytest.fixture(scope="module")
def alone(on_onnx):
    return Bundle(on_onnx, 1)


def resident_bytes(bundle):
    """Of every engine's caches, as the system counts them."""
    holders = [engine for engine in engines_of(bundle) if engine.stage.caches]  # the probe moves the cuts
    buffers = [each for engine in holders for group in engine._caches for each in group]
    pages = 0
    for buffer in buffers:
        flags = np.zeros(-(-buffer.nbytes // mmap.PAGESIZE), np.uint8)
        where = (ctypes.c_void_p(buffer.ctypes.data), ctypes.c_size_t(buffer.nbytes))
        assert not ctypes.CDLL(None).mincore(*where, ctypes.c_void_p(flags.ctypes.data))
        pages += int((flags & 1).sum())
    return pages * mmap.PAGESIZE


def served_by_default(folder, monkeypatch, use, *options):
    monkeypatch.setattr(server, "serve", lambda bundles, *_: use(*bundles.values()))
    assert main(folder, ["serve", *options]) == 0


@pytest.mark.parametrize(("options", "contexts"), [((), 1), (("--slots", "8"), 8)])
def test_long_prompts_one_at_a_time_take_the_planned_memory(folder, monkeypatch, options, contexts):
    def use(bundle):
        batch = bundle.batch(executor_of(bundle).slots, reuse=True)
        for first in range(2, 10):
            batch.add(bundle.answers([first] * (CONTEXT - 10), max_new_tokens=2))
            while batch:
                batch.step()
        assert (executor_of(bundle).slots, round(resident_bytes(bundle) / planned)) == (8, contexts)

    planned = sum(
        each["cache"] for each in json.loads((folder / "manifest.json").read_text())["memory"].values()
    )
    served_by_default(folder, monkeypatch, use, *options)


def test_a_gpu_gets_only_the_planned_slots(on_onnx, tmp_path, monkeypatch, host_as_gpu):
    folder = install(on_onnx, tmp_path / "bundle")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["stages"][0]["runs_on"] = "CUDAExecutionProvider"
    (folder / "manifest.json").write_text(json.dumps(manifest))
    on_cpu, real = {"runs_on": "CPUExecutionProvider"}, onnx_runtime._open
    monkeypatch.setattr(
        onnx_runtime, "_open", lambda stage, file: real(dataclasses.replace(stage, **on_cpu), file)
    )

    def use(bundle):
        assert len(bundle.generate_batch([[5], [6, 7], [8]], max_new_tokens=2)) == 3
        (engine,) = engines_of(bundle)
        assert isinstance(engine, onnx_cuda.CudaEngine) and len(engine.lengths) == 1
        held = sum(math.prod(each.shape) * each.dtype.itemsize for pair in engine._caches for each in pair)
        assert held == manifest["memory"]["ort"]["cache"]

    served_by_default(folder, monkeypatch, use)
    use(Bundle(folder))


@pytest.fixture(scope="module", params=["in turn", "overlapped"])
def shared(request, decoder_bundle):
    """With the most tokens that each slot has held since it was freed, and their greatest sum."""
    bundle = Bundle(
        decoder_bundle("llama", "ort" if request.param == "in turn" else "ort,ov,tvm"), 4, within_plan=True
    )
    if request.param == "overlapped":
        bundle.manifest = dataclasses.replace(bundle.manifest, overlap=2, groups=2)
    engine, bundle.marks, bundle.peak = engines_of(bundle)[-1], [0] * 4, 0

    def noting(name, call):
        def note(*given):
            result = call(*given)
            bundle.marks = list(map(max, bundle.marks, engine.lengths))
            if name == "free":
                bundle.marks[given[0]] = 0
            bundle.peak = max(bundle.peak, sum(bundle.marks))
            return result

        return note

    for name in ("step", "fork", "free"):
        setattr(engine, name, noting(name, getattr(engine, name)))
    return bundle


# A prompt's length, its last token, its new tokens, its samples, and the steps until the next request
REQUESTS = st.tuples(
    st.sampled_from([1, 40, 150, 290, 400, CONTEXT]),
    st.integers(2, 3),
    st.sampled_from([1, 5, 30, 90]),
    st.integers(1, 2),
    st.sampled_from([0, 3, 100]),
)


@settings(max_examples=8, phases=(Phase.explicit, Phase.generate))
@given(st.lists(REQUESTS, min_size=2, max_size=5))
@example([(150, 2, 200, 2, 0), (40, 3, 5, 1, 0)])  # the second sample outgrows its room
def test_any_requests_stay_within_it_and_get_their_own_answers(shared, alone, requests):
    batch, pairs, shared.peak = shared.batch(4, reuse=True), [], 0
    for length, last, count, samples, steps in requests:
        prompt = [*(2 + index % 251 for index in range(length - 1)), last]
        options = {"max_new_tokens": count, "ignore_eos": True, "sampling": Sampling(1.0, seed=last)}
        batch.add(answers := shared.answers(prompt, samples, **options))
        pairs += zip(answers, alone.generate_batch([prompt], samples, **options), strict=True)
        for _ in range(steps):
            batch.step() if batch else None
    while batch:
        batch.step()
    assert [answer.ids for answer, _ in pairs] == [expected.ids for _, expected in pairs]
    assert shared.peak <= shared.overlap * CONTEXT


def test_short_answers_run_together_and_one_that_waits_for_room_can_leave(on_onnx):
    bundle = Bundle(on_onnx)
    batch = bundle.batch(4)
    batch.add(answers := [bundle.answers([n] * 20, max_new_tokens=400, ignore_eos=True)[0] for n in range(4)])
    assert [len(batch.step()) for _ in range(5)] == [1, 1, 1, 1, 4]
    while len(grown := batch.step()) == 4:
        pass
    assert grown == answers[:3]
    batch.remove(answers[3])
    length = len(answers[3].ids)
    while batch:
        batch.step()
    assert [len(answer.ids) for answer in answers] == [400, 400, 400, length]


@given(st.integers(1, 4 * mmap.PAGESIZE), st.integers(0, 2))
def test_releasing_a_slot_leaves_its_neighbours(size, slot):
    (buffer := reserve((3, size), np.uint8))[:] = 1
    release([buffer], slot)
    assert np.delete(buffer, slot, 0).all() and buffer[slot].sum() < 2 * mmap.PAGESIZE
