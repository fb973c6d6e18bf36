"""`qplan-run generate` against the Python runner."""

import dataclasses
import inspect
import json
import random
import re

import numpy as np
import pytest
import zoo
from harness import refusal, run_py
from tokenizers import Tokenizer, decoders, models

from qplan.build.native import description
from qplan.runtime import Bundle, Sampling
from qplan.runtime.generation.settings import GenerationSettings

PROMPT = [5, 80, 7, 200, 33]


def ids(tokens):
    return "--ids", ",".join(map(str, tokens))


@pytest.fixture
def agree(answer):
    """Asserts that both runners give the same completion, and returns it."""

    def check(bundle, prompt=PROMPT, stop=(), count=24, ignore_eos=True, config=True, **sampling):
        biases = sampling.get("logit_bias", {})
        flags = [f"--{key.replace('_', '-')}={each}" for key, each in sampling.items() if each is not biases]
        flags += [f"--logit-bias={token}={bias}" for token, bias in biases.items()]
        flags += [f"--stop={text}" for text in stop] + ["--ignore-eos"] * ignore_eos
        flags += ["--no-generation-config"] * (not config) + [f"--max-new-tokens={count}"] * bool(count)
        found = answer(bundle.folder, "generate", *ids(prompt), *flags)
        options = {"stop": stop, "ignore_eos": ignore_eos, "generation_config": config, "speculation": False}
        wanted = bundle.generate(prompt, max_new_tokens=count, sampling=Sampling(**sampling), **options)
        assert (found["ids"], found["text"], found["finish"]) == (wanted.ids, wanted.text, wanted.finish), (
            flags
        )
        return wanted

    return check


@pytest.mark.parametrize(
    "name", ["llama", "gemma3", "lfm2", "qwen3_5"], ids=["full", "window", "convolution", "recurrent"]
)
def test_its_logits_are_the_same_over_chunks_and_to_the_contexts_end(name, decoder_bundle, run, tmp_path):
    bundle = Bundle(decoder_bundle(name, "tvm"))
    prompt = random.Random(0).choices(range(zoo.VOCABULARY), k=bundle.decoder.max_context - 20)
    assert len(prompt) > bundle.decoder.prefill_chunk
    request = "--max-new-tokens", 99, "--ignore-eos", "--logits", tmp_path / "logits.npy", "--json"
    done = run(bundle.folder, "generate", *ids(prompt), *request)
    expected = bundle.generate(prompt, max_new_tokens=99, ignore_eos=True, keep_logits=True)
    assert "is full" in done.stderr
    assert [json.loads(done.stdout)[key] for key in ("ids", "finish")] == [expected.ids, "context"]
    np.testing.assert_array_equal(np.load(tmp_path / "logits.npy"), expected.logits)


def test_a_seed_gives_the_same_tokens_under_any_settings(llama, agree):
    choices = {
        "top_k": [1, 3, 40, 280, 1000],
        "top_p": [0.05, 0.5, 0.95],
        "min_p": [0.02, 0.5],
        "presence_penalty": [-1.5, 2],
        "frequency_penalty": [-0.2, 0.7],
        "repetition_penalty": [0.8, 1.6],
        "logit_bias": [{7: 4.5, 300: 3}, dict.fromkeys(range(0, 301, 2), -100)],
    }
    bundle, rng = Bundle(llama), random.Random(0)
    for seed in (0, 2**64 - 1, *(rng.getrandbits(rng.choice([8, 40])) for _ in range(22))):
        settings = {name: rng.choice(options) for name, options in choices.items() if rng.random() < 0.35}
        agree(bundle, temperature=rng.choice([1e-40, 0.3, 1, 1, 5]), seed=seed, count=48, **settings)
    assert agree(bundle, frequency_penalty=2, repetition_penalty=3).ids != agree(bundle).ids


def test_without_a_seed_it_draws_afresh(llama, answer):
    request = "generate", *ids(PROMPT), "--temperature", 9, "--ignore-eos"
    assert answer(llama, *request)["ids"] != answer(llama, *request)["ids"]


