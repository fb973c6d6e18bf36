"""The exact solver against brute force, and PGSAM against the exact solver."""

import random
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from qplan.data.plan import Search
from qplan.data.target import OBJECTIVES, Limits, Objective
from qplan.errors import NoPlanError, QplanError
from qplan.planner import choose_plan
from qplan.planner.arithmetic import MANY
from qplan.planner.choose import pose
from qplan.planner.placement import shape_of
from qplan.planner.search.batch import routes_in, row_of
from qplan.planner.search.exact import exact

from .problems import (
    GIB,
    brute_force,
    decoder,
    device,
    placement_of,
    random_decoder,
    random_target,
    small_problem,
    target,
)


def varied(seed):
    """A small problem under any objective, load and pin, with every plan visited."""
    rng, (profile, hardware) = random.Random(seed), small_problem(seed)
    objective = rng.choice([*OBJECTIVES.values(), Objective(0.3, 0.3, 0.4, None)])
    workload = replace(hardware.workload, concurrency=rng.choice([1, 1, 3]))
    hardware = replace(hardware, objective=objective, workload=workload)
    pins = [Search("a,b"), *[Search(decode="b,a:1"), Search(prefill="a,b")] * profile.autoregressive]
    search = rng.choice([Search(), Search(), rng.choice(pins)])
    space, everything = pose(profile, hardware, search)
    brute_force(space, everything)
    return profile, hardware, search, everything


@pytest.mark.parametrize("seed", range(24))
def test_the_exact_solver_agrees_with_brute_force(seed):
    profile, hardware, search, everything = varied(seed)
    space, archive = pose(profile, hardware, search)
    for layout in space.seeds(random.Random(0)):  # a poor start, which leaves it most of the front to find
        archive.visit(layout)
    exact(space, archive)
    found, true = ([plan[:2] for plan in each.efficient.plans] for each in (archive, everything))
    assert np.array(found) == approx(np.array(true))
    if true:
        weights = archive.goal.weights
        best = everything.distance(everything.leader(weights), weights)
        assert everything.distance(archive.leader(weights), weights) == approx(best, abs=1e-8)
    else:
        with pytest.raises(NoPlanError, match="bytes too many"):
            choose_plan(profile, hardware, replace(search, method="exact"))

    shape = max(map(shape_of, everything.seen), key=lambda each: sum(map(len, each)))
    plans = [plan for plan in everything.seen.values() if shape_of(plan.layout) == shape]
    rows = np.array([row_of(plan.layout) for plan in plans])
    together = np.broadcast_arrays(*archive.predictor.estimate(routes_in(shape, rows), MANY))
    np.testing.assert_allclose(np.transpose(together), [plan[:-1] for plan in plans], 1e-9, 1e-12)


@pytest.mark.parametrize("seed", range(100, 112))
def test_limits_that_some_plan_meets_are_met(seed):
    profile, hardware, search, everything = varied(seed)
    if not (fitting := [plan for plan in everything.seen.values() if not plan.overflow]):
        hardware = replace(hardware, pools={"soc": replace(hardware.pools["soc"], memory_bytes=None)})
        roomy = {name: replace(d, memory_bytes=64 * GIB) for name, d in hardware.devices.items()}
        hardware, fitting = replace(hardware, devices=roomy), list(everything.seen.values())
    layout = random.Random(seed).choice(fitting).layout
    witness, _ = pose(profile, hardware, search)[1].predictor.predict(layout)
    limits = Limits(first_token_s=witness.first_token_s, energy_j=witness.energy_j, power_w=witness.power_w)
    for method in ("pgsam", "exact"):
        found = choose_plan(
            profile, replace(hardware, limits=limits), replace(search, method=method)
        ).prediction
        assert not profile.autoregressive or found.first_token_s <= limits.first_token_s
        assert found.energy_j <= limits.energy_j and found.power_w <= limits.power_w


@pytest.mark.parametrize("seed", range(4))
def test_a_large_plan_covers_fits_repeats_and_is_not_beaten_by_one_device(seed):
    rng = random.Random(seed)
    profile = random_decoder(rng, rng.randint(40, 80))
    hardware = random_target(rng, profile, rng.randint(3, 6))
    roomy = replace(hardware.devices["a"], memory_bytes=2**40, pool=None)
    hardware = replace(hardware, devices={**hardware.devices, "a": roomy})
    decision = choose_plan(profile, hardware, Search(seed=seed))
    for stages in decision.plan.phases.values():
        assert [i for stage in stages for i in range(stage.start, stage.stop)] == [
            *range(len(profile.layers))
        ]
    chosen, used = decision.prediction, decision.prediction.memory_bytes
    assert all(used[name] <= hardware.devices[name].memory_bytes for name in used)
    pooled = sum(used[name] for name in used if hardware.devices[name].pool)
    assert pooled <= hardware.pools["soc"].memory_bytes
    for alone in filter(None, decision.single_device.values()):
        assert alone.energy_j >= chosen.energy_j or alone.latency_s >= chosen.latency_s
    assert decision.plan in [each.plan for each in decision.front]
    assert choose_plan(profile, hardware, Search(seed=seed)).plan == decision.plan


def test_the_exact_solver_refuses_what_is_too_large_with_a_cure_that_works():
    many = target(*map(device, "abcdefg"))
    with pytest.raises(QplanError, match=r"up to 256 layers on 6 devices, and this is 18 on 7; .* --split"):
        choose_plan(decoder(8), many, Search(method="exact"))
    assert placement_of(choose_plan(decoder(8), many, Search("a,g", method="exact")))[1][0] == "g"
    with pytest.raises(QplanError, match="over 50,000 plans are too close to rule out; use --search pgsam"):
        exact(*pose(decoder(8), target(*map(device, "abc"))), most_plans=50_000)


def test_greedy_fills_the_device_with_the_best_factor_and_spares_a_throttled_one():
    devices = [device("cpu"), device("gpu", kind="gpu"), device("npu", kind="npu", memory=GIB // 2)]
    decision = choose_plan(decoder(8), target(*devices), Search(method="greedy"))
    (first, layers), (second, _) = placement_of(decision)
    assert (first, second) == ("npu", "gpu") and "greedy" in decision.unused["cpu"]
    assert not pose(decoder(8), target(*devices))[0].fits((("npu", layers + 1),))
    devices[2] = replace(devices[2], temperature_c=86)
    assert placement_of(choose_plan(decoder(8), target(*devices), Search(method="greedy"))) == (("gpu", 18),)
