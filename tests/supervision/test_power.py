"""Meters that cannot be believed."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from heat import chips, manifest_of

from qplan.runtime.hosts import sensors
from qplan.runtime.supervision.power import PowerLimit
from qplan.runtime.telemetry.energy import METERED, Energy


@pytest.fixture
def manifest():
    found = manifest_of(chips(), None)
    return replace(found, deployment=replace(found.deployment, power_limit_w=10.0, idle_power_w=0.0))


@pytest.mark.parametrize(("watts", "duty"), [(1, 1.0), (0, 0.5)])
def test_a_meter_that_stands_still_does_not_lift_the_limit(manifest, watts, duty, log, monkeypatch, tmp_path):
    now = 0.0
    monkeypatch.setattr(sensors, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(sensors, "open_energy", lambda *_: Energy(lambda: watts * now, METERED, "RAPL"))
    meter = sensors.OwnMeter(tmp_path, manifest, None)
    limit = PowerLimit(manifest.deployment, lambda: {None: meter.read()})
    while (now := now + 0.25) < 2:
        limit.refresh()
    assert limit.duty(predicted_w=20)[0] == duty
    assert sum("stands still" in line for line in log) == (not watts)


def test_a_reboot_between_two_readings_runs_up_no_debt(manifest):
    readings = [("first boot", 1, 5000), ("second boot", 50, 60), ("second boot", 51, 61)]
    limit = PowerLimit(manifest.deployment, lambda: {"board": sensors.SensorReading(*readings.pop(0))})
    while readings:
        limit.refresh()
    assert limit.duty(predicted_w=20)[0] == 1