def test_it_follows_the_generation_config(llama, altered, agree):
    plain = agree(Bundle(llama), count=64)
    first, second, third = plain.ids[:3]
    eager = [[[1], 50.0]]  # for the end of the sequence
    for generation in (
        {"repetition_penalty": 2, "max_new_tokens": 30},
        {"no_repeat_ngram_size": 2},
        {"suppress_tokens": [second, 9999]},
        {"begin_suppress_tokens": [first]},
        {"bad_words_ids": [[second, third], [1]]},
        {"sequence_bias": [[[first, 9], 30], [[10, 9], -1.5]]},
        {"sequence_bias": eager, "min_new_tokens": 4},
        {"sequence_bias": eager, "min_length": len(PROMPT) + 2},
        {"stop_strings": [next(each for each in plain.text[3:] if each.isalnum())]},
    ):
        bundle = Bundle(altered(llama, generation))
        assert agree(bundle, count=None, ignore_eos=False).ids != plain.ids, generation
    cuts = Bundle(altered(llama, {"top_k": 20, "top_p": 0.7, "min_p": 0.2, "repetition_penalty": 1.3}))
    drawn = [agree(cuts, temperature=2, seed=1, **own).ids for own in ({}, {"config": False}, {"top_k": 0})]
    assert len({*map(tuple, drawn)}) == 3


def test_no_setting_of_a_generation_config_is_left_out():
    """A new one needs its C too. The temperature is only a server's default."""
    written = set(re.findall(r"settings\.(\w+)", inspect.getsource(description._settings)))
    assert {field.name for field in dataclasses.fields(GenerationSettings)} - written == {"temperature"}


def test_it_stops_where_python_does(llama, agree):
    bundle, hot = Bundle(llama), {"temperature": 5, "seed": 3, "count": 40}
    text = agree(bundle, **hot).text
    assert "\ufffd" in text
    runs = [text[at : at + 3] for at in range(0, len(text) - 3, 3)]
    for stop in [each for each in runs if "\0" not in each and "\ufffd" not in each][:4]:
        assert agree(bundle, stop=[stop[:2] + "never", stop], **hot).finish == "stop"
        assert agree(bundle, stop=[stop + "never"], **hot).finish == "length"
    special = {"logit_bias": {0: 25}, **hot}
    assert agree(bundle, stop=["<s>"], **special).finish == "stop"
    assert agree(bundle, ignore_eos=False, logit_bias={1: 100}).finish == "eos"


def tokenizer_with(decoder, names):
    tokenizer = Tokenizer(models.BPE({name: id for id, name in enumerate(["<s>", "</s>", *names])}, []))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.decoder = decoder
    return tokenizer


SPACED = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
WORDS = ["▁a", "▁", "b", "▁▁▁c", '▁"né\\😀\n', "▁" + "long" * 40]


@pytest.mark.parametrize(
    "tokenizer",
    [
        tokenizer_with(decoders.Sequence(SPACED), [*WORDS, *(f"<0x{byte:02X}>" for byte in range(256))]),
        tokenizer_with(decoders.Metaspace(), WORDS),
        tokenizer_with(decoders.WordPiece(), ["a", "##b", "c", "##d", ".", "e"]),
    ],
    ids=["byte fallback", "metaspace", "wordpiece"],
)
def test_its_text_is_the_tokenizers(tokenizer, llama, altered, agree):
    bundle = Bundle(altered(llama, tokenizer=tokenizer))
    for first in range(2, 8):  # at the start of a text, and after a word
        assert all(agree(bundle, prompt, count=2, logit_bias={first: 100}).text for prompt in ([0], [0, 2]))
    assert agree(bundle, [0], count=500, temperature=50, seed=0).text


def test_tokens_whose_text_depends_on_their_neighbours_have_none(llama, altered, answer, run):
    folder = altered(llama, tokenizer=tokenizer_with(decoders.BPEDecoder(), ["a</w>", "b", "c</w>", "d"]))
    found = answer(folder, "generate", *ids(PROMPT))
    assert found["text"] is None
    assert run(folder, "generate", *ids(PROMPT)).stdout == ",".join(map(str, found["ids"])) + "\n"
    assert "stop strings" in refusal(run(folder, "generate", *ids(PROMPT), "--stop", "a"))


