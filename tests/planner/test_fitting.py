from dataclasses import replace

import pytest
from pytest import approx

from qplan.data.rates import CostModel, Rates
from qplan.data.target import Workload
from qplan.planner import choose_plan
from qplan.planner.constants import GPU
from qplan.planner.cost.timing import load_of, passes_of
from qplan.planner.fitting import Run, TimedRequest, calibrate, fit

from .problems import GIB, decoder, device, target

PRIOR = Rates(0.8, 0.85, 2e-6, 50e-6)
TRUE = replace(PRIOR, compute_efficiency=0.5, bandwidth_efficiency=0.6, cache_cost=3, attention_cost=2)
DOUBTS = dict.fromkeys(("compute_efficiency", "bandwidth_efficiency", "cache_cost", "attention_cost"), 1.0)


def run(phase, width, prompt):
    load = load_of(decoder(4, width=width, vocabulary=999).layers, passes_of(phase, Workload(prompt, 8)))
    unmeasured = Run(load, 1e11, 2e10, 1.0)
    return unmeasured._replace(seconds=unmeasured.predicted_s(TRUE))


RUNS = [run(phase, w, n) for phase in ("prefill", "decode") for w in (256, 1024) for n in (64, 2048)]


@pytest.mark.parametrize("disturbed", [0, 1])
def test_a_fit_predicts_other_sizes_though_a_run_took_three_times_as_long(disturbed):
    rates = fit(PRIOR, DOUBTS, RUNS + [RUNS[0]._replace(seconds=3 * RUNS[0].seconds)] * disturbed)
    for other in (run("prefill", 512, 700), run("decode", 2048, 900)):
        assert other.predicted_s(rates) == approx(other.seconds, rel=0.03)
        assert other.predicted_s(PRIOR) < 0.75 * other.seconds


def test_what_no_run_measures_stays_as_it_was_assumed():
    rates = fit(PRIOR, DOUBTS, RUNS[4:])
    assert rates.compute_efficiency == PRIOR.compute_efficiency and rates.bandwidth_efficiency < 0.65


def test_runs_of_one_model_never_vouch_for_others():
    earlier, (first, *_) = {"prefill": CostModel(TRUE, 0.3)}, RUNS
    repeated = [TimedRequest("m", {"prefill": first}) for _ in range(12)]
    assert calibrate(PRIOR, repeated, earlier, same_device=True)["prefill"].margin == approx(0.3)
    slower = [TimedRequest("m", {"prefill": first._replace(seconds=2 * first.seconds)})]
    assert calibrate(PRIOR, slower, earlier)["prefill"].margin > 1  # without that run, it errs twofold


def test_a_gpu_is_planned_with_the_fitted_rates_and_more_bandwidth_never_slows_it():
    profile, found = decoder(8, width=4096), []
    for bandwidth in (0.5e12, 1e12, 2e12):
        hardware = target(device("gpu", kind="gpu", flops=1e14, bandwidth=bandwidth, memory=64 * GIB))
        found.append(choose_plan(profile, hardware).prediction.per_token_s)
        load = load_of(profile.layers, passes_of("decode", hardware.workload))
        assert found[-1] == approx(Run(load, 1e14, bandwidth, 1.0).predicted_s(GPU))
    assert found[0] / found[1] > 1.9 and 1 < found[1] / found[2] < 1.3
