"""Overlap, shared pools, heat, static shapes and missing operators."""

from dataclasses import replace

import pytest
from pytest import approx

from qplan.backends import BACKENDS
from qplan.data.plan import Search
from qplan.data.profile import Profile, Step
from qplan.data.target import OBJECTIVES, Limits, Link, Pool, Workload
from qplan.errors import NoPlanError
from qplan.planner import choose_plan
from qplan.planner.constants import CONSTANTS
from qplan.planner.cost.energy import thermal_yield

from .problems import MIB, decoder, dense, device, flops_of, placement_of, target

UNIFORM = Profile(tuple(dense(f"layer{i}", 50 * MIB) for i in range(12)), autoregressive=False)
RATE = OBJECTIVES["throughput"]


def speed_up(*devices, split=None, **rest):
    decision = choose_plan(UNIFORM, target(*devices, objective=RATE, **rest), Search(split))
    alone = choose_plan(UNIFORM, target(device("a"), objective=RATE))
    return decision.prediction.requests_per_s / alone.prediction.requests_per_s, decision


def test_throughput_balances_the_stages_and_latency_counts_the_queue():
    gain, decision = speed_up(device("a"), device("b", bandwidth=40e9))
    assert dict(placement_of(decision)) == {"a": 4, "b": 8} and gain == approx(3, rel=0.01)
    predicted = decision.prediction
    assert predicted.latency_s == approx(decision.plan.overlap / predicted.requests_per_s)
    assert predicted.power_w == approx(predicted.energy_j * predicted.requests_per_s)
    assert choose_plan(UNIFORM, target(device("a"), device("b"))).prediction.requests_per_s is None


@pytest.mark.parametrize(
    ("pool", "threads", "gain"),
    [
        (Pool(), None, 2),
        (Pool(bandwidth_bytes_s=30e9), None, 1.5),
        (Pool(power_w=20), None, 20 / (20 * (0.64 + 0.36 * 0.1))),
        (Pool(cores=2), 1, 2),
        (Pool(cores=2), None, 1),
        (Pool(cores=3), 2, 1),
    ],
)
def test_overlapping_stages_contend_for_their_pool(pool, threads, gain):
    members = (device(name, pool="p", threads=threads) for name in "ab")
    found, decision = speed_up(*members, split="a:6,b", pools={"p": pool})
    turns_s = 2 * CONSTANTS.turn_s if gain == 1 else 0
    assert found / (1 - turns_s * decision.prediction.requests_per_s) == approx(gain, rel=0.01)
    assert any("take turns" in note for note in decision.notes) == (gain == 1)


def test_a_slow_link_bounds_the_rate():
    _, decision = speed_up(device("a"), device("b"), split="a:6,b", links=(Link(("a", "b"), 4096, 0),))
    assert decision.prediction.requests_per_s == approx(1)


def test_requests_are_decoded_in_groups_only_where_that_is_faster():
    busy = Workload(8, 256, 1024, concurrency=8)

    def planned(**figures):
        devices = device("a", **figures), device("b", **figures)
        return choose_plan(decoder(4), target(*devices, workload=busy, objective=RATE), Search("a:6,b"))

    compute_bound, memory_bound = planned(flops=10e9), planned(flops=10e12)
    assert (compute_bound.plan.microbatches, compute_bound.plan.overlap) == (2, 8)
    assert memory_bound.plan.microbatches == 1  # a second one would read the weights again
    predicted = compute_bound.prediction
    assert predicted.first_token_s + 255 * predicted.per_token_s == approx(8 / predicted.requests_per_s)


@pytest.mark.parametrize("resistance", [1, 3, 10])
def test_sustained_load_sets_the_temperature_and_the_temperature_sets_the_energy(resistance):
    cool = choose_plan(UNIFORM, target(device("a"))).prediction
    warming = device("a", ambient_c=25.0, thermal_resistance_c_w=resistance)
    decision = choose_plan(UNIFORM, target(warming))
    predicted, celsius = decision.prediction, decision.prediction.temperature_c["a"]
    assert celsius == approx(25 + resistance * predicted.power_w, abs=0.1) and celsius <= 100
    assert predicted.energy_j >= 0.999 * cool.energy_j / thermal_yield(celsius, 100)
    assert any("cool efficiency" in note for note in decision.notes) == (resistance == 10)


