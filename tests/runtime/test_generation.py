import collections

import numpy as np
import pytest
import torch
import transformers
import zoo
from harness import assert_close, executor_of
from hypothesis import given
from hypothesis import strategies as st

from qplan.runtime import Bundle, BundleError, Sampling
from qplan.runtime.engines import Chunk
from qplan.runtime.errors import WrongResultError
from qplan.runtime.generation.sampling import Sampler
from qplan.runtime.generation.stops import StopStrings


@pytest.fixture(scope="module")
def bundle(decoder_bundle):
    return Bundle(decoder_bundle("llama", "ort,ov,tvm"))


@pytest.mark.parametrize("length", [1, 20, 600], ids="{} tokens".format)
def test_greedy_generation_is_transformers(bundle, length):
    prompt = np.random.default_rng(length).integers(2, zoo.VOCABULARY, length).tolist()
    expected = zoo.decoder("llama").generate(
        torch.tensor([prompt]),
        max_new_tokens=12,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    found = bundle.generate(prompt, max_new_tokens=12, keep_logits=True)
    assert found.ids == expected.sequences[0, length:].tolist()
    assert found.text == zoo.tokenizer().decode(found.ids, skip_special_tokens=True)
    assert_close(found.logits, torch.cat(expected.logits).numpy())


def test_each_reason_to_finish(bundle):
    free = bundle.generate("Hello", max_new_tokens=2000, sampling=Sampling(50.0, seed=1), ignore_eos=True)
    assert (free.finish, len(free.ids)) == ("context", zoo.POSITIONS - 5 + 1)
    ended = bundle.generate("Hello", max_new_tokens=2000, sampling=Sampling(50.0, seed=1))
    assert (ended.finish, ended.ids) == ("eos", free.ids[: free.ids.index(1) + 1])
    stopped = bundle.generate(
        "Hello", max_new_tokens=2000, sampling=Sampling(50.0, seed=1), stop="rd", ignore_eos=True
    )
    assert (stopped.finish, stopped.text) == ("stop", free.text[: free.text.index("rd")])
    assert bundle.generate("Hello", max_new_tokens=1, ignore_eos=True).finish == "length"


def test_the_chat_template_renders_as_in_transformers(bundle):
    messages = [{"role": "system", "content": " Be brief. "}, {"role": "user", "content": "{{ 7 * 7 }} é"}]
    assert (
        bundle.encode(messages)
        == zoo.tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )


@given(st.text(max_size=12), st.integers(0, 2))
def test_streamed_pieces_join_to_the_whole_text(bundle, text, cut):
    ids = bundle.encode(text + "日本🙂")
    ids = ids[: len(ids) - cut]
    stream = bundle.tokenizer.stream()
    pieces = [stream.push(token, index == len(ids)) for index, token in enumerate(ids, 1)]
    assert "".join(pieces) == bundle.tokenizer._tokenizer.decode(ids)
    assert "\ufffd" in text or "\ufffd" not in "".join(pieces[:-1])


@given(st.lists(st.text("ab", max_size=3)), st.text("ab", min_size=1, max_size=4))
def test_text_ends_just_before_a_stop_string_however_it_is_split(pieces, stop):
    stops = StopStrings([stop, "never"])
    passed = [stops.push(p, index == len(pieces)) for index, p in enumerate(pieces, 1) if not stops.found]
    assert "".join(passed) == "".join(pieces).partition(stop)[0]
    assert stops.found == (stop in "".join(pieces))


@given(
    st.integers(0, 99), st.floats(0.1, 3), st.integers(0, 300), st.floats(0.05, 1), st.sampled_from([50, 900])
)
def test_sampling_has_the_distribution_of_transformers(seed, temperature, top_k, top_p, size):
    logits = 3 * np.random.default_rng(seed).standard_normal(size, np.float32)
    scores = transformers.TemperatureLogitsWarper(temperature)(None, torch.tensor(logits[None]).double())
    scores = transformers.TopPLogitsWarper(top_p)(
        None, transformers.TopKLogitsWarper(top_k or size)(None, scores)
    )
    weights = Sampling(temperature, top_k, top_p).weights(logits)
    np.testing.assert_allclose(weights[:size] / weights.sum(), scores.softmax(-1)[0], atol=1e-6)


@pytest.mark.parametrize("over", ["places", "samples", "seeds"])
def test_draws_follow_the_weights(over):
    chances = {0: 0.1, 1: 0.3, 256: 0.2, 257: 0.05, 300: 0.15, 599: 0.2}  # in three blocks, sharing lanes
    logits = np.full(600, -np.inf, np.float32)
    logits[list(chances)] = np.log(list(chances.values()))
    draws = collections.Counter(
        Sampler(Sampling(1.0, seed=n * (over == "seeds")), n * (over == "samples")).choose(
            logits, n * (over == "places")
        )
        for n in range(4000)
    )
    assert draws.keys() == chances.keys()
    chi_square = sum((draws[token] - 4000 * p) ** 2 / (4000 * p) for token, p in chances.items())
    assert chi_square < 20.5  # the 0.999 quantile for 5 degrees of freedom


@pytest.mark.parametrize("temperature", [1e-320, 1e-40, 1e300])
def test_extreme_temperatures_draw_a_possible_token(temperature):
    logits = np.array([-np.inf, 1, 30], np.float32)
    draws = {Sampler(Sampling(temperature, seed=0)).choose(logits, index) for index in range(30)}
    assert draws == ({2} if temperature < 1 else {1, 2})


def test_a_stream_that_was_overtaken_fails_rather_than_go_wrong(bundle):
    first = iter(bundle.stream([5, 6], max_new_tokens=200, ignore_eos=True))
    next(first)
    bundle.generate([7], max_new_tokens=1)
    with pytest.raises(BundleError, match="later request"):
        list(first)


def test_logits_that_are_not_finite_name_their_stage(bundle):
    state = {
        name: np.full(shape, np.nan)
        for spec in bundle.manifest.caches
        for name, shape in spec.layout(1).items()
    }
    executor_of(bundle).import_state(0, state, 1)
    first = next(stage for stage in bundle.manifest.stages if stage.caches)
    with pytest.raises(WrongResultError, match=first.name):
        executor_of(bundle).step([3], [Chunk(0, 1, 1)])
