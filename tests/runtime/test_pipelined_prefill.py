"""One prompt's pieces in several stages at once. Barriers prove the overlap; nothing is timed."""

import itertools
import threading

import pytest
from harness import assert_close, before_each, engines_of
from sequences import tokens

from qplan.runtime import Bundle, BundleError
from qplan.runtime.executor.base import Executor

PIECE, GREEDY = 8, {"max_new_tokens": 4, "ignore_eos": True, "speculation": False}
SPLITS = {"llama": "ort,ov,tvm", "qwen3_5": "ort:2,ov:2,tvm", "gemma3": "tvm"}  # full, recurrent, windowed


@pytest.fixture
def pipelined(decoder_bundle, monkeypatch):
    """Opens a bundle here, as if each of its stages had a host. Also gives a plain one's answer."""

    def open_bundle(name, prompt, **options):
        folder = decoder_bundle(name, SPLITS[name])
        expected = Bundle(folder).generate(prompt, **GREEDY, **options)
        monkeypatch.setattr(Executor, "pipeline_chunk", PIECE)
        return Bundle(folder, slots=3), expected

    return open_bundle


def finish(batch, bundle, prompt):
    batch.add(answers := bundle.answers(prompt, **GREEDY))
    while batch:
        batch.step()
    return answers[0]


def test_every_stage_works_on_one_prompt_at_once(pipelined, monkeypatch):
    bundle, expected = pipelined("llama", prompt := tokens(43, 0), keep_logits=True)
    barrier, counts = threading.Barrier(3, timeout=60), []
    for engine, number in zip(engines_of(bundle, "prefill"), (2, 1, 0), strict=True):

        def meet(*_, calls=itertools.count(), number=number):  # noqa: B008
            if next(calls) == number:
                barrier.wait()

        before_each(monkeypatch, engine, "step", meet)
    before_each(monkeypatch, engine, "step", lambda _, chunks: counts.append(chunks[0].count))
    assert_close(bundle.generate(prompt, **GREEDY, keep_logits=True).logits, expected.logits)
    assert counts == [3, *[PIECE] * 5, 1, 1, 1]


def test_a_prompt_that_is_scored_loses_no_row(pipelined):
    bundle, expected = pipelined("llama", prompt := tokens(30, 1), prompt_logprobs=0)
    found = bundle.generate(prompt, **GREEDY, prompt_logprobs=0)
    wanted = [each.logprob for each in expected.prompt_logprobs]
    assert [each.logprob for each in found.prompt_logprobs] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("name", SPLITS)
def test_a_prompt_that_is_given_up_is_resumed_from_all_that_was_in_flight(pipelined, name):
    bundle, expected = pipelined(name, prompt := tokens(90, 2))
    batch, answers = bundle.batch(3, reuse=True), bundle.answers(prompt, **GREEDY)
    batch.add(answers)
    batch.step()
    batch.remove(answers[0])
    again, in_flight = finish(batch, bundle, prompt), 2 * len(engines_of(bundle, "prefill"))
    assert again.ids == expected.ids
    sent = 2 + (in_flight - 1) * PIECE
    assert again.reused_tokens == (sent if sent >= 32 else 0)  # a short prefix is not worth copying


def test_a_recurrent_snapshot_lies_a_whole_piece_before_the_prompts_end(pipelined):
    first = tokens(41, 3)
    bundle, expected = pipelined("qwen3_5", second := [*first[:-3], *tokens(20, 4)])
    batch = bundle.batch(3, reuse=True)
    finish(batch, bundle, first)
    found = finish(batch, bundle, second)
    assert (found.ids, found.reused_tokens) == (expected.ids, len(first) - PIECE)


def test_a_short_prompt_overtakes_a_long_one_in_a_server(pipelined):
    bundle, expected = pipelined("llama", prompt := tokens(120, 5))
    batch, long = bundle.batch(3), bundle.answers(prompt, **GREEDY)
    batch.interleave()
    batch.add(long)
    batch.step()
    batch.add(short := bundle.answers([5, 6], **GREEDY))
    while not short[0].ids:
        batch.step()
    assert not long[0].ids
    while batch:
        batch.step()
    assert long[0].ids == expected.ids


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_nothing_is_reused_of_a_prompt_in_which_a_stage_failed(pipelined, monkeypatch, name):
    bundle, expected = pipelined(name, prompt := tokens(96, 6))
    batch, calls = bundle.batch(3, reuse=True), itertools.count()
    before_each(monkeypatch, engines_of(bundle, "prefill")[1], "_run", lambda *_: 1 / (next(calls) != 6))
    with pytest.raises(BundleError, match="division by zero"):
        finish(batch, bundle, prompt)
    assert not batch
    again = finish(batch, bundle, prompt)
    assert (again.ids, again.reused_tokens) == (expected.ids, 0)
