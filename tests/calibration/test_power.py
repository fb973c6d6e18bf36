"""A kit's power, from a meter that is slower than a request, on a simulated clock."""

from types import SimpleNamespace

import pytest

from qplan.runtime.calibration import timing

WATTS = {"asleep": 70.0, "idle": 120.0, "prefill": 500.0, "decode": 200.0}


class Gpu:
    """A bundle, its meter and the clock. Its power takes 0.3 s to follow its work."""

    name, lags = "nvml:0", True
    task, decoder = SimpleNamespace(generates=True), SimpleNamespace(vocabulary=10)
    manifest = SimpleNamespace(stages=())

    def __init__(self):
        self.pipeline, self.history, self.resting = self, ["asleep"] * 300, "asleep"

    def perf_counter(self):
        return len(self.history) / 1e3

    def joules(self):
        return sum(map(WATTS.get, self.history[:-300])) / 1e3

    def sleep(self, seconds):
        self.history += [self.resting] * round(seconds * 1e3)

    def prefill(self, *_):
        self.history += ["prefill"] * 10
        self.resting = "idle"

    def step(self, *_):
        self.history += ["decode"] * 2


def test_each_phase_is_metered_while_it_lasts_and_idle_with_the_models_loaded(tmp_path, monkeypatch):
    gpu, meters = Gpu(), []
    monkeypatch.setattr(timing, "time", gpu)
    monkeypatch.setattr(timing, "open_meter", lambda _: gpu)
    monkeypatch.setattr(timing, "read_condition", lambda _: {})
    monkeypatch.setattr(timing, "time_request", gpu.prefill)
    entry = {"runs": [{"model": "m", "prompt_tokens": 4}]}
    settings = {"meter": "nvml:0", "rounds": 2, "under_load": False}
    timing.measure(tmp_path, [entry], settings, lambda *given: meters.append(given[2]) or {}, lambda _: gpu)
    assert meters == [None, None]  # its reading would count as the request's time
    assert entry["idle_w"] == pytest.approx(120)
    assert entry["runs"][0]["samples"][-1]["watts"] == pytest.approx({"prefill": 500, "decode": 200})
