import random
from dataclasses import replace
from itertools import combinations

import pytest

from qplan.data.plan import Search
from qplan.data.profile import Profile
from qplan.data.target import Limits, Pool
from qplan.errors import NoPlanError
from qplan.planner import choose_plan
from qplan.planner.standby import with_standbys

from .problems import MIB, decoder, dense, device, random_decoder, random_target, target

UNIFORM = Profile(tuple(dense(f"layer{i}", 100 * MIB) for i in range(10)), autoregressive=False)


def decide(profile, on, split=None):
    return with_standbys(profile, on, Search(split), choose_plan(profile, on, Search(split)))


def test_every_loss_is_covered_within_memory_or_refused_by_name():
    covered = 0
    for seed in range(8):
        rng = random.Random(seed)
        profile = random_decoder(rng, 8)
        on = random_target(rng, profile, 3 + seed % 2)
        roomy = {
            name: replace(d, memory_bytes=3 * d.memory_bytes, pool=None) for name, d in on.devices.items()
        }
        on = replace(on, devices=roomy, survive_failures=1 + seed % 2)
        try:
            decision = decide(profile, on)
        except NoPlanError as error:
            assert "cannot be survived" in str(error)
            continue
        covered += 1
        for lost in combinations(on.devices, on.survive_failures):
            assert any(all(stage.device not in lost for stage in plan.stages) for plan in decision.plans)
        for name, size in decision.prediction.memory_bytes.items():
            stages = [stage for stage in decision.stages if stage.device == name]
            layers = [profile.layers[stage.start : stage.stop] for stage in stages]
            weights = sum(
                sum({k: n for each in run for k, n in each.weights.items()}.values()) for run in layers
            )
            assert weights < size <= on.devices[name].memory_bytes
    assert covered >= 4


def test_a_spare_holds_both_halves_where_the_others_have_no_room():
    boards = (
        device("a", memory=600 * MIB),
        device("b", memory=600 * MIB),
        device("c", bandwidth=1e9, memory=1100 * MIB),
    )
    decision = decide(UNIFORM, target(*boards, survive_failures=1), "a,b")
    assert sum(stage.stop - stage.start for stage in decision.stages if stage.device == "c") == 10
    assert [stage for stage in decision.stages if stage.device != "c"] == list(decision.plan.stages)


def test_a_loss_that_cannot_be_survived_is_named():
    boards = device("a"), device("b", memory=700 * MIB)
    with pytest.raises(NoPlanError, match=r"survive_failures: the loss of a cannot be survived: .*MiB"):
        decide(UNIFORM, target(*boards, survive_failures=1))


def test_a_standby_over_a_limit_is_kept_and_noted():
    on = target(device("a"), device("b", bandwidth=2e9), survive_failures=1, limits=Limits(latency_s=0.1))
    decision = decide(UNIFORM, on)
    assert [(each.without, len(each.missed)) for each in decision.standbys] == [(("a",), 1)]
    assert "standby without a: on b" in decision.notes[-1] and "over the limit" in decision.notes[-1]


def test_a_sensor_gets_a_cooler_plan_if_there_is_one_and_a_note_if_not():
    hot = device("a", sensor="zone", celsius=95)
    assert [each.name for each in decide(UNIFORM, target(hot, device("b")), "a").standbys] == ["without a"]
    assert "will pace it" in decide(UNIFORM, target(hot)).notes[-1]


def test_a_plan_that_needs_no_standby_keeps_its_memory():
    members = device("a", pool="soc", sensor="x"), device("b", pool="soc")
    profile, on = replace(decoder(2), vocabulary=150_000), target(*members, pools={"soc": Pool(640 * MIB)})
    plain, found = choose_plan(profile, on, Search("a:3,b:3")), decide(profile, on, "a:3,b:3")
    assert not found.standbys
    assert (found.prediction.memory_bytes, found.memory) == (plain.prediction.memory_bytes, plain.memory)
