"""Tensor-parallel groups: their cost, their shares, and the searches that choose them."""

import random
import re
from dataclasses import replace

import pytest

from qplan.backends import BACKENDS
from qplan.data.grain import Grain
from qplan.data.plan import Search
from qplan.data.profile import Division, ExpertCost, Scaled, Step
from qplan.data.rates import MeasuredLink
from qplan.data.target import OBJECTIVES, Pool, Workload
from qplan.errors import NoPlanError, QplanError
from qplan.planner import choose_plan
from qplan.planner.choose import pose
from qplan.planner.cost.exchange import traffic
from qplan.planner.cost.group import expert_imbalance
from qplan.planner.search.exact import exact
from qplan.planner.search.pgsam import pgsam
from qplan.planner.standby import with_standbys

from .problems import (
    GIB,
    board,
    brute_force,
    cluster,
    decoder,
    dense,
    divisible,
    network,
    random_cluster,
    random_decoder,
    target,
)

MODEL, LATENCY = divisible(decoder(6, width=2048)), OBJECTIVES["latency"]
PAIR = board("a"), board("b")


def sites(decision):
    return [stage.site for stage in decision.plan.stages]


def shares(decision):
    return [member.share for member in decision.plan.stages[0].members]


def speed_up(hardware, group="a+b"):
    decision = choose_plan(MODEL, hardware, Search(group))
    return decision.single_device["a"].per_token_s / decision.prediction.per_token_s


def problem(seed, layers, count):
    rng = random.Random(seed)
    profile = divisible(random_decoder(rng, layers), heads=rng.choice([3, 8]))
    return profile, replace(random_cluster(rng, profile, count), objective=LATENCY)


def test_two_boards_on_a_perfect_link_halve_a_token_and_each_hold_half():
    hardware = cluster(*PAIR, latency=0, bandwidth=1e12)
    decision = choose_plan(MODEL, hardware, Search("a+b"))
    assert 1.9 < speed_up(hardware) < 2
    whole = choose_plan(MODEL, hardware, Search("a")).memory["a"]
    for part in decision.memory.values():
        assert (part.weights, part.cache) == (whole.weights / 2, whole.cache / 2)
    assert decision.prediction.temperature_c.keys() == decision.prediction.rests_on.keys() == {"a", "b"}


def test_each_round_of_an_exchange_takes_one_latency_and_a_timed_exchange_counts_first():
    def per_token_s(**link):
        return choose_plan(MODEL, cluster(*PAIR, **link), Search("a+b")).prediction.per_token_s

    rounds = len(MODEL.layers) - 1 + 2
    assert per_token_s(latency=1e-3) - per_token_s(latency=0) == pytest.approx(rounds * 1e-3)
    timed = [MeasuredLink(("a-host", "b-host"), 1e8, 1.0, 1e8, seconds) for seconds in (0.0, 1e-4)]
    near, far = (per_token_s(measured_links=(each,)) for each in timed)
    assert far - near == pytest.approx(rounds * 1e-4)


def test_a_large_tensor_among_many_takes_two_rounds_and_fewer_bytes():
    layers = [dense("x", 1, exchanges=(Scaled(per_token=1024),))]
    found = traffic(layers, ((Step(1), 1), (Step(100), 1)), 4, alike=True)
    assert (found.rounds.tolist(), found.sent_bytes.tolist()) == ([[1], [2]], [[3072], [153600]])
    assert traffic(layers, ((Step(100), 1),), 2, alike=True).rounds == 1


def test_a_layer_waits_for_the_member_with_the_odd_head():
    def attention_s(heads):
        decision = choose_plan(
            divisible(MODEL, heads), cluster(*PAIR, latency=0, bandwidth=1e12), Search("a+b")
        )
        seconds = decision.scores["decode"][1].seconds
        return seconds["a+b"] / seconds["a"]

    assert (attention_s(4), attention_s(3)) == pytest.approx((1 / 2, 2 / 3), rel=0.03)


