from dataclasses import replace

import pytest

from qplan.target import load_target, probe_yaml, system


def test_a_real_probe_describes_the_default_target(tmp_path):
    path = tmp_path / "edge.yaml"
    path.write_text(probe_yaml())
    probed, default = load_target(path).devices["cpu"], load_target(None).devices["cpu"]
    assert 1e8 < probed.peak_flops["fp32"] < 1e15 and 1e8 < probed.bandwidth_bytes_s < 1e13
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
