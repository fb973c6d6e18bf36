"""Speculation on real engines. A clock that makes wide passes and drafts cheap keeps it switched on."""

import collections
import json
import shutil

import numpy as np
import pytest
import zoo
from harness import assert_close, eager
from hypothesis import given
from hypothesis import strategies as st

from qplan.runtime import Bundle, Sampling, cli, loader
from qplan.runtime.executor.pipeline import Pipeline
from qplan.runtime.generation.scheduler import Scheduler
from qplan.runtime.generation.speculation import speculator
from qplan.runtime.generation.speculation.draft import DraftModel
from qplan.runtime.generation.speculation.lookup import Lookup
from qplan.runtime.generation.speculation.pacing import Pacer

PROMPT = [5, 9, 200, 31, 7]


@pytest.fixture(scope="module")
def folder(decoder_bundle, tmp_path_factory):
    """The model drafts for itself."""
    folder = tmp_path_factory.mktemp("drafted")
    shutil.copytree(decoder_bundle("llama", "ort,ov,tvm"), folder, dirs_exist_ok=True)
    shutil.copytree(decoder_bundle("llama", "ort"), folder / "draft")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["decoder"]["draft"] = "draft"
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return Bundle(folder)


@pytest.fixture(autouse=True)
def cheap_drafts(monkeypatch):
    now, step = [0.0], Pipeline.step

    def timed(self, *arguments):
        now[0] += 1.0 if len(self.engines) > 1 else 0.01
        return step(self, *arguments)

    monkeypatch.setattr(Pipeline, "step", timed)
    monkeypatch.setattr(
        loader, "Scheduler", lambda *given, **named: Scheduler(*given, clock=lambda: now[0], **named)
    )
    monkeypatch.setattr(loader, "DraftModel", lambda *arguments: DraftModel(*arguments, clock=lambda: now[0]))


def both_ways(model, prompt, **options):
    found, plain = (
        model.generate(prompt, speculation=on, keep_logits=True, **options) for on in (True, False)
    )
    assert (found.ids, found.text, found.finish) == (plain.ids, plain.text, plain.finish)
    assert_close(found.logits, plain.logits)
    assert plain.speculation is None
    return found


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.5, 40, 0.9, seed=2)], ids=["greedy", "sampled"])
def test_a_perfect_draft_changes_only_the_time(model, sampling):
    found = both_ways(model, PROMPT, max_new_tokens=60, sampling=sampling, ignore_eos=True)
    report = found.speculation
    assert (report.sources, report.acceptance) == (["draft"], 1.0)
    assert report.accepted > 45
    passes = len(found.ids) - 1 - report.accepted
    assert found.per_token_s * 59 == pytest.approx(passes + 0.01 * report.drafted)


def test_every_end_is_exact_inside_a_draft(model):
    options = {"sampling": Sampling(50.0, seed=1), "max_new_tokens": 600}
    ended = both_ways(model, PROMPT, **options)
    assert (ended.finish, ended.speculation.acceptance < 1) == ("eos", True)
    for start in range(20, 60, 8):
        assert both_ways(model, PROMPT, stop=ended.text[start : start + 4], **options).finish == "stop"
    for count in range(1, 20):
        assert len(both_ways(model, PROMPT, max_new_tokens=count, ignore_eos=True).ids) == count
    full = both_ways(model, [7] * (zoo.POSITIONS - 40), ignore_eos=True, **options)
    assert (full.finish, len(full.ids), full.speculation.accepted > 20) == ("context", 41, True)


