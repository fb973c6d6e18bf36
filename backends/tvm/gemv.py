"""Gives a GPU's matmuls a second kernel, for decoding's few rows.

The number of tokens is dynamic, so dlight takes each for a large matmul. For one token, its tiles then keep a
few dozen blocks of threads busy, with rows that are nearly all padding. Here, threads share each sum instead.
"""

import math
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.s_tir.dlight.gpu.matmul import auto_inline_consumer_chain, auto_inline_producers

from qplan.backends.tvm.portable import PRODUCT

_MATMUL = "matmul"  # TVM's name for the sum of a product of two activations
_MOST_ROWS = 16  # each reads the matrix again, mostly from the L2 cache
_WARP, _WARPS = 32, 8
_MOST_COLUMNS = 65_535 * _WARPS  # CUDA's limit on a grid's second axis
_RUN = 8  # weights that a thread takes at once: a word of int4, or 16 bytes of fp16
_VECTOR_BITS = 128


@dataclass(frozen=True)
class GemvOr:
    """A rule for dlight. Each call takes the GEMV, or for more rows the kernel of the rule `tiled`."""

    tiled: Any

    def apply(self, function: Any, target: Any, tunable: bool) -> Any:
        if (many := self.tiled.apply(function, target, tunable)) is None:
            return None
        few = s_tir.Schedule(function)
        try:
            rows = _schedule(few)
        except s_tir.ScheduleError:  # something is fused into it that only tiles can take
            return many
        if rows is None:
            return many
        if isinstance(rows, tirx.IntImm):
            return few if rows.value <= _MOST_ROWS else many
        # The host chooses. Unless it is told so, TVM refuses the barriers within either kernel.
        is_few = tirx.op.tvm_thread_invariant(rows <= _MOST_ROWS)
        choice = tirx.IfThenElse(is_few, few.mod["main"].body, many.mod["main"].body)
        root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", choice))
        both = tvm.IRModule({"main": function.with_body(root)})
        return s_tir.Schedule(tirx.transform.ConvertSSA()(both))  # their epilogues bind the same variables


def _schedule(schedule: Any) -> Any | None:
    """Returns the number of rows that meet one matrix, or None if this is no matmul that would gain."""
    for block in schedule.get_child_blocks(schedule.get_sblock("root")):
        name, sizes = (found := schedule.get(block)).name_hint, [x.dom.extent for x in found.iter_vars]
        if name not in (PRODUCT, _MATMUL) or len(sizes) < 2:
            continue
        *rows, columns, depth = sizes
        if not isinstance(columns, tirx.IntImm) or columns.value > _MOST_COLUMNS:
            continue
        if name == PRODUCT and depth.value % _RUN == 0:
            _schedule_linear(schedule, block)
            return math.prod(rows, start=tirx.const(1, "int64"))
        if name == _MATMUL and rows and not isinstance(depth, tirx.IntImm):
            _schedule_values(schedule, block)
            return rows[-1]
    return None


def _schedule_linear(schedule: Any, product: Any) -> None:
    """A warp for each result, whose threads read runs of a row of weights."""
    sums, row, column, k = _loops(schedule, product)
    columns, warp = schedule.split(column, [None, _WARPS])
    runs, run = schedule.split(k, [None, _RUN])
    step, lane = schedule.split(runs, [None, _WARP])
    schedule.reorder(lane, step)
    _bind(schedule, row, columns, warp, lane)
    schedule.unroll(run)
    for index in range(len(schedule.get(product).reads)):
        fetch = schedule.cache_read(product, index, "local")
        schedule.compute_at(fetch, step, preserve_unit_loops=True)
        last, bits = schedule.get_loops(fetch)[-1], schedule.get(fetch).reads[0].source.dtype.bits
        if (lanes := math.gcd(schedule.get(last).extent.value, _VECTOR_BITS // bits)) > 1:
            vectors, vector = schedule.split(last, [None, lanes])
            schedule.unroll(vectors)
            schedule.vectorize(vector)
    schedule.reverse_compute_at(sums, warp, preserve_unit_loops=True)
    auto_inline_consumer_chain(schedule, sums)


def _schedule_values(schedule: Any, product: Any) -> None:
    """Attention's sum over the context. A warp reads across a value, and the warps share the tokens."""
    sums, row, column, k = _loops(schedule, product)
    columns, lane = schedule.split(column, [None, _WARP])
    step, warp = schedule.split(k, [None, _WARP])
    schedule.reorder(warp, step)
    _bind(schedule, row, columns, warp, lane)
    schedule.reverse_compute_at(sums, lane, preserve_unit_loops=True)
    auto_inline_consumer_chain(schedule, sums)


def _loops(schedule: Any, product: Any) -> tuple[Any, Any, Any, Any]:
    """The block that stores the sums, and the product's loops over rows, columns and depth."""
    auto_inline_producers(schedule, product)
    sums = schedule.cache_write(product, 0, "local")
    *rows, column, k = schedule.get_loops(product)
    return sums, schedule.fuse(*rows) if rows else schedule.add_unit_loop(column), column, k


def _bind(schedule: Any, *loops: Any) -> None:
    """The rows go first, so that blocks which read the same part of the matrix start together."""
    for loop, axis in zip(loops, ("blockIdx.x", "blockIdx.y", "threadIdx.y", "threadIdx.x"), strict=True):
        schedule.bind(loop, axis)
