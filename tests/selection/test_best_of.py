"""Best of N on a bundle: against plain samples, PyTorch's figures, and a meter that counts tokens."""

import dataclasses
import json

import pytest
import torch
from harness import before_each, engines_of, refusal, run_py

from qplan.runtime import Bundle, BundleError, Sampling
from qplan.runtime.generation.best_of.rules import Rules
from qplan.runtime.telemetry.energy import Energy, open_energy

OPTIONS = {"max_new_tokens": 10, "sampling": Sampling(0.9, seed=3), "ignore_eos": True}


@pytest.fixture(scope="module")
def bundle(decoder_bundle):
    return Bundle(decoder_bundle("llama", "ort,ov,tvm"), slots=8)


@pytest.fixture
def passes(bundle, monkeypatch):
    """The tokens of each pass."""
    counts = []

    def count(_, chunks):
        counts.append(sum(chunk.count for chunk in chunks))

    before_each(monkeypatch, engines_of(bundle)[0], "step", count)
    return counts


def test_candidates_are_the_plain_samples_in_one_batch(bundle, passes):
    chosen = bundle.best_of("a river", 8, **OPTIONS)
    assert passes == [7, *[8] * 9]
    plain = bundle.generate_batch(["a river"], 8, keep_logits=True, **OPTIONS)
    assert chosen.completion.ids == plain[chosen.report["chosen"]].ids
    for found, sample in zip(chosen.report["candidates"], plain, strict=True):
        chances = torch.distributions.Categorical(logits=torch.tensor(sample.logits))
        own = chances.log_prob(torch.tensor(sample.ids))
        expected = [float(each.mean()) for each in (chances.entropy(), own.exp(), own)]
        assert found["text"] == sample.text
        assert [found[key] for key in ("entropy", "probability", "confidence")] == pytest.approx(
            expected, 1e-4
        )


@pytest.mark.parametrize(("threshold", "drawn", "stopped"), [(0, 6, "confident"), (1, 16, "all drawn")])
def test_waves_share_one_prefill_and_stop_when_convinced(bundle, passes, threshold, drawn, stopped):
    report = bundle.best_of("a river", 16, {"stop_confidence": threshold}, **OPTIONS).report
    assert (report["drawn"], report["stopped"], report["tokens"]) == (drawn, stopped, 10 * drawn)
    assert sum(passes) == 7 + 9 * drawn


@pytest.mark.parametrize(
    ("budget_j", "drawn", "finish"),
    [(85, 8, "length"), (50, 6, "length"), (20, 6, "energy"), (1, 1, "energy")],
)
def test_an_energy_budget_is_kept(bundle, passes, budget_j, drawn, finish):
    rules = Rules(energy_budget_j=budget_j, stop_confidence=1, narrow_at=0.7)
    best_of = bundle.language_model.best_of("a river", 16, rules, **OPTIONS, speculation=False)
    chosen = bundle.select(best_of, Energy(lambda: sum(passes), "metered", "a joule a token"))
    report = chosen.report
    assert (report["drawn"], report["stopped"], chosen.completion.finish) == (drawn, "energy", finish)
    assert report["energy_j"] == sum(passes) <= max(budget_j, 7)  # the prefill is not divisible


def test_energy_is_modelled_unless_a_meter_sees_every_device(bundle, tmp_path):
    def opened(**changes):
        stages = [dataclasses.replace(stage, **changes) for stage in bundle.manifest.stages]
        return open_energy(bundle.folder, dataclasses.replace(bundle.manifest, stages=stages), root=tmp_path)

    assert opened().basis == "modelled" and "no RAPL" in opened().source
    (zone := tmp_path / "class/powercap/intel-rapl:0").mkdir(parents=True)
    for name, text in {"name": "package-0", "energy_uj": "1", "max_energy_range_uj": "9"}.items():
        (zone / name).write_text(text)
    assert (opened().basis, opened().source) == ("metered", "RAPL package-0")
    assert opened(runs_on="NPU").basis == "modelled"
    with pytest.raises(BundleError, match="no Jetson"):
        open_energy(bundle.folder, bundle.manifest, "jetson", tmp_path)


def test_the_command_explains_its_choice(bundle):
    command = ["generate", "--prompt", "a river", "--max-new-tokens", 6, "--seed", 1, "--best-of", 4]
    done = run_py(
        bundle.folder, *command, "--explain", "--json", "--meter", "model", "--select", "verify_keep=0"
    )
    result = json.loads(done.stdout)
    expected = bundle.best_of(
        "a river", 4, {"verify_keep": 0}, max_new_tokens=6, sampling=Sampling(0.7, seed=1)
    )
    assert (result["ids"], result["selection"]["energy_basis"]) == (expected.completion.ids, "modelled")
    assert done.stderr.count("dropped by") == 3 and " J, modelled (" in done.stderr
    assert "need --best-of" in refusal(run_py(bundle.folder, *command[:-2], "--explain"))
    assert "no setting 'keep'" in refusal(run_py(bundle.folder, *command, "--select", "keep=1"))