def test_lookup_changes_nothing_whether_it_is_right_or_wrong(decoder_bundle, monkeypatch):
    """A random model copies nothing, so the lookup is shown its answer, with some tokens changed."""
    model = Bundle(decoder_bundle("llama", "ort,ov,tvm"))
    answer = model.generate(PROMPT, max_new_tokens=90, ignore_eos=True, speculation=False).ids
    edited = [token if index % 25 else 0 for index, token in enumerate(answer, 1)]
    monkeypatch.setattr(speculator, "Lookup", lambda tokens: Lookup([*PROMPT, *edited, *tokens]))
    report = both_ways(model, PROMPT, max_new_tokens=90, ignore_eos=True).speculation
    assert report.sources == ["lookup"]
    assert 0 < report.accepted < report.drafted


def test_sampling_keeps_its_distribution_under_a_biased_draft(model, monkeypatch):
    """The second token is always drafted as the likeliest one, which careless acceptance would favour."""
    reference, runs = zoo.decoder("llama"), 400

    def top(ids):
        logits = eager(lambda x: reference(x).logits, [ids])[0][0, -1]
        tokens = np.argsort(-logits)[:3]
        return dict(zip(tokens.tolist(), np.exp(logits[tokens]) / np.exp(logits[tokens]).sum(), strict=True))

    following = {first: top([*PROMPT, first]) for first in top(PROMPT)}
    expected = {(a, b): runs * p * q for a, p in top(PROMPT).items() for b, q in following[a].items()}
    monkeypatch.setattr(Pacer, "choose", lambda self, offer, *_: (2.0, min(len(offer.chances), 1)))
    monkeypatch.setattr(Pacer, "note_draft", lambda *_: None)
    monkeypatch.setattr(Lookup, "chance", 1.0)
    monkeypatch.setattr(
        Lookup, "propose", lambda self, count: list(following.get(self.tokens[-1], [0]))[:count]
    )
    results = [
        model.generate(PROMPT, max_new_tokens=3, sampling=Sampling(1.0, 3, seed=seed), ignore_eos=True)
        for seed in range(runs)
    ]
    assert 0.2 < np.mean([result.speculation.acceptance for result in results]) < 0.9
    found = collections.Counter(tuple(result.ids[:2]) for result in results)
    assert found.keys() <= expected.keys()
    chi_square = sum((found[pair] - count) ** 2 / count for pair, count in expected.items())
    assert chi_square < 26.1  # the 0.999 quantile for 8 degrees of freedom


def test_the_command_line_reports_acceptance(folder, capsys):
    options = ["generate", "--ids", "5,6", "--max-new-tokens", "30", "--ignore-eos", "--json"]
    assert cli.main(folder, options) == 0
    printed = capsys.readouterr()
    report = json.loads(printed.out)["speculation"]
    assert f"{report['accepted']} of {report['drafted']} drafted tokens accepted" in printed.err
    assert cli.main(folder, [*options, "--no-speculation"]) == 0
    printed = capsys.readouterr()
    assert (json.loads(printed.out)["speculation"], printed.err) == (None, "")
    assert cli.main(folder, [*options, "--max-new-tokens", "3"]) == 0
    assert "the draft model did not run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("split", "weights", "default"), [("ort", "fp32", True), ("ort", "int8", False), ("tvm", "int8", True)]
)
def test_lookup_is_off_by_default_where_it_could_change_the_output(decoder_bundle, split, weights, default):
    model = Bundle(decoder_bundle("llama", split, weights))
    for asked, expected in ((None, default), (True, True), (False, False)):
        assert model.answers(PROMPT, speculation=asked)[0].request.speculation == expected


@given(st.lists(st.sampled_from([0, 1, 0xD800]), min_size=2, max_size=16), st.integers(1, 15))
def test_lookup_continues_a_longest_earlier_match(tokens, known):
    lookup = Lookup(tokens[:known])
    for token in tokens[known:]:
        lookup.push(token)
    matches = [
        (length, tokens[end])
        for end in range(1, len(tokens))
        for length in range(1, end + 1)
        if tokens[end - length : end] == tokens[-length:]
    ]
    best = [[token] for length, token in matches if length == max(matches)[0]]
    assert lookup.propose(1) in (best or [[]])
