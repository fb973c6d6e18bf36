"""A long draft's pieces in several stages at once, in a bundle that is opened as if each had a host."""

import itertools
import threading

import pytest
from harness import assert_close, before_each, engines_of, executor_of

from qplan.runtime import Bundle, Sampling
from qplan.runtime.executor.base import Executor
from qplan.runtime.generation.speculation import ahead, speculator
from qplan.runtime.generation.speculation.lookup import Lookup
from qplan.runtime.generation.speculation.pacing import Pacer

PROMPT = [5, 9, 200, 31, 7]


@pytest.fixture
def shown(decoder_bundle, monkeypatch):
    """A random model copies nothing, so the lookup is shown its answer, changed at `wrong`."""

    def open_bundle(wrong=(), name="llama", split="ort,ov,tvm", **options):
        model, options = Bundle(decoder_bundle(name, split)), {"ignore_eos": True, **options}
        plain = model.generate(PROMPT, speculation=False, keep_logits=True, **options)
        edited = [token ^ (index in wrong) for index, token in enumerate(plain.ids)]
        monkeypatch.setattr(speculator, "Lookup", lambda tokens: Lookup([*PROMPT, *edited, *tokens]))
        monkeypatch.setattr(Pacer, "choose", lambda _, offer, *rest: (2.0, min(len(offer.chances), 7)))
        monkeypatch.setattr(Pacer, "note_draft", lambda *_: None)
        monkeypatch.setattr(Executor, "pipeline_chunk", 8)
        pieces = []
        before_each(monkeypatch, executor_of(model), "submit", lambda ids, *_: pieces.append(len(ids)))

        def run():
            found = model.generate(PROMPT, speculation=True, keep_logits=True, **options)
            assert (found.ids, found.finish) == (plain.ids, plain.finish)
            assert_close(found.logits, plain.logits)
            return pieces

        return model, run

    return open_bundle


@pytest.mark.parametrize("wrong", [(), *((place, 90) for place in range(30, 39)), range(20, 120, 25)])
def test_it_changes_no_token_wherever_a_guess_is_wrong(shown, wrong):
    _, run = shown(wrong, max_new_tokens=120, sampling=Sampling(1.5, 40, seed=2))
    assert ahead.PIECE in run()


def test_it_stops_at_the_answers_limit(shown):
    for count in (40, 41, 47):
        assert shown(max_new_tokens=count, sampling=Sampling(1.5, seed=1))[1]()


def test_every_stage_works_on_one_draft_at_once(shown, monkeypatch):
    model, run = shown(max_new_tokens=80, sampling=Sampling(1.5, seed=1))
    barrier, met = threading.Barrier(3, timeout=60), []
    for engine, number in zip(engines_of(model, "decode"), (2, 1, 0), strict=True):

        def meet(*_, calls=itertools.count(), number=number):  # noqa: B008
            if threading.current_thread() is not threading.main_thread() and next(calls) == number:
                met.append(barrier.wait())

        before_each(monkeypatch, engine, "step", meet)
    run()
    assert len(met) == 3


def test_a_state_that_goes_back_only_so_far_is_not_drafted_ahead(shown):
    assert not shown(name="gemma3", split="tvm", max_new_tokens=80, sampling=Sampling(1.5, seed=1))[1]()