def test_a_tokens_experts_fall_unevenly_and_a_prompts_do_not():
    experts = Division(Grain(64, 1, 1), Scaled(), Scaled(), {}, has_experts=True)
    layer = dense("x", 1, experts=(ExpertCost(1e9, 8 / 64),), divisions=(experts,))
    token, prompt = expert_imbalance([layer], ((Step(1), 1), (Step(512), 1)), 2)[:, 0]
    assert (token, prompt) == pytest.approx((5.03 / 4, 1), rel=0.02)  # of the hypergeometric distribution


def test_a_member_that_waits_draws_power_until_it_sleeps():
    def above_idle_j(latency):
        return choose_plan(
            MODEL, cluster(*PAIR, latency=latency), Search("a+b")
        ).prediction.energy_above_idle_j

    rounds = 64 * (len(MODEL.layers) - 1)
    spinning_w = (above_idle_j(0.6e-3) - above_idle_j(0.1e-3)) / (rounds * 0.5e-3)
    asleep_w = (above_idle_j(20e-3) - above_idle_j(10e-3)) / (rounds * 10e-3)
    assert spinning_w > 2 * (0.64 * 20 - 1) > 4 * asleep_w


@pytest.mark.parametrize(
    ("figures", "pool"),
    [
        ({"host": None}, None),
        ({"host": "one", "threads": 1}, None),
        ({"pool": "soc", "threads": 1}, Pool(bandwidth_bytes_s=20e9)),
        ({"pool": "soc", "host": None}, Pool(cores=2)),
        ({"pool": "soc"}, Pool(power_w=10)),
    ],
    ids=["one host", "one host's memory", "a pool's memory", "a pool's cores", "a pool's power"],
)
def test_members_gain_nothing_in_decoding_on_what_they_share(figures, pool):
    hardware = target(board("a", **figures), board("b", **figures), pools={"soc": pool} if pool else {})
    assert speed_up(replace(hardware, links=())) < 1.01
    assert "+" not in "".join(sites(choose_plan(MODEL, hardware)))


def test_shares_follow_speed_until_memory_stops_them():
    def planned(memory):
        fast = board("a", bandwidth=60e9, flops=300e9, memory=memory)
        return choose_plan(MODEL, cluster(fast, board("b")), Search("a+b"))

    assert shares(planned(8 * GIB)) == pytest.approx([0.75, 0.25], abs=0.01)
    tight = planned(0.7 * GIB)
    assert shares(tight)[0] < 0.5 and 0.6 * GIB < tight.prediction.memory_bytes["a"] <= 0.7 * GIB


@pytest.mark.parametrize("seed", range(30))
def test_a_group_holds_the_model_within_each_memory_or_the_memories_are_too_small(seed):
    rng = random.Random(seed)
    count, hardware = rng.randint(2, 6), cluster(board("x"))
    whole = choose_plan(MODEL, hardware).memory["x"]
    divided, own = whole.weights + whole.cache, whole.engine + whole.scratch
    weights = [rng.uniform(1, 3) for _ in range(count)]
    room = rng.choice([0.9, 1.35, 2])  # one head of eight is the grain
    boards = [
        board(name, bandwidth=rng.uniform(1e10, 4e10), memory=own + room * divided * weight / sum(weights))
        for name, weight in zip("abcdef", weights, strict=False)
    ]
    search = Search("+".join(each.name for each in boards))
    if room < 1:
        with pytest.raises(NoPlanError, match="raise memory"):
            choose_plan(MODEL, cluster(*boards), search)
        return
    decision = choose_plan(MODEL, cluster(*boards), search)
    assert sum(shares(decision)) == pytest.approx(1) and min(shares(decision)) > 0
    assert all(decision.prediction.memory_bytes[each.name] <= each.memory_bytes for each in boards)
    assert sum(each.weights for each in decision.memory.values()) == pytest.approx(whole.weights, rel=1e-3)


