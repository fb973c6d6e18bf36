"""Emits a TVM library: a Relax function over kernels written for the CPU's vector width.

`main` takes the stage's inputs, then for a stage with caches the slot of each token and the buffers of each
cache, then the weights. The weights stay in their own files, packed, for the engine to map.

A library that this machine cannot run gets a twin that it can: the same kernels over the same weight files,
with the device's integer instructions spelt out. The twin is what `compile` verifies. A library whose level
is a guess gets a twin for any CPU of its architecture.
"""

import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from qplan.backends.tvm import CPU, cuda, externals, linking
from qplan.backends.tvm.function import Stored
from qplan.backends.tvm.isa import Isa, builds_for, isa_for
from qplan.backends.tvm.kernels.memory import cache_buffers
from qplan.backends.tvm.lowering import lower
from qplan.backends.tvm.ordering import order_sizes
from qplan.backends.tvm.overhead import reshape_in_place, reuse_views, trust_caches
from qplan.backends.tvm.schedule import assign_single_terms, schedule_by_rule
from qplan.backends.tvm.sorting import own_top_k
from qplan.data.stage import Artifact, StageGraph, StandIn
from qplan.data.target import Device
from qplan.errors import QplanError, first_line

# A library is tied to the version of the virtual machine that it was built for.
_REQUIREMENTS = (f"apache-tvm=={tvm.__version__}", f"apache-tvm-ffi~={tvm_ffi.__version__}")


def check(device: Device) -> None:
    if not device.on_cpu:
        cuda.check(device)
    isa_for(device)
    linking.check(device)


def with_checks(stage: StageGraph) -> StageGraph:
    return stage


def attends(stage: StageGraph, device: Device) -> bool:
    return device.on_cpu


def emit_graphs(name: str, graphs: Sequence[StageGraph], device: Device, folder: Path) -> list[Artifact]:
    return [emit(graph, device, folder) for graph in graphs]


def emit(stage: StageGraph, device: Device, folder: Path) -> Artifact:
    if not device.on_cpu:
        return _emit_for_cuda(stage, device, folder)
    tiled = any(form.rotated or form.precision == "fp16" for form in stage.quantised.values())
    libraries, builds = [], builds_for(device, tiled)
    stored: Stored = {}
    for isa in builds:
        name = f"{stage.name}.twin" if isa.emulated else stage.name
        module, weights = lower(stage, isa, folder, stored)
        libraries.append(_link(_build(module, isa), isa, folder, name))
    caches = [cache_buffers(cache, stage, isa) for cache in stage.caches]
    options = {"libraries": libraries, "weights": weights, "caches": caches}
    twin = StandIn("twin", CPU, {"twin": True}, builds[-1].cpu) if not builds[0].runs_here else None
    return Artifact(libraries[0]["file"], _REQUIREMENTS, options, twin, builds[0].name, _tools())


def _emit_for_cuda(stage: StageGraph, device: Device, folder: Path) -> Artifact:
    """The twin is the same Relax module over the same weight files, scheduled for this CPU."""
    isa, host = isa_for(device).without_amx(), builds_for(device)[-1]
    module, weights = lower(stage, isa, folder, {}, gpu=True)
    executable, kernels = cuda.build(module, device, isa)
    libraries, twin = [_link(executable, isa, folder, stage.name)], None
    for suffix, code in kernels.items():
        (folder / libraries[0]["file"]).with_suffix(suffix).write_bytes(code)
    if not cuda.runs_here(device, isa):
        libraries.append(_link(_build(module, host), host, folder, f"{stage.name}.twin"))
        twin = StandIn("twin", CPU, ran_on=host.cpu)
    options = {"engine": "cuda", "gpu": cuda.index_of(device), "libraries": libraries, "weights": weights}
    built_for = f"cuda {cuda.target_of(device).attrs['arch']}"
    return Artifact(libraries[0]["file"], _REQUIREMENTS, options, twin, built_for, _tools())


def _link(executable: tvm.runtime.Executable, isa: Isa, folder: Path, name: str) -> dict[str, Any]:
    file = linking.link(executable, folder, name)
    return {"file": file, "machine": isa.machine, "cpu_flags": list(isa.flags)}


def _tools() -> dict[str, str]:
    return {"apache-tvm": str(tvm.__version__), **linking.tools()}


def _build(module: tvm.IRModule, isa: Isa) -> tvm.runtime.Executable:
    try:
        return _compile(module, isa)
    except Exception as error:
        # Only the name of the function that was defining an operator says which one failed.
        frames = traceback.extract_tb(error.__traceback__)
        if not (names := [frame.name for frame in frames if "legalize_ops" in frame.filename]):
            raise
        raise QplanError(
            f"TVM cannot compile the operator {names[0].strip('_')} for these sizes ({first_line(error)});"
            " give each axis one size with --input, or put its layer on an onnx or openvino device"
        ) from error


def _compile(module: tvm.IRModule, isa: Isa) -> tvm.runtime.Executable:
    target = tvm.target.Target(isa.target)
    with target:
        generic = relax.backend.cpu_generic.pipeline
        plan_memory, *finalize = generic.finalize_passes(target)
        module = tvm.transform.Sequential(
            [
                relax.transform.DeadCodeElimination(),
                relax.transform.DecomposeOpsForInference(),
                own_top_k(isa),
                *generic.library_dispatch_passes(target),
                *generic.legalize_passes(target),
                reshape_in_place(),
                *generic.dataflow_lower_passes(target)[1:],
                relax.transform.DeadCodeElimination(),
                assign_single_terms(),
                schedule_by_rule(isa),
                plan_memory,
                reuse_views(),
                *finalize,
                trust_caches(),
                order_sizes(),
            ]
        )(module)
    externals.check(module)
    # Merging buffers would push the register tiles into memory, and LLVM finds common subexpressions itself.
    # The kernels size their own buffers, so compacting them changes nothing, at a third of the time.
    with tvm.transform.PassContext(
        config={"tirx.disable_storage_rewrite": True, "tirx.disable_cse_tir": True},
        disabled_pass=["s_tir.CompactBufferAllocation"],
    ):
        return relax.build(linking.with_code(module, target), target, relax_pipeline=None)
