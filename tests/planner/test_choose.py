import re
from dataclasses import replace

import pytest

from qplan.data.plan import Search
from qplan.data.profile import CacheCost, Profile
from qplan.data.reserve import reserve_of
from qplan.data.target import OBJECTIVES, Limits, Link, Pool, Workload
from qplan.errors import NoPlanError
from qplan.planner import choose_plan
from qplan.runtime.format.state import FullCache
from qplan.target.quantities import SIZE, TIME

from .problems import GIB, MIB, decoder, dense, device, placement_of, target

UNIFORM = Profile(tuple(dense(f"layer{i}", 50 * MIB) for i in range(30)), autoregressive=False)


def refusal(profile, hardware, **options):
    with pytest.raises(NoPlanError) as error:
        choose_plan(profile, hardware, **options)
    return str(error.value)


def test_a_slow_distant_device_is_left_out_with_the_reason():
    slow = device("slow", flops=10e9, bandwidth=2e9)
    decision = choose_plan(
        decoder(8), target(device("fast"), slow, links=(Link(("fast", "slow"), 1e8, 5e-3),))
    )
    assert placement_of(decision) == (("fast", 18),)
    assert decision.plan.phases.keys() == decision.scores.keys() == {"prefill", "decode"}
    assert decision.prediction == decision.single_device["fast"]
    assert re.search(r" \+\d.*% latency", decision.unused["slow"])


@pytest.mark.parametrize("objective", OBJECTIVES.values(), ids=list(OBJECTIVES))
def test_an_open_pin_shares_equal_devices_equally(objective):
    decision = choose_plan(
        UNIFORM, target(*map(device, "abc"), objective=objective), search=Search(split="c,a,b")
    )
    assert placement_of(decision) == (("c", 10), ("a", 10), ("b", 10))


def test_pins_are_honoured_or_refused():
    hardware = target(device("a"), device("b", memory=400 * MIB), device("c"))
    assert placement_of(choose_plan(UNIFORM, hardware, search=Search(split="a:4,b:2,a"))) == (
        ("a", 4),
        ("b", 2),
        ("a", 24),
    )
    assert re.search(
        "devices.b: .* drop --split", refusal(UNIFORM, hardware, search=Search(split="a,b:20")), re.DOTALL
    )


def test_a_cache_that_does_not_fit_is_refused_with_cures_that_work():
    state = FullCache("block", int(0.4 * MIB), 1, 64, None)
    layer = dense("block", 0.8 * GIB, caches=(CacheCost(1, state.token_bytes),), states=(state,))
    profile, small = (
        Profile((layer,), autoregressive=True),
        device("a", memory=GIB, place="edge.yaml:2: devices.a"),
    )
    message = refusal(profile, target(small))
    assert re.match(r"edge.yaml:2: devices.a: .* of 1 GiB .* [\d,]+ bytes too many", message)

    memory = SIZE.parse(re.search(r"raise memory to (.*)", message)[1])
    assert choose_plan(profile, target(device("a", memory=memory))).prediction.memory_bytes["a"] <= memory
    context = int(re.search(r"max_context to (\d+)", message)[1])
    assert choose_plan(profile, target(small, workload=Workload(max_context=context))).single_device["a"]
    assert refusal(profile, target(small, workload=Workload(max_context=context + 1)))


def test_devices_on_one_memory_do_not_add_up():
    apart = [device(name, memory=GIB) for name in ("cpu", "igpu")]
    assert choose_plan(UNIFORM, target(*apart)).single_device == {"cpu": None, "igpu": None}
    pooled = target(*(replace(d, pool="soc") for d in apart), pools={"soc": Pool(GIB)})
    assert "pools.soc: the nearest plan needs" in refusal(UNIFORM, pooled)


def test_a_missed_limit_gives_the_value_that_passes():
    hardware = target(
        device("a"), device("b", bandwidth=40e9, tdp=200), places={"limits.per_token": "edge.yaml:9"}
    )
    message = refusal(decoder(4), replace(hardware, limits=Limits(per_token_s=1e-4)))
    assert message.startswith("edge.yaml:9: limits.per_token: ")
    limit = TIME.parse(re.search(r"raise it to (.*)", message)[1])
    assert choose_plan(decoder(4), hardware).prediction.per_token_s > limit
    limited = choose_plan(decoder(4), replace(hardware, limits=Limits(per_token_s=limit)))
    assert limited.prediction.per_token_s <= limit


def test_limits_that_cannot_apply_are_noted():
    decision = choose_plan(UNIFORM, target(device("a"), limits=Limits(first_token_s=1e-9, kl=0.1)))
    assert [note.split(": ")[1] for note in decision.notes] == ["limits.first_token", "limits.kl"]


def test_a_device_without_the_precision_is_left_out():
    hardware = target(device("a"), replace(device("npu"), peak_flops={"int8": 1e13}))
    assert choose_plan(UNIFORM, hardware).unused == {"npu": "its peak_flops has no figure for fp32"}
    assert "devices.npu.peak_flops: no figure for fp32" in refusal(
        UNIFORM, hardware, search=Search(split="a,npu")
    )


def test_a_trifle_of_energy_does_not_cost_much_time():
    """The crawler sets the least energy, which leaves the other two's time out of the maximum."""
    rates = {"quick": (20e9, 20.0), "near": (18e9, 17.98), "crawler": (1e9, 0.8)}
    devices = (
        device(name, bandwidth=rate, tdp=tdp, idle=0, flops=1e15) for name, (rate, tdp) in rates.items()
    )
    decision = choose_plan(Profile((dense("x", GIB),), autoregressive=False), target(*devices))
    quick, near = (decision.single_device[name] for name in ("quick", "near"))
    assert 0.998 < near.energy_j / quick.energy_j < 1 and placement_of(decision) == (("quick", 1),)


def test_utilisation_alone_does_not_split_a_model_unless_the_user_weighs_it():
    devices = device("a", idle=0), device("b", bandwidth=10e9, flops=50e9, tdp=9.8, idle=0)
    assert placement_of(choose_plan(UNIFORM, target(*devices))) == (("a", 30),)
    asked = replace(OBJECTIVES["balanced"], name=None)
    assert len(placement_of(choose_plan(UNIFORM, target(*devices, objective=asked)))) > 1


@pytest.mark.parametrize("memory", [GIB, 1.7 * GIB, 2.4 * GIB])
def test_the_reserve_is_kept_free_and_the_cure_allows_for_it(memory):
    def board(size):
        return target(device("a", memory=size, reserved_bytes=reserve_of(GIB / 2, size)))

    profile = Profile((dense("block", 1.9 * GIB),), autoregressive=False)
    message = refusal(profile, board(memory))
    assert "that its reserved_memory of" in message
    assert choose_plan(profile, board(SIZE.parse(re.search(r"raise memory to (.*)", message)[1])))
