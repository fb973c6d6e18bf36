"""Prefill and decode, placed apart."""

from dataclasses import replace

import pytest
from pytest import approx

from qplan.data.plan import Search
from qplan.data.profile import Profile
from qplan.data.target import OBJECTIVES, Link, Workload
from qplan.errors import NoPlanError, QplanError
from qplan.planner import choose_plan
from qplan.planner.constants import CONSTANTS

from .problems import MIB, decoder, dense, device, placement_of, target

MODEL = decoder(4)
STATE_BYTES = 4 * 8192 * 512  # of the prompt, as fp32
REQUEST = Workload(512, 64, 1024)


def unlike(link_bytes_s=16e9, **rest):
    """One device computes fast, and the other reads fast."""
    devices = device("reads", bandwidth=200e9), device("computes", flops=10e12)
    return target(*devices, links=(Link(("reads", "computes"), link_bytes_s, 0),), workload=REQUEST, **rest)


def test_each_phase_goes_where_it_runs_best_unless_the_hand_over_costs_more():
    decision = choose_plan(MODEL, unlike())
    assert placement_of(decision, "prefill") == (("reads", 1), ("computes", 8), ("reads", 1))
    assert placement_of(decision, "decode") == (("reads", 10),)
    predicted = decision.prediction
    assert predicted.handover_s == approx(STATE_BYTES * (1 / 16e9 + 2 / CONSTANTS.state_bytes_s))
    assert predicted.latency_s == approx(predicted.first_token_s + 63 * predicted.per_token_s)
    assert all(predicted.latency_s < alone.latency_s for alone in decision.single_device.values())

    far = choose_plan(MODEL, unlike(1e6, objective=OBJECTIVES["latency"]))
    assert far.plan.phases["prefill"] == far.plan.phases["decode"] and far.prediction.handover_s == 0


def test_a_stage_is_shared_only_if_it_is_the_same_in_both_phases():
    hardware = target(*map(device, "abc"), workload=REQUEST)
    tied = choose_plan(MODEL, hardware, Search("a:5,b"))
    shared = choose_plan(MODEL, hardware, Search("a:5,b", prefill="a:5,c"))
    assert shared.memory == {**tied.memory, "c": tied.memory["b"]}
    apart = choose_plan(MODEL, hardware, Search(prefill="a:7,c", decode="a:5,b"))
    assert apart.memory["a"].second_copy == tied.memory["a"].weights + tied.memory["a"].cache
    assert apart.prediction.memory_bytes["a"] == sum(apart.memory["a"])
    copy_s, link_s = STATE_BYTES / CONSTANTS.state_bytes_s, STATE_BYTES / 20e9  # the runner is beside a
    assert shared.prediction.handover_s == approx(copy_s + link_s)  # half of the cache, out and in
    assert apart.prediction.handover_s == approx(2 * copy_s + link_s * 3 / 4)

    tight = replace(hardware.devices["a"], memory_bytes=sum(apart.memory["a"]) - 1)
    with pytest.raises(NoPlanError, match=r"(?s)second copy.* 1 bytes too many.*drop --prefill or --decode"):
        choose_plan(MODEL, target(tight, *map(device, "bc")), Search(prefill="a:7,c", decode="a:5,b"))


@pytest.mark.parametrize("method", ["pgsam", "exact", "greedy"])
def test_a_pin_to_a_device_that_the_search_would_leave_idle_is_honoured(method):
    hardware = target(device("fast"), device("slow", flops=10e9, bandwidth=2e9))
    assert "slow" in choose_plan(MODEL, hardware, Search(method=method)).unused
    for pinned, free in (("prefill", "decode"), ("decode", "prefill")):
        decision = choose_plan(MODEL, hardware, Search(**{pinned: "slow"}, method=method))
        assert (placement_of(decision, pinned), placement_of(decision, free)) == (
            (("slow", 10),),
            (("fast", 10),),
        )


def test_an_open_pin_shares_its_own_phase_alone():
    hardware = target(device("a"), device("b"), device("c", flops=10e12), workload=REQUEST)
    decision = choose_plan(decoder(8, vocabulary=1000), hardware, Search(decode="a,b"))
    assert placement_of(decision, "decode") == (("a", 9), ("b", 9))
    assert placement_of(decision, "prefill") == (("c", 18),)


def test_a_phase_pin_is_checked_under_its_own_name():
    with pytest.raises(QplanError, match="--decode 'x': the target has no device x"):
        choose_plan(MODEL, unlike(), Search(decode="x"))
    with pytest.raises(QplanError, match="--prefill: this model generates no tokens"):
        choose_plan(Profile((dense("x", MIB),), autoregressive=False), unlike(), Search(prefill="reads"))


def test_the_embedding_and_the_head_go_to_a_frugal_device():
    frugal = device("frugal", flops=12e9, tdp=8, idle=0)
    decision = choose_plan(
        MODEL, target(device("big"), frugal, workload=Workload(512, 1, 1024), objective=OBJECTIVES["energy"])
    )
    assert placement_of(decision) == (("frugal", 1), ("big", 8), ("frugal", 1))