def test_a_cable_gets_a_group_and_wi_fi_a_pipeline_with_the_link_that_would_pay():
    def planned(latency):
        job = Workload(512, 64, 1024)
        return choose_plan(MODEL, cluster(*PAIR, latency=latency, objective=LATENCY, workload=job))

    assert sites(planned(50e-6)) == ["a+b"]
    slow = planned(5e-3)
    assert {*sites(slow)} == {"a", "b"} and slow.plan.pipeline_chunk
    (note,) = (each for each in slow.notes if each.startswith("groups: a+b would save 20%"))
    number, unit = re.search(r"of 1 Gbit/s and at most ~([\d.]+) (\S+) one way", note).groups()
    enough = planned(float(number) * (1e-3 if unit == "ms" else 1e-6))
    assert enough.prediction.latency_s == pytest.approx(0.8 * slow.prediction.latency_s, rel=0.01)


def test_two_pairs_with_a_slow_link_between_them_become_a_pipeline_of_groups():
    boards = [board(name, memory=0.6 * GIB) for name in "abcd"]
    hardware = cluster(*boards, objective=LATENCY)
    near = [{"a", "b"}, {"c", "d"}]
    links = [x if set(x.between) in near else replace(x, latency_s=5e-3) for x in hardware.links]
    assert {*sites(choose_plan(MODEL, replace(hardware, links=tuple(links))))} == {"a+b", "c+d"}


@pytest.mark.parametrize("seed", range(8))
def test_a_slower_link_never_makes_a_group_more_attractive(seed):
    profile, hardware = problem(seed, 8, 2 + seed % 2)
    roomy = {name: replace(each, memory_bytes=64 * GIB) for name, each in hardware.devices.items()}
    times_s, grouped = [], []
    for latency, bandwidth in ((1e-5, 3e9), (2e-4, 3e9), (2e-4, 5e7), (1e-1, 5e7)):
        slowed = cluster(*roomy.values(), latency=latency, bandwidth=bandwidth, objective=LATENCY)
        searches = Search(), Search("+".join(roomy)), Search("a,b", method="exact")
        chosen, *others = (choose_plan(profile, slowed, each) for each in searches)
        best_s, group_s, pipeline_s = (each.prediction.latency_s for each in (chosen, *others))
        times_s.append((best_s, group_s, pipeline_s, group_s - pipeline_s))
        grouped.append("+" in "".join(sites(chosen)))
    assert all(list(each) == sorted(each) for each in zip(*times_s, strict=True))
    assert grouped == sorted(grouped, reverse=True) and grouped[0] and not grouped[-1]


@pytest.mark.parametrize("seed", range(200, 216))
def test_no_plan_on_the_front_passes_a_memory(seed):
    profile, hardware = problem(seed, 10, 3 + seed % 3)
    decision = choose_plan(profile, hardware)
    for each in (decision, *decision.front):
        held = each.prediction.memory_bytes
        assert held.keys() == {*each.plan.devices}
        assert all(size <= hardware.devices[name].usable_bytes for name, size in held.items())
    whole = {key: size for layer in profile.layers for key, size in layer.weights.items()}
    assert sum(each.weights for each in decision.memory.values()) >= 0.999 * sum(whole.values())


@pytest.mark.parametrize("seed", range(10))
def test_the_exact_solver_finds_the_front_of_brute_force(seed):
    profile, hardware = problem(seed, *((4, 3) if seed % 2 else (6, 2)))
    (space, solved), (_, every) = pose(profile, hardware), pose(profile, hardware)
    exact(space, solved)
    brute_force(space, every)
    found, wanted = (
        [figure for plan in each.passing.plans for figure in plan[:2]] for each in (solved, every)
    )
    assert found == pytest.approx(wanted, rel=1e-6)


def test_pgsam_is_near_the_exact_optimum_among_pipelines_groups_and_mixes():
    gaps, kinds = [], set()
    for seed in (*range(100, 107), *range(113, 120)):  # two runs that the exact solver ends quickly
        profile, hardware = problem(seed, 14, 3 + seed % 2)
        space, archive = pose(profile, hardware)
        pgsam(space, archive, 0)
        found = archive.leader(LATENCY)
        exact(space, archive)
        best = archive.leader(LATENCY)
        assert found.overflow == best.overflow == 0
        gaps.append(found.time_s / best.time_s - 1)
        kinds.add((len(best.layout[0]) > 1, any("+" in site for site, _ in best.layout[0])))
    *others, worst = sorted(gaps)
    assert max(others) <= 0.01 and worst <= 0.05 and len(kinds) == 4


