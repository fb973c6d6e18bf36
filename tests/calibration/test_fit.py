"""What is fitted besides a kit's static rates: a transfer, the telemetry path, power, and benches."""

import copy
import json
import math
from dataclasses import replace

import pytest
from calibrations import CALM, TRUE, feed, seconds_of, simulated
from harness import compile_to, qplan, refusal, run_py
from pytest import approx

from qplan.calibration.results import RequestResult
from qplan.errors import QplanError
from qplan.planner.cost.energy import dasi
from qplan.planner.fitting import Run
from qplan.runtime import Bundle, bench
from qplan.runtime.calibration import processor
from qplan.target import load_target
from qplan.target.conditions import in_condition, with_condition


def decoders(results, count=7):
    return {**results, "entries": [{**results["entries"][0], "runs": results["entries"][0]["runs"][:count]}]}


def for_a(results, target, count=7, **options):
    names = {"device": "a", "hardware": load_target(target).devices["a"].digest}
    return simulated(decoders(results, count), **options, **names)


def heads(target, device="b"):
    return load_target(target).devices[device].calibration("fp32").models


def planned(folder, target, split, *options):
    return json.loads(qplan("plan", folder, "--target", target, "--split", split, "--json", *options).stdout)


def test_a_transfer_keeps_what_its_few_runs_cannot_tell(results, target):
    """Short prompts hardly show attention's cost, which is four times what is assumed."""
    slow = replace(TRUE, attention_cost=4)
    feed(target, simulated(decoders(results), slow))
    half = replace(slow, compute_efficiency=0.15, bandwidth_efficiency=0.2)
    few, longest = for_a(results, target, 2, rates=half, rounds=[(1, CALM)]), results["entries"][0]["runs"][3]
    load, errors = RequestResult.model_validate(longest).load(load_target(target).devices["a"], "prefill"), []
    for options in ((), ("--like", "b:onnx")):
        feed(target, few, *options)
        predicted_s = Run(load, 1e10, 1e9, 1).predicted_s(heads(target, "a")["prefill"].rates)
        errors.append(abs(predicted_s / seconds_of(longest, half)["prefill"] - 1))
    assert errors[1] < 0.15 < errors[0]
    assert load_target(target).devices["a"].calibration("fp32").like == "b (onnx, fp32)"
    assert "no calibration of it" in refusal(feed(target, few, "--like", "b:tvm"))


def test_the_gate_learns_an_engines_own_slowdown_and_stays_shut_when_calm(results, target):
    def true(load):  # threads that wait for each other lose far more than their share
        return (1 + load / 2) ** 2.5

    rounds = [(1, CALM), *((true(load), {**CALM, "load": load}) for load in (0.5, 1.0, 2.0, 3.0))]
    before = load_target(target).devices["b"]
    assert "load" in feed(target, simulated(decoders(results), rounds=rounds)).stdout
    after = load_target(target).devices["b"]

    def head(device, **condition):
        return in_condition(device, condition).calibration("fp32").models["decode"]

    assert head(before, load=1.5).slowdown == approx(1.75, rel=0.01)  # a fair scheduler's
    assert head(after, load=1.5).slowdown == approx(true(1.5), rel=0.05)
    assert head(after).stretch < head(after, load=1.5).stretch < head(before, load=1.5).stretch
    assert head(after, load=0.0).slowdown == 1 and "clock" not in head(after).gate
    assert head(after, clock=0.5).slowdown == approx(math.sqrt(2), rel=0.01)
    assert head(after).rates.bandwidth_efficiency == approx(head(before).rates.bandwidth_efficiency, rel=0.02)


@pytest.mark.parametrize(
    "state", [{"temperature": 90}, {"battery": 0.3}, {"memory_used": 0.95}, {"clock": 0.7}]
)
def test_each_other_signal_is_learned_from_runs_in_which_it_moved(state, results, target):
    calm = {**CALM, "temperature": 50}
    found = simulated(decoders(results, 3), rounds=[(1, calm), (1.6, calm | state)])
    for run in found["entries"][0]["runs"]:
        run["samples"][0]["competing"] = False
    feed(target, found)
    slowed = in_condition(load_target(target).devices["b"], state).calibration("fp32").models["decode"]
    assert slowed.slowdown == approx(1.6, rel=0.05)


def test_runs_that_chanced_to_be_quick_teach_no_speed_up(results, target):
    feed(target, simulated(decoders(results, 2), rounds=[(1, CALM), (0.7, {**CALM, "memory_used": 0.9})]))
    assert heads(target)["decode"].gate["memory_used"] == 0


def test_heads_that_are_kept_follow_the_entry_to_its_new_condition(results, target):
    def decode(**condition):
        return in_condition(load_target(target).devices["b"], condition).calibration("fp32").models["decode"]

    before, found = decode(load=2), copy.deepcopy(results)
    del found["entries"][0]["runs"][:-1]
    for sample in found["entries"][0]["runs"][0]["samples"]:
        sample["condition"] = {**CALM, "load": 2}
    assert "for decoders and encoders were for another condition" in feed(target, found).stdout
    slower = before.rates.bandwidth_efficiency / decode().rates.bandwidth_efficiency
    assert (slower, decode().stretch) == approx((2, before.stretch), rel=0.01)


