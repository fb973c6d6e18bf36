"""Stages that work on successive requests at once. Barriers prove the overlap; nothing is timed."""

import dataclasses
import json
import threading

import numpy as np
import pytest
import zoo
from harness import (
    THREE_ENGINES,
    ZOO,
    assert_close,
    before_each,
    compile_to,
    engines_of,
    executor_of,
    failing,
    refusal,
    run_py,
)

from qplan.data.plan import Search
from qplan.runtime import Bundle, BundleError, Sampling
from qplan.runtime.inputs import feeds

PROMPTS = [np.random.default_rng(n).integers(2, zoo.VOCABULARY, n).tolist() for n in (3, 11, 1, 40, 7)]


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """One device holds both ends, where queues with limits of their own would deadlock."""
    target = tmp_path_factory.mktemp("target") / "edge.yaml"
    target.write_text(THREE_ENGINES.read_text() + "objective: throughput\n")
    folder = tmp_path_factory.mktemp("bundle")
    return compile_to(folder, f"{ZOO}:Skips", "ort,tvm,ort", zoo.Skips.inputs, target)


@pytest.fixture(scope="module", params=["the same stages", "other stages"])
def decoder(request, decoder_bundle):
    phases = Search(prefill="ort:3,ov", decode="ort:3,tvm")
    return decoder_bundle("llama", "ort,ov,tvm" if request.param == "the same stages" else phases)


def requests(bundle, count):
    return [feeds.sample(bundle.manifest, feeds.typical_sizes(bundle.manifest), n) for n in range(count)]


def overlapped(folder, slots, groups):
    bundle = Bundle(folder, slots)
    decoder = dataclasses.replace(bundle.decoder, prefill_chunk=16)
    bundle.manifest = dataclasses.replace(bundle.manifest, overlap=slots, groups=groups, decoder=decoder)
    return bundle


def meet(monkeypatch, calls):
    """Each engine waits, in its call of that number, until the others are in theirs."""
    barrier = threading.Barrier(len(calls), timeout=60)
    for engine, number in calls.items():

        def wait(*_, numbers=iter(range(10**6)), number=number):  # noqa: B008
            if next(numbers) == number:
                barrier.wait()

        before_each(monkeypatch, engine, "step", wait)


def test_frames_overlap_come_in_order_and_may_share_a_buffer(network, monkeypatch):
    bundle = Bundle(network)
    given, read = requests(bundle, 12), []
    expected = [bundle.infer(each) for each in given]
    first, second, _ = engines_of(bundle, "forward")
    meet(monkeypatch, {first: 1, second: 0})

    def camera(buffers):
        for each in given:
            for name, array in each.items():
                buffers.setdefault(name, np.empty_like(array))[...] = array
            read.append(1)
            yield buffers

    results = bundle.infer_many(camera({}))
    for number, wanted in enumerate(expected):
        np.testing.assert_equal(next(results), wanted)
        assert len(read) - number <= bundle.manifest.overlap
    assert not list(results)


def test_a_bad_frame_comes_after_the_results_before_it(network):
    bundle = Bundle(network)
    good, other = requests(bundle, 2)
    results = bundle.infer_many([good, other, {"wrong": np.zeros(1)}, good], in_flight=4)
    np.testing.assert_equal([next(results), next(results)], [bundle.infer(good), bundle.infer(other)])
    with pytest.raises(BundleError, match="wrong"):
        next(results)


def test_a_failing_stage_is_named_and_the_bundle_goes_on(network):
    bundle = Bundle(network)
    given = requests(bundle, 5)
    with failing(engines_of(bundle, "forward")[1]), pytest.raises(BundleError, match=r"stage tvm.* failed"):
        list(bundle.infer_many(given))
    np.testing.assert_equal(list(bundle.infer_many(given)), [bundle.infer(each) for each in given])


def test_run_py_takes_many_files_and_measures_the_stream(network, tmp_path):
    bundle, output = Bundle(network), tmp_path / "out"
    given = {tmp_path / f"{n}.npz": each for n, each in enumerate(requests(bundle, 3))}
    for path, each in given.items():
        np.savez(path, **each)
    assert "make it first" in refusal(run_py(network, "infer", "--input", *given, "--output", output))
    assert "replace an input" in refusal(run_py(network, "infer", "--input", *given, "--output", tmp_path))
    output.mkdir()
    np.savez(bad := tmp_path / "bad.npz", wrong=np.zeros(1))
    assert refusal(run_py(network, "infer", "--input", *given, bad, "--output", output)).startswith(str(bad))
    for path, each in given.items():
        np.testing.assert_equal(dict(np.load(output / path.name)), bundle.infer(each))
    assert len(list(output.iterdir())) == len(given)
    assert json.loads(run_py(network, "bench", "--json").stdout)["batch"] == bundle.manifest.overlap > 1


@pytest.mark.parametrize(("slots", "groups"), [(2, 1), (4, 2), (7, 3)])
def test_each_answer_is_what_it_would_be_alone(decoder, slots, groups):
    options = {"max_new_tokens": 12, "sampling": Sampling(3.0, seed=1), "stop": "word1", "keep_logits": True}
    alone = Bundle(decoder, slots=1)
    found = overlapped(decoder, slots, groups).generate_batch(PROMPTS, samples=2, **options)
    for ours, theirs in zip(found, alone.generate_batch(PROMPTS, samples=2, **options), strict=True):
        assert (ours.ids, ours.text, ours.finish) == (theirs.ids, theirs.text, theirs.finish)
        assert_close(ours.logits, theirs.logits)


def test_groups_decode_at_the_same_time(decoder, monkeypatch):
    bundle = overlapped(decoder, 2, 2)
    batch = bundle.batch(2)
    answers = [bundle.answers(prompt, max_new_tokens=60, ignore_eos=True)[0] for prompt in PROMPTS[:2]]
    batch.add(answers)
    while not all(answer.ids for answer in answers):
        batch.step()
    executor_of(bundle).export_state(0)  # waits for what is in flight
    first, *_, last = engines_of(bundle, "decode")
    meet(monkeypatch, {first: 1, last: 0})
    while batch:
        batch.step()
    assert [len(answer.ids) for answer in answers] == [60, 60]


def test_answers_may_leave_in_flight(decoder):
    bundle, random = overlapped(decoder, 3, 2), np.random.default_rng(0)
    options = {"max_new_tokens": 10, "ignore_eos": True}
    answers = [bundle.answers(prompt, **options)[0] for prompt in 3 * PROMPTS]
    batch, leaving = bundle.batch(3), answers[::2]
    batch.add(answers)
    while batch:
        batch.step()
        if leaving and random.random() < 0.3:
            batch.remove(leaving.pop(0))
    expected = 3 * [Bundle(decoder).generate(prompt, **options).ids for prompt in PROMPTS]
    assert [answer.ids for answer in answers[1::2]] == expected[1::2]
    assert all(answer.ids == ids[: len(answer.ids)] for answer, ids in zip(answers, expected, strict=True))
    assert any(not answer.finish for answer in answers)
