"""The default objective pays a device, or much time, only for a gain beyond the model's error."""

import random
from dataclasses import replace

import pytest

from qplan.data.plan import Search
from qplan.data.profile import Profile
from qplan.data.target import OBJECTIVES, Limits, Workload
from qplan.errors import NoRoomError
from qplan.planner import choose_plan
from qplan.planner.choose import pose
from qplan.planner.placement import devices_in

from .problems import (
    GIB,
    MIB,
    brute_force,
    dense,
    device,
    network,
    random_decoder,
    random_target,
    small_problem,
    target,
)

UNIFORM = Profile(tuple(dense(f"layer{i}", 50 * MIB) for i in range(24)), autoregressive=False)
WHOLE = Profile((dense("all", GIB),), autoregressive=False)
OWN_WEIGHTS = replace(OBJECTIVES["balanced"], utilization=0.0, name=None)


def rivals(time, energy, **rest):
    """`quick`, and `frugal`, which takes about these multiples of its time and energy."""
    quick = device("quick", flops=1e15, idle=0)
    frugal = device("frugal", flops=1e15, idle=0, bandwidth=20e9 / time, tdp=20 * energy / time, **rest)
    return quick, frugal


def used(decision):
    return {stage.device for stage in decision.plan.stages}


def test_a_small_saving_buys_no_second_device_unless_the_user_asks_for_it():
    devices = rivals(1.02, 0.5, memory=400 * MIB)  # it holds a fifth of the layers
    decision = choose_plan(UNIFORM, target(*devices))
    assert used(decision) == {"quick"}
    assert "within the model's error, and does not buy another device" in decision.unused["frugal"]
    assert "idle devices and links included" in decision.unused["frugal"]
    for objective in (OBJECTIVES["energy"], OWN_WEIGHTS):
        assert used(choose_plan(UNIFORM, target(*devices, objective=objective))) == {"quick", "frugal"}
    assert used(choose_plan(UNIFORM, target(*devices), Search("quick,frugal:2"))) == {"quick", "frugal"}


def test_a_clear_saving_or_a_limit_buys_one():
    assert len(used(choose_plan(UNIFORM, target(*rivals(1.02, 0.3, memory=GIB))))) == 2
    devices = rivals(1.02, 0.5, memory=400 * MIB)
    limits = Limits(energy_j=0.97 * choose_plan(UNIFORM, target(*devices)).prediction.energy_j)
    assert len(used(choose_plan(UNIFORM, target(*devices, limits=limits)))) == 2


@pytest.mark.parametrize(
    ("time", "energy", "chosen", "reason"),
    [
        (1.05, 0.9, "frugal", "which the objective ranks lower"),
        (1.2, 0.85, "quick", "does not buy over 10% more time"),
        (1.2, 0.75, "frugal", "which the objective ranks lower"),
        (2.0, 0.75, "quick", "that much time only for a saving of 3"),
        (2.0, 0.5, "frugal", "which the objective ranks lower"),
    ],
)
def test_much_time_goes_only_for_a_clear_saving(time, energy, chosen, reason):
    decision = choose_plan(WHOLE, target(*rivals(time, energy)))
    (why,) = decision.unused.values()
    assert used(decision) == {chosen} and reason in why


def test_a_slower_plan_on_the_same_devices_is_explained_in_a_note():
    quick, frugal = rivals(1.5, 0.8, lacks=frozenset({"last"}))
    first, last = (dense(name, 50 * MIB, kinds=frozenset({name})) for name in ("first", "last"))
    profile = replace(UNIFORM, layers=(first, *UNIFORM.layers, last))
    decision = choose_plan(profile, target(replace(quick, lacks=frozenset({"first"})), frugal))
    assert not decision.unused
    assert decision.prediction.latency_s <= 1.1 * decision.front[0].prediction.latency_s
    assert any("its weights alone would choose" in note and "more time" in note for note in decision.notes)


def test_a_long_pipeline_is_kept_though_its_last_board_adds_little():
    boards = (device(name, idle=0) for name in "abcdefgh")
    busy = Workload(concurrency=16)
    assert len(used(choose_plan(UNIFORM, target(*boards, workload=busy)))) == 8


@pytest.mark.parametrize("seed", range(30))
def test_no_default_plan_pays_for_a_gain_within_the_error(seed):
    rng = random.Random(seed)
    profile = network(rng, rng.randint(6, 20)) if seed % 2 else random_decoder(rng, rng.randint(6, 20))
    hardware = random_target(rng, profile, rng.randint(2, 3))
    roomy = replace(hardware.devices["a"], memory_bytes=2**40, pool=None)
    decision = choose_plan(profile, replace(hardware, devices={**hardware.devices, "a": roomy}))
    ours, alone = decision.prediction, [*filter(None, decision.single_device.values())]
    fastest = min(alone, key=lambda each: each.latency_s)
    assert ours.latency_s <= 1.1 * fastest.latency_s or ours.energy_j <= 0.8 * fastest.energy_j
    for each in alone if len(used(decision)) > 1 else ():
        assert min(ours.latency_s / each.latency_s, ours.energy_j / each.energy_j) <= 0.8


@pytest.mark.parametrize("seed", range(16))
def test_no_plan_at_all_with_fewer_devices_is_nearly_as_good(seed):
    profile, hardware = small_problem(seed)
    space, everything = pose(profile, hardware)
    brute_force(space, everything)
    if not (fitting := [plan for plan in everything.seen.values() if not plan.overflow]):
        with pytest.raises(NoRoomError):
            choose_plan(profile, hardware)
        return
    decision = choose_plan(profile, hardware)
    ours, count = decision.prediction, len(used(decision))
    for plan in (each for each in fitting if len(devices_in(each.layout)) < count):
        assert min(ours.latency_s / plan.time_s, ours.energy_j / plan.energy_j) <= 1 - min(0.2, 0.5 / count)
