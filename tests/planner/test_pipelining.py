"""The predicted time of a prompt whose pieces flow through several hosts at once."""

from dataclasses import replace

import pytest

from qplan.data.plan import Search
from qplan.data.target import OBJECTIVES, Pool, Workload
from qplan.planner import choose_plan

from .problems import board, cluster, decoder

MODEL, JOB = decoder(12), Workload(1024, 2, 2048)


def planned(split="a,b", names="ab", figures=(), **rest):
    boards = [board(name, **dict(figures)) for name in names]
    hardware = cluster(
        *boards, **{"workload": JOB, "objective": OBJECTIVES["latency"], "latency": 5e-3} | rest
    )
    return choose_plan(MODEL, hardware, Search(split))


def speed_up(decision):
    return decision.single_device["a"].first_token_s / decision.prediction.first_token_s


def test_each_host_adds_speed_even_on_a_slow_link_and_a_search_finds_that():
    assert 1.6 < speed_up(planned()) < 2 < 2.5 < speed_up(planned("a,b,c,d", "abcd")) < 4
    assert planned(None).prediction.latency_s <= planned().prediction.latency_s
    assert any("prefill is pipelined" in note for note in planned().notes)


def test_a_pinned_pipeline_shares_the_prompt_evenly_however_long_the_answer():
    heavy = cluster(board("a"), board("b"), workload=Workload(256, 700, 1024))
    first, _ = choose_plan(decoder(12, vocabulary=150_000), heavy, Search("a,b")).plan.stages
    assert 13 <= first.stop <= 15  # of 26. Decoding would give it all but the head


def test_a_narrow_link_sets_the_pace():
    sent_s = 1024 * 4 * 1024 / 1e5
    assert planned(bandwidth=1e5).prediction.first_token_s == pytest.approx(sent_s, rel=0.05)


def test_a_device_that_waits_for_memory_takes_larger_pieces():
    assert planned(figures={"flops": 1e13}).plan.pipeline_chunk > planned().plan.pipeline_chunk


@pytest.mark.parametrize(
    ("figures", "pool"),
    [
        ({"host": None}, Pool()),
        ({"static_shapes": True}, Pool()),
        ({"pool": "soc"}, Pool(cores=2)),
        ({"pool": "soc"}, Pool(power_w=10)),
    ],
    ids=["one process", "static shapes", "shared cores", "shared power"],
)
def test_stages_that_take_turns_gain_nothing(figures, pool):
    decision = planned(figures=figures, pools={"soc": pool})
    assert speed_up(decision) < 1.01
    assert bool(decision.plan.pipeline_chunk) == bool(pool.power_w)


def test_overlapping_requests_gain_nothing_more():
    busy = replace(JOB, concurrency=4)
    apart, together = (planned("a:13,b", figures=each, workload=busy) for each in ({}, {"host": None}))
    assert apart.prediction.latency_s == together.prediction.latency_s