def test_it_prints_what_run_py_prints(llama, run, answer):
    def untimed(found):
        return [
            {key: None if key.endswith("_s") else each[key] for key in each} for each in found["completions"]
        ]

    request = "generate", "--ids", "5, 6", "--ids=7", "--samples", 2, "--seed", 4, "--temperature", 1
    request += "--max-new-tokens", 6, "--no-speculation"
    assert untimed(answer(llama, *request)) == untimed(json.loads(run_py(llama, *request, "--json").stdout))
    assert run(llama, *request).stdout == run_py(llama, *request).stdout
    request = "bench", "--prompt-tokens", 9, "--new-tokens", 3, "--runs", 2
    found, expected = answer(llama, *request), json.loads(run_py(llama, *request, "--json").stdout)
    assert found.keys() == expected.keys()
    assert found["prefill_tokens_per_s"] == pytest.approx(9 / found["first_token_s"], rel=1e-3)


def test_infer_gives_every_tokens_logits(llama, run, tmp_path):
    given = np.random.default_rng(0).integers(0, zoo.VOCABULARY, (2, 520), np.int32)
    command = "infer", "--input", tmp_path / "in.npz", "--output", tmp_path / "out.npz"
    np.savez(tmp_path / "in.npz", input_ids=given, attention_mask=np.ones_like(given))
    assert run(llama, *command).returncode == 0
    expected = Bundle(llama).infer(input_ids=given)["logits"]
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["logits"], expected)
    np.savez(tmp_path / "in.npz", input_ids=given, attention_mask=given % 2)
    assert "without padding" in refusal(run(llama, *command))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["generate"], "add --ids"),
        (["serve"], "need run.py"),
        (["generate", "--prompt", "Hi"], "need run.py"),
        (["generate", "--ids", ""], "empty"),
        (["generate", "--ids"], "needs 1,2,3"),
        (["generate", "--ids", "1,x"], "whole numbers"),
        (["generate", "--ids", "1-2"], "whole numbers"),
        (["generate", "--ids", "9" * 30], "whole numbers"),
        (["generate", "--ids", "1", "--ids", "-1"], "-1 is outside the vocabulary"),
        (["generate", "--ids", "301"], "ids run from 0 to 300"),
        (["generate", "--ids", "1," * 641], "context holds 640"),
        (["generate", "--ids=1", "--max-new-tokens=0"], "1 or more"),
        (["generate", "--ids=1", "--temperature=nan"], "0 or more"),
        (["generate", "--ids=1", "--temperature=inf"], "0 or more"),
        (["generate", "--ids=1", "--top-k=5"], "give a temperature"),
        (["generate", "--ids=1", "--samples=2"], "give a temperature"),
        (["generate", "--ids=1", "--temperature=1", "--top-p=0"], "above 0"),
        (["generate", "--ids=1", "--temperature=1", "--top-p=-1"], "0 or more"),
        (["generate", "--ids=1", "--temperature=1", f"--samples={2**62}"], "memory"),
        (["generate", "--ids=1", "--seed=-1"], "from 0 to"),
        (["generate", "--ids=1", "--logit-bias=301=1"], "ids run from"),
        (["generate", "--ids=1", "--logit-bias=3"], "as in"),
        (["generate", "--ids=1", *(f"--logit-bias={id}=-100" for id in range(301))], "no token to choose"),
        (["generate", "--ids=1", "--stop="], "empty"),
        (["generate", "--ids=1", "--stop=\udcff"], "UTF-8"),
        (["generate", "--ids=1", "--json=1"], "no value"),
        (["generate", "--ids=1", "--logits=nowhere/a.npy"], "cannot be written"),
        (["bench", "--new-tokens=1"], "at least 2"),
        (["bench", f"--prompt-tokens={2**63 - 1}"], "cannot be timed"),
        (["bench", "--batch=2"], "run.py"),
        (["check", "--threads=99999"], "threads"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_request_is_refused(arguments, words, llama, run):
    done = run(llama, *arguments)
    assert words in refusal(done)
    assert not done.stdout
