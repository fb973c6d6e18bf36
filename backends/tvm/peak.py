"""Measures how fast this CPU multiplies at each precision, for the probe.

It times the register tile of TVM's matmul kernels on operands that stay in the L1 cache, with the instruction
that each precision uses. The code is compiled in memory, so no linker is needed.
"""

import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numpy as np
import tvm

from qplan.backends.tvm.isa import Isa, host_isa
from qplan.backends.tvm.kernels.builder import Buffer, Kernel
from qplan.backends.tvm.kernels.dots import Dot, dot_for, pair_dot

_DEPTH = 64  # steps over one panel, which is at most 8 KiB
_REPEATS = 2048  # a call then takes about a millisecond
_ROUNDS = 25


def peak_flops(threads: int) -> dict[str, tuple[float, float]]:
    """By precision, on all `threads` at once and on one. Empty on a CPU that has no kernels.

    It counts the threads' CPU time, so other processes matter little.
    """
    if (isa := host_isa()) is None:
        return {}
    isa = isa.without_amx()
    dots = {"fp32": None, "fp16": pair_dot(isa), "int8": dot_for(isa, "int8"), "int4": dot_for(isa, "int4")}
    calls = {dot: _compiled(isa, dot) for dot in dict.fromkeys(dots.values())}

    def one_thread(together: threading.Barrier) -> dict[Dot | None, float]:
        seconds: dict[Dot | None, list[float]] = {dot: [] for dot in calls}
        together.wait()
        for dot, call in [*calls.items()] * _ROUNDS:
            start = time.thread_time()
            call()
            seconds[dot].append(time.thread_time() - start)
        # Not the fastest: where two threads share a core, that one ran alone.
        flops = 2 * _REPEATS * _DEPTH * isa.tile_rows * isa.panel
        return {dot: flops * (dot.depth if dot else 1) / median(own) for dot, own in seconds.items()}

    with ThreadPoolExecutor(threads) as pool:
        every = list(pool.map(one_thread, [threading.Barrier(threads)] * threads))
    one = one_thread(threading.Barrier(1))
    return {name: (sum(each[dot] for each in every), one[dot]) for name, dot in dots.items()}


def _compiled(isa: Isa, dot: Dot | None) -> Callable[[], None]:
    """With no `dot`, it multiplies floats."""
    rows, vectors, lanes = isa.tile_rows, isa.tile_vectors, isa.lanes
    dtype, sizes = "int32" if dot else "float32", (_DEPTH * rows, _DEPTH * isa.panel, rows * isa.panel)

    def write(kernel: Kernel, inputs: Buffer, weights: Buffer, results: Buffer) -> None:
        sums = kernel.tile(
            rows,
            vectors,
            [_REPEATS, _DEPTH],
            lambda row, _, step: inputs.load(step * rows + row),
            lambda _, step: [weights.load(step * isa.panel + i * lanes, lanes) for i in range(vectors)],
            add=dot.add if dot else None,
        )
        for offset in range(0, sizes[-1], lanes):
            results.store(offset, sums.load(offset, lanes))

    function = Kernel.build(isa, [(dtype, (size,)) for size in sizes], write)
    module = tvm.IRModule({"tile": function.with_attr("global_symbol", "tile")})
    # As for a stage: merging buffers would push the tile into memory.
    with tvm.transform.PassContext(config={"tirx.disable_storage_rewrite": True}):
        built = tvm.tirx.build(module, tvm.target.Target(isa.target))
    arrays = [tvm.runtime.tensor(np.ones(size, dtype)) for size in sizes]
    return functools.partial(built["tile"], *arrays)
