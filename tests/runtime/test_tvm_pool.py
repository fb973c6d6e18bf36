import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from qplan.runtime.engines import tvm_library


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