def test_two_devices_that_would_each_run_hot_share_the_work():
    devices = (device(name, ambient_c=25.0, thermal_resistance_c_w=4.5) for name in "ab")
    decision = choose_plan(UNIFORM, target(*devices))
    assert set(dict(placement_of(decision))) == {"a", "b"}
    assert (
        max(decision.prediction.temperature_c.values()) < 70 < decision.single_device["a"].temperature_c["a"]
    )


def test_a_static_device_is_costed_in_steps_over_its_whole_context():
    model, engine = decoder(2), BACKENDS["onnx"].costs.cpu_decoder

    def planned(prompt, search=Search("npu")):
        devices = device("npu", static_shapes=True, chunk=8), device("cpu")
        return choose_plan(model, target(*devices, workload=Workload(prompt, 4, 32)), search)

    def seconds(step):
        costs = [(flops_of(layer, step, engine), layer.cost(step).bytes) for layer in model.layers]
        roofs = (
            max(flops / 100e9 / engine.compute_efficiency, size / 20e9 / engine.bandwidth_efficiency)
            for flops, size in costs
        )
        return engine.stage_s + sum(roofs) + len(costs) * engine.operator_s

    for prompt, passes in ((1, 1), (7, 1), (8, 1), (9, 2), (25, 4)):
        predicted = planned(prompt).prediction
        assert predicted.first_token_s == approx(passes * seconds(Step(8, 24)))
        assert predicted.per_token_s == approx(seconds(Step(1, 31)))
    both, one = planned(8).memory["npu"], planned(8, Search("cpu", prefill="npu")).memory["npu"]
    again = both.weights + both.scratch + model.layers[0].weights["table"]  # the engine unties the table
    assert one.second_copy == 0 and both.second_copy == again and both.cache == one.cache


def test_a_layer_never_goes_to_a_device_that_lacks_its_operator():
    fast = device("fast", flops=1e12, bandwidth=200e9, lacks=frozenset({"embedding", "atention"}))
    decision = choose_plan(decoder(2), target(device("cpu"), fast))
    assert placement_of(decision) == (("cpu", 1), ("fast", 5)) and decision.single_device["fast"] is None
    assert "devices.fast.lacks: the model has no operator atention; did you mean attention?" in decision.notes
    with pytest.raises(NoPlanError, match="lacks: no device can run embed, which has embedding"):
        choose_plan(decoder(2), target(fast))
    with pytest.raises(NoPlanError, match="lacks: the nearest plan gives it embed, which has embedding"):
        choose_plan(decoder(2), target(device("cpu"), fast), Search("fast,cpu"))
    none = replace(fast, lacks=frozenset({"embedding", "linear"}))
    assert "every layer has" in choose_plan(decoder(2), target(device("cpu"), none)).unused["fast"]


def test_a_device_that_no_bundle_runs_on_is_planned_with_a_note():
    decision = choose_plan(UNIFORM, target(device("phone", plan_only="it has no Python")))
    assert decision.notes == (
        "devices.phone: it can be planned for, but no bundle runs on it: it has no Python",
    )


def test_plans_over_a_limit_are_kept_as_rejected():
    devices = device("frugal"), device("fast", bandwidth=60e9, tdp=200)
    free = choose_plan(UNIFORM, target(*devices, objective=OBJECTIVES["latency"]))
    limited = choose_plan(
        UNIFORM, target(*devices, objective=OBJECTIVES["latency"], limits=Limits(power_w=60))
    )
    assert limited.prediction.power_w <= 60 and limited.rejected[0].plan == free.plan == free.front[0].plan
    assert all(each.missed[0].endswith("over the limit of 60 W") for each in limited.rejected)
    latencies = [each.prediction.latency_s for each in limited.front]
    assert latencies == sorted(latencies) and len(latencies) > 2
