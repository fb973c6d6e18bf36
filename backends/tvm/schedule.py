"""Schedules the operators that have no kernel of their own: inlined, threaded and vectorised, by rule."""

import contextlib
import math
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.s_tir.dlight import normalize_prim_func, try_inline

from qplan.backends.tvm.arithmetic import is_one
from qplan.backends.tvm.isa import Isa
from qplan.backends.tvm.kernels.builder import SCHEDULED

_WORTH_A_THREAD = 1 << 14  # iterations; waking the pool costs more than fewer take


def assign_single_terms() -> Any:
    """Makes each reduction over one term an assignment, ahead of any schedule.

    dlight takes it for one anyway, and would inline what follows it, such as a bias, into its start too.
    """

    def assign_all(module: Any, _: Any) -> Any:
        for name, function in list(module.functions_items()):
            if isinstance(function, tirx.PrimFunc) and SCHEDULED not in function.attrs:
                body = tvm_ffi.structural_map(function.body, (s_tir.SBlock, _assigned))
                module[name] = function.with_body(body)
        return module

    return tvm.transform.module_pass(assign_all, opt_level=0, name="AssignSingleTerms")


def _assigned(block: Any) -> Any:
    start, steps = block.init, [x for x in block.iter_vars if x.iter_type == tirx.IterVar.CommReduce]
    if not isinstance(start, tirx.BufferStore) or not all(is_one(step.dom.extent) for step in steps):
        return block

    def started(load: Any) -> Any:
        return start.value if load.source.same_as(start.buffer) else load

    body = tvm_ffi.structural_map(block.body, (tvm.ir.TensorLoad, started))
    axes = [tirx.IterVar(x.dom, x.var, tirx.IterVar.DataPar) for x in block.iter_vars]
    return s_tir.SBlock(axes, block.reads, block.writes, block.name_hint, body, annotations=block.annotations)


def schedule_by_rule(isa: Isa) -> Any:
    def schedule_all(module: Any, _: Any) -> Any:
        for name, function in list(module.functions_items()):
            if isinstance(function, tirx.PrimFunc) and SCHEDULED not in function.attrs:
                module[name] = _schedule(function, isa)
        return module

    return tvm.transform.module_pass(schedule_all, opt_level=0, name="ScheduleByRule")


def _schedule(function: Any, isa: Isa) -> Any:
    schedule = s_tir.Schedule(function)
    blocks = normalize_prim_func(schedule)
    if blocks is None:  # not loop nests over tensors: a scan or a sort, which TVM has scheduled itself
        return function.with_body(tvm_ffi.structural_map(function.body, (tirx.AttrStmt, _unscoped)))
    for block in try_inline(schedule, blocks):
        loops = schedule.get_loops(block.block_rv)
        kinds = block.dom_kind()
        if len(loops) == len(kinds):
            _schedule_block(schedule, loops, kinds, isa)
    return schedule.mod["main"]


def _unscoped(statement: Any) -> Any:
    """TVM's scatters hold a pragma that its own code generator warns of."""
    return statement.body if statement.attr_key == "pragma_scope" else statement


def _schedule_block(schedule: Any, loops: list[Any], kinds: str, isa: Isa) -> None:
    spatial = [loop for loop, kind in zip(loops, kinds, strict=True) if kind == "S"]
    reducing = [loop for loop, kind in zip(loops, kinds, strict=True) if kind == "R"]
    if not spatial or len(spatial) + len(reducing) != len(loops):
        return
    extents: list[Any] = [getattr(schedule.get(loop).extent, "value", None) for loop in loops]
    innermost = extents[loops.index(spatial[-1])]
    lanes = math.gcd(innermost, isa.lanes) if innermost else 1
    vector = []
    if lanes > 1:
        spatial[-1], *vector = schedule.split(spatial[-1], [None, lanes])
    schedule.reorder(*spatial, *reducing, *vector)
    # A block that cannot take one of these still computes the same without it.
    with contextlib.suppress(s_tir.ScheduleError):
        if None in extents or math.prod(extents) >= _WORTH_A_THREAD:
            schedule.parallel(schedule.fuse(*spatial[:-1]) if len(spatial) > 1 else spatial[0])
        if vector:
            schedule.vectorize(vector[0])
