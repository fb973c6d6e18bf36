import pytest
from heat import THROTTLE_C, chips, simulate

from qplan.planner import standby
from qplan.planner.cost.energy import thermal_yield
from qplan.runtime.format import manifest
from qplan.runtime.supervision import governor
from qplan.runtime.supervision.power import PowerLimit
from qplan.target.catalogue import presets


def test_the_runner_and_the_planner_agree_on_heat():
    assert governor.HOT == standby.HOT
    for celsius in (20, 65, 72, 85, 100):
        assert governor.phi(celsius / 100) == pytest.approx(thermal_yield(celsius, 100))


@pytest.mark.parametrize("names", [["gpu", "npu"], ["gpu"]])
@pytest.mark.parametrize("ambient_c", [25, 55])
def test_half_an_hour_passes_with_no_throttle_event(names, ambient_c):
    governed, limited = (
        simulate(rule, {name: chips()[name] for name in names}, ambient_c)
        for rule in ("governor", "hard limit")
    )
    assert (governed.events, governed.peak_c < THROTTLE_C, limited.events > 10) == (0, True, True)
    assert governed.tokens_per_s > 0.95 * limited.tokens_per_s
    # Hysteresis: a device cools for seconds before it is used again.
    assert 0 < governed.switches < 1800 / 4 if names[1:] else not governed.switches


@pytest.mark.parametrize(
    ("preset", "celsius", "paced"),
    [
        *(("raspberry-pi-5-cpu", celsius, celsius >= 80) for celsius in (72, 75, 79, 80, 84)),
        *(("jetson-orin-nano-igpu", celsius, celsius >= 95) for celsius in (85, 92, 95)),
    ],
)
def test_a_board_runs_at_full_speed_until_near_its_throttle_point(preset, celsius, paced):
    board = manifest.DeviceEntry(None, "zone", presets()[preset].spec.max_temperature)
    deployment = manifest.Deployment({}, {"a": board}, [], 0.0, None)
    rule = governor.Governor(deployment, lambda: ({"a": celsius}, {}), lambda: 1.0, PowerLimit(deployment))
    rule.refresh()
    rule.worked(0.0, 1.0)
    assert (rule.pause_s(["a"], 10.0) > 0, "a" in rule.hot) == (paced, paced)


def test_a_plan_over_the_power_limit_is_paced_to_it():
    run = simulate("governor", {"gpu": chips()["gpu"]}, power_limit_w=15, seconds=120)
    assert run.mean_w == pytest.approx(15, rel=0.01)


@pytest.mark.parametrize(
    ("error", "hosts", "mean_w"),
    [
        (1.6, [("a", 1)], 15),
        (0.6, [("a", 0.7), ("b", 0.3)], 15),
        (1.6, [("a", 1), ("a", 1)], 15),  # two workers on one machine
        (1.6, [("a", 0.7), (None, 0.3)], 24),  # one machine has no meter, so the prediction rules
    ],
)
def test_meters_keep_the_limit_when_the_prediction_is_wrong(error, hosts, mean_w, log):
    run = simulate("governor", {"gpu": chips()["gpu"]}, 25, 15, 120, error, hosts)
    assert run.mean_w == pytest.approx(mean_w, rel=0.02)
    assert len(log) <= 2


def test_a_plan_that_is_metered_under_the_limit_is_not_paced():
    def tokens_per_s(limit_w):
        return simulate("governor", {"npu": chips()["npu"]}, 25, limit_w, 120, 0.5, [("a", 1)]).tokens_per_s

    assert tokens_per_s(4.5) == pytest.approx(tokens_per_s(None), rel=0.01)
