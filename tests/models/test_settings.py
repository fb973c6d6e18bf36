"""The generation config, against transformers' own `generate`."""

import dataclasses
import json

import numpy as np
import pytest
import torch
import transformers
import zoo

from qplan.passes.load.generation_config import APPLIED, read_settings
from qplan.runtime import Sampling
from qplan.runtime.generation.sequence import Request, TokenSequence
from qplan.runtime.generation.settings import GenerationSettings

PROMPT = [7, 8, 9, 7, 8]


def settings_of(**config):
    stored = json.dumps(read_settings(transformers.GenerationConfig(**config))[0], allow_nan=False)
    return GenerationSettings(**json.loads(stored))


@pytest.fixture(scope="module")
def module():
    return zoo.decoder("gpt2")


def greedy(module, **config):
    result = module.generate(torch.tensor([PROMPT]), max_new_tokens=16, do_sample=False, **config)
    return result[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize(
    "config_for",
    [
        lambda plain: {"repetition_penalty": 3.0},
        lambda plain: {"no_repeat_ngram_size": 1},
        lambda plain: {"no_repeat_ngram_size": 2, "sequence_bias": [[[7], 50.0], [[7, 8], 60.0]]},
        lambda plain: {"sequence_bias": [[plain[:2], float("-inf")]]},
        lambda plain: {"bad_words_ids": [plain[1:3], [1]]},
        lambda plain: {"suppress_tokens": plain[:3]},
        lambda plain: {"begin_suppress_tokens": plain[:1]},
        lambda plain: {"min_new_tokens": 4, "sequence_bias": [[[1], 99.0]]},
        lambda plain: {"min_length": 8, "sequence_bias": [[[1], 99.0]]},
    ],
)
def test_greedy_tokens_are_those_of_transformers(module, config_for):
    config = config_for(plain := greedy(module))
    answer = TokenSequence(
        Request(PROMPT, 16, Sampling(), (), (1,), False, False, settings=settings_of(**config)), 0, 99, None
    )
    while not answer.finish:
        with torch.no_grad():
            answer.take(module(torch.tensor([PROMPT + answer.ids])).logits[0, -1].numpy())
    assert answer.ids == greedy(module, **config) != plain


def test_the_configs_cuts_apply_unless_the_caller_names_their_own():
    settings, logits = (
        settings_of(do_sample=True, top_k=40, top_p=0.95, min_p=0.1),
        torch.linspace(-4, 4, 256)[None] ** 3 / 9,
    )
    assert settings.completed(Sampling()) == Sampling()
    assert settings.completed(Sampling(0.7, top_k=0)).top_k == 0
    found, scores = settings.completed(Sampling(0.7)).weights(logits[0].numpy()), logits / 0.7
    for warper in (
        transformers.TopKLogitsWarper(40),
        transformers.TopPLogitsWarper(0.95),
        transformers.MinPLogitsWarper(0.1),
    ):
        scores = warper(None, scores)
    np.testing.assert_allclose(found / found.sum(), scores.softmax(1)[0], atol=1e-6)


def test_every_setting_is_applied_or_noted():
    assert set(APPLIED) == {field.name for field in dataclasses.fields(GenerationSettings)}
    assert read_settings(transformers.GenerationConfig(num_beams=4)) == (
        {},
        ["the runner does not apply the generation config's num_beams"],
    )
