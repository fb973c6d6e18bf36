"""Meters, zones and clocks, on trees laid out as the kernel documents them."""

import itertools
import os
import threading

import pytest

from qplan.runtime.telemetry.energy import open_energy
from qplan.runtime.telemetry.machine import clocks, thermal_zones
from qplan.runtime.telemetry.meters import Meter, find_meter, open_meter
from qplan.runtime.telemetry.nvml import Gpu
from qplan.runtime.telemetry.sensors import SensorError
from qplan.runtime.telemetry.sources import Counter, Integral, Stepped

ZONES = {":0": "package-0", ":0:0": "core", ":0:1": "dram", ":1": "psys", "-mmio:0": "package-0"}


def put(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        (folder / name).write_text(f"{value}\n")


def count(root, joules):
    for zone, name in ZONES.items():
        folder = root / f"class/powercap/intel-rapl{zone}"
        put(folder, name=name, energy_uj=joules * 10**6, max_energy_range_uj=1000 * 10**6)


def test_rapl_counts_each_joule_once_and_across_a_wrap(tmp_path):
    count(tmp_path, 900)
    meter = find_meter(root=tmp_path)
    assert meter.name == "RAPL package-0 + RAPL dram"
    for reading, each in ((950, 50), (20, 120), (400, 500)):
        count(tmp_path, reading)
        assert meter.joules() == pytest.approx(2 * each)
    for reading in (1, 500):  # a reset, and its total is lost for good
        count(tmp_path, reading)
        with pytest.raises(SensorError, match="reset"):
            meter.joules()


def test_counters_that_only_root_may_read_say_so(tmp_path, monkeypatch):
    def guarded(path, *rest, real=os.open):
        if str(path).endswith("energy_uj"):
            raise PermissionError(13, "Permission denied")
        return real(path, *rest)

    count(tmp_path, 1)
    monkeypatch.setattr(os, "open", guarded)
    with pytest.raises(SensorError, match="energy_uj: Permission denied; give this user the right"):
        find_meter(root=tmp_path)


@pytest.mark.parametrize(
    ("labels", "watts"),
    [(("VDD_IN", "VDD_CPU_GPU_CV", "VDD_SOC"), 5), (("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"), 30)],
)
def test_a_jetsons_rails_add_up_to_its_module(tmp_path, labels, watts):
    for n, label in enumerate(labels, 1):
        files = {f"in{n}_label": label, f"in{n}_input": 5000, f"curr{n}_input": 1000 * n}
        put(tmp_path / "class/hwmon/hwmon1", name="ina3221", in7_label="sum of shunt voltages", **files)
    put(tmp_path / "class/hwmon/hwmon0", name="pwmfan")
    assert sum(source._read() for source in find_meter([0], tmp_path)._sources) == watts


def test_power_is_integrated_over_time():
    watts, seconds = iter([10, 30, 30, -1]), iter([0, 1, 3, 4])
    source = Integral("rail", watts.__next__, seconds.__next__)
    assert [source.joules(), source.joules()] == [20, 80]
    with pytest.raises(SensorError, match="-1 W"):
        source.joules()


def test_named_hwmon_files_are_in_millionths(tmp_path):
    put(tmp_path, energy1_input=10**6, power1_average=7 * 10**6)
    meter = open_meter(str(tmp_path / "energy1_input"))
    put(tmp_path, energy1_input=3_500_000)
    assert meter.joules() == 2.5
    assert open_meter(str(tmp_path / "power1_average"))._sources[0]._read() == 7
    for spec, cause in (("rapl", "no RAPL"), ("jetson", "no Jetson"), ("temp1_input", "is no meter")):
        with pytest.raises(SensorError, match=cause):
            open_meter(spec, tmp_path)


def test_a_gpu_adds_its_counter_or_else_its_power(tmp_path, gpu):
    with pytest.raises(SensorError, match=r"no RAPL .* --meter nvml:N would read a GPU alone"):
        find_meter([0], tmp_path)
    count(tmp_path, 1)
    meter = find_meter([0], tmp_path)
    assert meter.joules() > 0  # before the counter has moved
    gpu["PowerUsage"] = None
    meter = find_meter([0], tmp_path)
    gpu["TotalEnergyConsumption"] += 1500
    assert meter.joules() == 1.5
    gpu["TotalEnergyConsumption"], gpu["PowerUsage"] = None, 30_000
    assert open_meter("nvml:0")._sources[0]._read() == 30
    with pytest.raises(SensorError, match=r"CUDA's GPU 1: .*CUDA_VISIBLE_DEVICES"):
        find_meter([1], tmp_path)


def test_work_too_brief_for_a_lagging_meter_is_modelled(tmp_path, gpu):
    (tmp_path / "manifest.json").write_text('{"prediction": {"power_w": 400}}')
    count(tmp_path, 1)
    lagging, prompt = (open_energy(tmp_path, None, meter, tmp_path) for meter in ("nvml:0", "rapl"))
    assert lagging.spent(7, 0.05)[:2] == (20, "modelled") and "nvml:0 lags" in lagging.spent(7, 0.05).source
    assert lagging.spent(1400, 2) == (1400, "metered", "nvml:0")
    assert prompt.spent(7, 0.05)[:2] == (7, "metered")


def test_a_gpus_power_is_that_of_the_instant_and_not_a_seconds_mean(gpu):
    assert Gpu(0).watts() == 30
    gpu["instant"] = 450_000
    assert Gpu(0).watts() == 450


@pytest.mark.parametrize(("order", "name"), [([0, 1], "nvml:0"), ([1, 0], "nvml:1"), ([1], "nvml:1")])
def test_the_gpu_that_cuda_runs_on_is_the_one_that_is_metered(order, name, tmp_path, gpu):
    gpu["cuda"], gpu["others"] = order, [{**gpu}]
    assert find_meter([0], tmp_path, processor=False).name == name


@pytest.mark.parametrize("read_w", [60, 100, 150])
def test_short_spells_cost_something_and_add_up_to_a_counter_that_moves_in_steps(read_w):
    """It draws 100 W, and counts ten times a second. Its readings of power may lag far behind."""
    now_ms = 0
    counter = Counter("gpu", lambda: now_ms // 100 * 10.0)
    source, totals = Stepped(counter, Integral("gpu", lambda: read_w, lambda: now_ms / 1e3), 0.1), [0.0]
    while now_ms < 60_000:
        now_ms += 7
        totals.append(source.joules())
    assert min(after - before for before, after in itertools.pairwise(totals)) >= 0.3
    assert totals[-1] == pytest.approx(6000, abs=30)
    now_ms += 10_000
    assert source.joules() == pytest.approx(7000, abs=30)


def test_a_counter_that_is_slow_to_read_is_not_read_for_every_token():
    now_ms, readings = 0, []
    counter = Counter("gpu", lambda: readings.append(now_ms) or now_ms // 100 * 10.0)
    source = Stepped(counter, Integral("gpu", lambda: 100, lambda: now_ms / 1e3), 0.1)
    while now_ms < 1000:
        now_ms += 5
        source.joules()
    assert 3 <= len(readings) <= 6


def test_a_meter_sees_wraps_between_two_calls_and_its_thread_ends():
    def readings():
        yield from (0, 4, 8, 2, 6, 0)
        done.set()
        yield from itertools.repeat(0)

    done, before = threading.Event(), set(threading.enumerate())
    source = Counter("counter", readings().__next__, 10)
    source.period_s = 0.001
    meter = Meter([source])
    (thread,) = set(threading.enumerate()) - before
    assert done.wait(60) and meter.joules() == 20
    del meter
    thread.join(60)
    assert not thread.is_alive()


def test_zones_and_clocks_leave_out_what_is_off(tmp_path):
    assert thermal_zones(tmp_path) == clocks(tmp_path) == {}
    put(tmp_path / "class/thermal/thermal_zone0", type="cpu-thermal", temp=48500)
    put(tmp_path / "class/thermal/thermal_zone1", type="cv0-thermal", temp=-256000)
    policies = tmp_path / "devices/system/cpu/cpufreq"
    put(policies / "policy0", scaling_cur_freq=600000, scaling_max_freq=1500000, cpuinfo_max_freq=2400000)
    put(policies / "policy4", scaling_cur_freq="<unknown>")
    assert thermal_zones(tmp_path) == {"thermal_zone0:cpu-thermal": 48.5}
    assert clocks(tmp_path) == {"policy0": (0.6e9, 1.5e9, 2.4e9)}
