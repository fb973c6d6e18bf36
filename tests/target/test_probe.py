import itertools
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest

from qplan.runtime.telemetry.sysfs import SensorError
from qplan.target import contention, load_target, machine, probe_yaml, system


def test_a_real_probe_describes_the_default_target(tmp_path):
    path = tmp_path / "edge.yaml"
    path.write_text(probe_yaml())
    probed, default = load_target(path).devices["cpu"], load_target(None).devices["cpu"]
    assert 1e8 < probed.peak_flops["fp32"] < 1e15 and 1e8 < probed.bandwidth_bytes_s < 1e13
    assert all(0.05 < flops / probed.peak_flops["fp32"] < 20 for flops in probed.peak_flops.values())
    assert "inner loop" in path.read_text()
    assert probed.peak_flops == pytest.approx(default.peak_flops)
    assert (probed.memory_bytes, probed.tdp_w) == (default.memory_bytes, default.tdp_w)


def test_only_a_probe_measures_again(measurements):
    first = load_target(None)
    assert load_target(None) == first and len(measurements) == 1
    assert "404 GFLOP/s" in probe_yaml()
    assert load_target(None).devices["cpu"].peak_flops["fp32"] == 404e9


def test_a_damaged_cache_is_measured_again(measurements, tmp_path):
    first = load_target(None).devices["cpu"]
    next((tmp_path / "cache/qplan").iterdir()).write_text("[0, 1")
    assert replace(load_target(None).devices["cpu"], peak_flops=first.peak_flops) == first
    assert len(measurements) == 2


def test_a_cache_that_cannot_be_written_is_noted(measurements, tmp_path):
    (tmp_path / "cache").touch()
    assert "plans may vary" in load_target(None).notes[0]


def test_each_precision_has_its_measured_rate_or_else_its_instruction_sets(load, monkeypatch):
    target = load("devices: {cpu: {}, low: {arch: x86-64-v3}}")
    assert list(target.devices["cpu"].peak_flops.values()) == [400e9, 800e9, 1200e9, 2000e9]
    assert list(target.devices["low"].peak_flops.values()) == [400e9, 600e9, 600e9, 1200e9]
    assert [note[:11] for note in target.notes if "instruction set" in note] == ["devices.low"]

    monkeypatch.setattr(machine, "_measure_peaks", lambda _: {})
    assert "int4: 1212 GFLOP/s          # assumed" in probe_yaml()
    assert "its instruction set, x86-64-v3" in load_target(None).notes[-1]


@pytest.mark.parametrize(
    ("keys", "rates"),
    [
        ("peak_flops: 1 TFLOP/s, arch: aarch64-v8.2-dotprod", [1, 2, 4, 4]),
        ("peak_flops: 1 TFLOP/s, arch: x86-64-v4-amx", [1, 3, 6, 6]),
        ("peak_flops: 1 TFLOP/s, arch: aarch64", [1, 1, 1, 1]),
        ("peak_flops: 1 TFLOP/s, arch: x86-64-v3-vnni, kind: igpu", [1, 1, 1, 1]),
        ("peak_flops: {fp32: 1 TFLOP/s, int8: 1 TOPS}, arch: x86-64-v3-vnni", [1, 1]),
        ("preset: intel-n100", [0.128, 0.256, 0.512, 0.512]),
    ],
)
def test_one_stated_rate_is_fp32s_on_a_cpu_with_a_known_instruction_set(load, keys, rates):
    target = load(f"devices: {{a: {{{keys}, bandwidth: 9 GB/s, memory: 4 GB}}}}")
    assert [flops / 1e12 for flops in target.devices["a"].peak_flops.values()] == pytest.approx(rates)
    assert any("instruction set" in note for note in target.notes) == (len(set(rates)) > 1)


@pytest.mark.parametrize("looks", [[True] * 6, [False, True]], ids=["before", "meanwhile"])
def test_a_busy_probe_is_used_once_and_never_kept(load, monkeypatch, tmp_path, looks):
    answers = itertools.cycle(looks)
    monkeypatch.setattr(contention.ContentionWatch, "was_busy", lambda _: next(answers))
    target = load_target(None)
    assert target.machine.busy and "was busy" in target.notes[0]
    text = probe_yaml()
    assert "was busy" in text and not (tmp_path / "cache").exists()

    answers = itertools.repeat(False)
    later = load(text)
    assert later.devices["cpu"].probed and not later.machine.busy
    assert later.machine.rates.flops > target.machine.rates.flops

    answers = itertools.cycle(looks)
    probe_yaml()
    assert load_target(None).machine == later.machine


V1 = {
    "memory/job/memory.limit_in_bytes": "1048576",
    "cpu,cpuacct/cpu.cfs_quota_us": "50000",
    "cpu,cpuacct/cpu.cfs_period_us": "100000",
}
V2 = {"job/task/memory.max": "max", "job/memory.max": "1048576", "job/cpu.max": "50000 100000"}


@pytest.mark.parametrize(("groups", "files"), [("4:memory:/job\n2:cpu,cpuacct:/", V1), ("0::/job/task", V2)])
def test_cgroup_limits_bind(tmp_path, groups, files):
    contents = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (system.usable_memory_bytes(tmp_path), system.usable_cpus(tmp_path)) == (2**20, 1)


def test_an_nvidia_gpu_is_described_in_comments_that_load_once_uncommented(
    measurements, tmp_path, monkeypatch
):
    def index_in_nvml(cuda):
        if cuda:
            raise SensorError("no such GPU")
        return 1

    answers = {
        "HandleByIndex": lambda index: index,
        "Name": {1: "GeForce RTX 3090"}.get,
        "NumGpuCores": lambda _: 10496,
        "MemoryBusWidth": lambda _: 384,
        "MaxClockInfo": lambda _, clock: {pynvml.NVML_CLOCK_SM: 1695, pynvml.NVML_CLOCK_MEM: 9751}[clock],
        "MemoryInfo": lambda _: SimpleNamespace(total=24 * 2**30),
        "EnforcedPowerLimit": lambda _: 350_000,
    }
    monkeypatch.setattr("qplan.runtime.telemetry.nvml.index_in_nvml", index_in_nvml)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", answer)
    (path := tmp_path / "edge.yaml").write_text(text := probe_yaml())
    assert list(load_target(path).devices) == ["cpu"] and "GeForce RTX 3090" in text
    path.write_text(text.replace("\n  # ", "\n  "))
    gpu = load_target(path).devices["gpu0"]
    assert (gpu.peak_flops["fp32"], gpu.bandwidth_bytes_s) == pytest.approx(
        (35.6e12, 936e9)
    )  # its data sheet's
    assert (gpu.memory_bytes, gpu.tdp_w, gpu.sensor) == (24 * 2**30, 350, "nvml:1")

    def unsupported(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(pynvml, "nvmlDeviceGetNumGpuCores", unsupported)
    assert "GPU 0 does not tell its figures" in probe_yaml()