def test_a_group_on_an_untimed_link_says_where_it_would_stop_paying():
    def planned(latency, **rest):
        return choose_plan(MODEL, cluster(*PAIR, latency=latency, **rest), Search("a+b"))

    (note,) = (each for each in planned(50e-6).notes if "is not timed" in each)
    even = planned(1e-3 * float(re.search(r"past ~([\d.]+) ms one way, a alone is faster", note)[1]))
    assert even.prediction.latency_s == pytest.approx(even.single_device["a"].latency_s, rel=0.01)
    timed = MeasuredLink(("a-host", "b-host"), 1e8, 1e-3, 1e8, 1e-4)
    assert not any("is not timed" in each for each in planned(0, measured_links=(timed,)).notes)


def test_a_standby_covers_the_loss_of_each_member_and_all_fit_together():
    boards = [board(name, memory=3 * GIB) for name in "abc"]
    hardware = cluster(*boards, objective=LATENCY, survive_failures=1, bandwidth=1e9)
    decision = with_standbys(MODEL, hardware, Search(), choose_plan(MODEL, hardware))
    assert sites(decision) == ["a+b+c"]
    assert [(each.without, *sites(each)) for each in decision.standbys] == [
        (("a",), "b+c"),
        (("b",), "a+c"),
        (("c",), "a+b"),
    ]
    weights = sum(each.weights for each in decision.memory.values())
    assert all(weights * 4 / 3 < size <= 3 * GIB for size in decision.prediction.memory_bytes.values())


def test_a_group_gives_way_if_it_leaves_no_room_for_the_standbys():
    whole = choose_plan(MODEL, cluster(board("a"))).prediction.memory_bytes["a"]
    hardware = cluster(*(board(n, memory=1.2 * whole) for n in "ab"), objective=LATENCY, survive_failures=1)
    grouped = choose_plan(MODEL, hardware)
    assert sites(grouped) == ["a+b"]
    decision = with_standbys(MODEL, hardware, Search(), grouped)
    assert "+" not in "".join(sites(decision)) and decision.standbys
    assert any("left no room" in note for note in decision.notes)
    with pytest.raises(NoPlanError, match="cannot be survived"):
        with_standbys(MODEL, hardware, pinned := Search("a+b"), choose_plan(MODEL, hardware, pinned))


@pytest.mark.parametrize(
    ("search", "other", "message"),
    [
        (
            Search("a+b"),
            board("b").through(BACKENDS["onnx"]),
            "devices.b: ONNX Runtime cannot run in a group",
        ),
        (Search("a+b"), board("b", kind="npu"), "only CPUs can form a group"),
        (Search("a+b"), board("b", static_shapes=True), "a group takes no static shapes"),
        (Search("a+a"), board("b"), "appears twice"),
        (Search("a+b,b"), board("b"), "appears twice"),
        (Search("a+"), board("b"), "is not DEVICE"),
        (Search("a+z"), board("b"), "no device z"),
        (Search(prefill="a,b", decode="a+b"), board("b"), "runs both phases alike"),
    ],
)
def test_a_group_that_cannot_run_is_refused_and_never_chosen(search, other, message):
    hardware = cluster(board("a"), other, objective=LATENCY)
    with pytest.raises(QplanError, match=message):
        choose_plan(MODEL, hardware, search)
    assert (sites(choose_plan(MODEL, hardware)) == ["a+b"]) == (other == board("b"))


def test_a_model_that_cannot_be_divided_is_refused_with_the_reason():
    for profile in (network(random.Random(0), 4), replace(MODEL, indivisible="of this")):
        with pytest.raises(QplanError, match=r"a\+b: no group can run this model, since (it is not|of this)"):
            choose_plan(profile, cluster(*PAIR), Search("a+b"))