def test_what_a_condition_leaves_out_stays_as_it_was_stated_or_calibrated(target):
    text = target.read_text().replace("a: {", "a: {condition: {clock: 50%}, ")
    text = text.replace("{load: 0.0", "{battery: 0.5, load: 0.0").replace(
        "margin:", "gate: {battery: 1}, margin:"
    )
    target.write_text(text)
    loaded = load_target(target)
    assert with_condition(loaded, "load=1").devices["a"].condition == {"clock": 0.5, "load": 1}
    found = in_condition(loaded.devices["b"], {"load": 0}).calibration("fp32")
    assert found.baseline["battery"] == 0.5 and found.models["decode"].slowdown == 1


def test_a_stated_condition_slows_the_plan_and_a_build_takes_no_other(results, target, decoder_folder):
    feed(target, for_a(results, target))
    folder = decoder_folder("gpt2")
    calm, busy = (
        planned(folder, target, "a", *given) for given in ((), ("--condition", "Load=2, clock=50%"))
    )
    assert busy["prediction"]["first_token_s"] == approx(4 * calm["prediction"]["first_token_s"], rel=0.01)
    assert "its power is modelled" in qplan("screen", folder, "--target", target).stdout
    assert any("the effect of load, clock is assumed" in note for note in busy["notes"])
    target.write_text(target.read_text().replace("a: {", "a: {condition: {load: 2, clock: 0.5}, "))
    assert planned(folder, target, "a")["prediction"] == busy["prediction"]
    loaded = load_target(target)
    assert "load" in with_condition(loaded, "now").devices["a"].condition
    assert "state it, as --condition load=" in refusal(
        qplan("compile", folder, "--target", target, "--condition", "now", "-o", target.with_name("out"))
    )
    for text, message in (("load", "a value"), ("lod=1", "did you mean load"), ("clock=80", "like 80%")):
        with pytest.raises(QplanError, match=message):
            with_condition(loaded, text)


def test_a_meters_readings_become_the_power_that_plans_use(results, target, decoder_folder):
    found, device = (
        for_a(results, target, meter="RAPL package-0", idle_w=3.0),
        load_target(target).devices["a"],
    )
    for run in found["entries"][0]["runs"]:
        loads = {phase: RequestResult.model_validate(run).load(device, phase) for phase in run["heads"]}
        for sample in run["samples"]:
            sample["watts"] = {
                p: 20 + 20 * dasi(x.flops.sum(), x.moved_bytes.sum(), 10) for p, x in loads.items()
            }
    feed(target, for_a(results, target))
    before = planned(decoder_folder("gpt2"), target, "a")["prediction"]
    feed(target, found)
    device = load_target(target).devices["a"]
    power, after = device.calibration("fp32").power, planned(decoder_folder("gpt2"), target, "a")
    assert (device.idle_power_w, power.floor_w, power.full_w) == approx((3, 20, 40), rel=0.15)
    assert before["power_w"] < device.tdp_w + 2 < 20 < after["prediction"]["power_w"] < 42
    assert after["prediction"]["latency_s"] == approx(before["latency_s"])  # passing the tdp is no throttling
    assert any("power is fitted to RAPL package-0" in note for note in after["notes"])


def test_rounds_that_a_hypervisor_disturbed_are_left_out(results, target):
    before, found = (
        heads(target)["decode"],
        simulated(decoders(results), rounds=[(1, CALM)] * 2 + [(3, CALM)] * 3),
    )
    for sample in (each for run in found["entries"][0]["runs"] for each in run["samples"][2:]):
        sample["stolen"] = 0.4
    assert "other virtual machines took CPU time" in feed(target, found).stdout
    assert heads(target)["decode"].rates == before.rates


def test_a_bench_predicts_for_the_moment_and_refines_the_calibration(
    results, target, decoder_folder, tmp_path, monkeypatch
):
    feed(target, {**for_a(results, target), "processor": processor()})
    folder = compile_to(tmp_path / "bundle", decoder_folder("gpt2"), "a", target=target)
    assert "as this machine is now" in run_py(folder, "bench", "--runs", "1").stdout
    monkeypatch.setattr(bench, "read_condition", lambda _: {**CALM, "load": 2.0})
    record = bench.bench(Bundle(folder), runs=1)
    predicted = record["predicted"]
    assert predicted["now"]["first_token_s"] == approx(2 * predicted["first_token_s"], rel=0.05)

    def taking(factor, load):
        changed = copy.deepcopy(record)
        changed["calibration"]["cpus"] = 2
        seconds = {
            "prefill": factor * predicted["first_token_s"],
            "decode": factor * predicted["per_token_s"],
        }
        sample = {"seconds": seconds, "condition": {**CALM, "load": load}}
        changed["calibration"]["entries"][0]["runs"][0]["samples"] = [sample]
        return changed

    def per_token_s(*options):
        return planned(decoder_folder("gpt2"), target, "a", *options)["prediction"]["per_token_s"]

    feed(target, taking(5, 2.0))  # under load, it teaches the gate alone
    assert per_token_s() == approx(predicted["per_token_s"], rel=0.01)
    assert per_token_s("--condition", "load=2") == approx(5 * predicted["per_token_s"], rel=0.1)
    assert "took in 1 of run.py bench's records" in feed(target, taking(1.2, 0.0)).stdout
    assert 1.1 < per_token_s() / predicted["per_token_s"] < 1.21

    record["calibration"]["processor"] = "Z80, 1 CPUs"
    assert "run the bench there" in refusal(feed(target, record))
    assert "--batch 1" in refusal(feed(target, bench.bench(Bundle(folder), 3, 2, 1, batch=2)))
