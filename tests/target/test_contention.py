import os
import subprocess
import sys

import pytest

from qplan.errors import QplanError
from qplan.target import contention, system
from qplan.target.contention import CpuUsage


@pytest.mark.parametrize(
    ("limits", "threads", "share"),
    [
        ([(4, 2.0)], 4, 0.0),  # all of it is this process's
        ([(4, 3.0)], 4, 0.25),
        ([(4, 3.0)], 3, 0.0),  # the other process has the core that is left
        ([(4, 3.5)], 3, 1 / 6),
        ([(64, 40.0)], 2, 0.0),
        ([(64, 40.0), (4, 4.0)], 4, 0.5),  # in a container with a quota
        ([(64, 40.0), (4, 0.0)], 4, 0.0),  # whose use is not counted
        ([], 2, 0.0),
    ],
)
def test_only_cores_that_a_measurement_wants_count(limits, threads, share):
    before = CpuUsage(10.0, 5.0, tuple((cores, 0.0) for cores, _ in limits))
    assert CpuUsage(11.0, 7.0, tuple(limits)).taken_since(before, threads) == pytest.approx(share)


def test_a_process_that_spins_on_this_core_is_noticed(monkeypatch):
    monkeypatch.delenv(contention.VARIABLE, raising=False)
    mask = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(mask)])
    spin = [sys.executable, "-S", "-c", "print(flush=True)\nwhile True: pass"]
    with subprocess.Popen(spin, stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            assert contention.ContentionWatch(1).was_busy()
            monkeypatch.setenv(contention.VARIABLE, "1")
            assert contention.falls_quiet(1)
        finally:
            other.kill()
            os.sched_setaffinity(0, mask)


@pytest.mark.parametrize("text", ["0", "15%", "2", "nan"])
def test_a_bad_share_is_refused(monkeypatch, text):
    monkeypatch.setenv(contention.VARIABLE, text)
    with pytest.raises(QplanError, match=r"QPLAN_BUSY_SHARE.* is not a share"):
        contention.falls_quiet(1)


def test_a_cgroups_use_is_read_with_its_quota(tmp_path):
    group = "sys/fs/cgroup/job"
    files = {"proc/self/cgroup": "0::/job", f"{group}/cpu.max": "150000 100000"}
    for name, text in (files | {f"{group}/cpu.stat": "usage_usec 2500000\nuser_usec 1"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(system.cpu_quotas(tmp_path)) == [(1.5, 2.5)]
