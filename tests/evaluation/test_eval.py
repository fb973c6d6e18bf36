"""`qplan eval` on a tiny decoder, against PyTorch and against the bundle run directly."""

import json
import math

import pytest
import torch
import transformers
from harness import qplan, refusal

from qplan.evaluation import trials
from qplan.runtime import Bundle, Sampling
from qplan.runtime.generation.best_of.finals import words


@pytest.fixture(scope="module")
def bundle(decoder_bundle):
    return Bundle(decoder_bundle("llama", "ort"), slots=4)


@pytest.fixture(scope="module")
def nats(decoder_folder):
    """Of each token but the first."""
    model = transformers.AutoModelForCausalLM.from_pretrained(decoder_folder("llama"))

    def of(ids):
        with torch.no_grad():
            logits = model(torch.tensor([ids])).logits[0, :-1]
        return torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none")

    return of


@pytest.fixture
def run(bundle, tmp_path):
    def run(task, content, *options):
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        (tmp_path / "data").write_text(text)
        return qplan("eval", bundle.folder, "--task", task, "--data", tmp_path / "data", *options)

    return run


def test_perplexity_is_pytorchs(bundle, nats, run):
    text = "The river </s> runs north, past 3 mills. " * 19
    ids = bundle.encode(text, as_text=True)
    expected = torch.cat([nats(ids[at : at + 150]) for at in range(0, len(ids), 150)])
    summary = json.loads(run("wikitext", text, "--window", 150, "--json").stdout)
    low, high = summary["score"]["interval"]
    assert low < summary["score"]["value"] == pytest.approx(math.exp(expected.mean()), 1e-3) and high > low
    assert (summary["queries"], summary["tokens"]) == (6, len(expected))


def test_choices_are_weighed_as_pytorch_weighs_them(bundle, nats, run):
    choices, stem = ["ice", "a warm bath", "steam"], bundle.encode("Question: Hot?\nAnswer:")
    each = [
        nats(stem + bundle.encode(f" {choice}"))[len(stem) - 1 :].sum() / len(choice) for choice in choices
    ]
    best = each.index(min(each))
    rows = [{"query": "Hot?", "choices": choices, "gold": (best + n) % 3} for n in (0, 0, 0, 1)]
    assert json.loads(run("arc-likelihood", rows, "--json").stdout)["score"]["value"] == 0.75


def test_the_chosen_answer_is_counted_apart_from_pass_at_k(bundle, run):
    rows = []
    for index, wanted in enumerate(["chosen", "another", "none", "none"]):
        messages = [{"role": "user", "content": f"Question {index}"}]
        chosen = bundle.best_of(messages, 4, max_new_tokens=12, sampling=Sampling(0.7, seed=index))
        texts = [each["text"] for each in chosen.report["candidates"] if words(each["text"])]
        other = next(text for text in texts if text != chosen.completion.text)
        answer = {"chosen": chosen.completion.text, "another": other}.get(wanted, "never said")
        rows.append({"messages": messages, "answer": answer})
    options = ("--best-of", 4, "--max-new-tokens", 12, "--meter", "model")
    summary = json.loads(run("jsonl", rows, *options, "--json").stdout)
    assert (summary["score"]["value"], summary["pass_at_k"]["value"]) == (0.25, 0.5)
    watts = json.loads((bundle.folder / "manifest.json").read_text())["prediction"]["power_w"]
    assert summary["ipw"] == pytest.approx(50 / summary["mean_watts"])
    assert summary["joules_per_query"]["value"] * 4 == pytest.approx(watts * summary["seconds"], 0.5)
    done = run("jsonl", rows, *options)
    assert "4 of 4 done" in done.stderr
    assert all("modelled" in line for line in done.stdout.splitlines()[3:]) and "pass@4" in done.stdout


@pytest.mark.parametrize("named", [True, False])
def test_an_interrupted_run_goes_on_where_it_stopped(run, tmp_path, monkeypatch, named):
    rows, asked = [{"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in range(5)], []
    results = ("--results", tmp_path / "results") if named else ()
    options = ("--best-of", 2, "--max-new-tokens", 4, "--json")
    whole = json.loads(run("gsm8k", rows, *options).stdout)

    def answer(bundle, question, index, *rest, real=trials._answer):
        asked.append(index)
        if len(asked) == 3:
            raise KeyboardInterrupt
        return real(bundle, question, index, *rest)

    monkeypatch.setattr(trials, "_answer", answer)
    assert run("gsm8k", rows, *options, *results).exit_code == 130
    if named:
        with results[1].open("a") as file:
            file.write('{"index": 2, "sec')
        assert "whose seed was 0" in refusal(run("gsm8k", rows, *options, *results, "--seed", 1))
    summary = json.loads(run("gsm8k", rows, *options, *results).stdout)
    assert (asked, summary["resumed"]) == ([0, 1, 2, 2, 3, 4], 2)
    assert all(summary[key] == whole[key] for key in ("score", "pass_at_k", "tokens", "unanswered"))
    assert json.loads(run("gsm8k", rows, *options, *results).stdout)["resumed"] == 5 * named


def test_refusals_come_before_any_work(run, tmp_path):
    rows = [{"prompt": "a", "answer": 1}, {"prompt": "a" * 5000, "answer": 1}]
    assert "data:2: the prompt has" in refusal(done := run("jsonl", rows)) and "done" not in done.stderr
    assert "holds nothing" in refusal(run("jsonl", rows, "--skip", 2))
    assert "samples no answers" in refusal(run("wikitext", "a text", "--best-of", 2))
    assert "holds something else" in refusal(run("jsonl", rows[:1], "--results", tmp_path / "data"))
    assert json.loads((tmp_path / "data").read_text()) == rows[0]
