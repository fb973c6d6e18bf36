import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from qplan.runtime import Bundle
from qplan.runtime.engines import tvm_library
from qplan.runtime.engines.starvation import CpuTimes, Starvation, others_are_running


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")
def test_the_pool_leaves_a_core_to_its_caller_and_the_caller_keeps_them_all():
    def tasks():
        return {int(task.name) for task in Path("/proc/self/task").iterdir()}

    def start():
        before, sizes = tasks(), []
        for threads in (2, 1, 2):
            tvm_library._size_pool(threads)
            sizes.append(tvm_library.load_runtime().get_global_func("runtime.NumThreads")())
        return sizes, os.sched_getaffinity(0), {frozenset(os.sched_getaffinity(t)) for t in tasks() - before}

    cores = os.sched_getaffinity(0)
    tvm_library.load_runtime()
    with ThreadPoolExecutor(1) as fresh:
        assert fresh.submit(start).result() == ([2, 1, 2], cores, {frozenset(cores - {min(cores)})})


@pytest.mark.parametrize(
    ("cpu_s", "switches", "threads"),
    [(0.03, 200, 1), (0.5, 200, 4), (0.03, 2, 4)],
    ids=["starved", "sharing fairly", "waiting for a disk"],
)
def test_only_a_starved_run_leaves_one_thread_and_only_for_a_while(cpu_s, switches, threads):
    starvation = Starvation(lambda: True)
    starvation.note(CpuTimes(100.0, 5.0, 7), CpuTimes(101.0, 5.0 + cpu_s, 7 + switches))
    assert [starvation.threads(4, CpuTimes(at, 0, 0)) for at in (101.0, 120.0, 122.0)] == [
        threads,
        threads,
        4,
    ]


def test_every_thread_is_back_once_the_machine_stays_calm():
    starvation = Starvation(iter([False, False, False, True, False, False, False, False]).__next__)
    starvation.note(CpuTimes(100.0, 5.0, 7), CpuTimes(103.0, 5.0, 99))
    assert [starvation.threads(4, CpuTimes(104.0, 0, 0)) for _ in range(10)] == [1] * 7 + [4] * 3


@pytest.mark.parametrize(
    ("text", "busy"), [("3.1 2.0 1.0 1/90 7", False), ("0 0 0 12/90 7", True), ("", True)]
)
def test_calm_is_this_thread_alone_right_now(text, busy, monkeypatch):
    monkeypatch.setattr("pathlib.Path.read_text", lambda _: text)
    assert others_are_running() == busy


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")
def test_a_starved_engine_gives_the_same_bits_on_one_thread(decoder_bundle, monkeypatch):
    bundle, starvation = Bundle(decoder_bundle("gpt2", "tvm")), Starvation(lambda: True)
    monkeypatch.setattr(tvm_library, "_starvation", starvation)
    several = bundle.generate([3, 4, 5], max_new_tokens=4, keep_logits=True).logits
    now = CpuTimes.now()
    starvation.note(now._replace(wall_s=now.wall_s - 9, switches=now.switches - 99), now)
    assert (bundle.generate([3, 4, 5], max_new_tokens=4, keep_logits=True).logits == several).all()
    assert tvm_library._pool.threads == 1
