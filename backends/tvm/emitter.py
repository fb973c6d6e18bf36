"""Emits a TVM library: kernels written for the CPU's vector width, and generated C that calls them.

A pass takes the stage's inputs, then for a stage with caches the slot of each token and the buffers of each
cache and recurrent state, then the weights. Those stay in their own files, packed, for the engine to map.

A library that this machine cannot run gets a twin that it can: the same kernels over the same weight files,
with the device's integer instructions spelt out. The twin is what `compile` verifies. A library whose level
is a guess gets a twin for any CPU of its architecture.
"""

import contextlib
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from qplan.backends.common import toolchain
from qplan.backends.tvm import CPU, cuda, externals, linking, matrices
from qplan.backends.tvm.executor import sequence, source
from qplan.backends.tvm.executor.loops import announce_lengths
from qplan.backends.tvm.function import Stored
from qplan.backends.tvm.isa import Isa, builds_for, isa_for
from qplan.backends.tvm.kernels.memory import cache_buffers
from qplan.backends.tvm.lowering import lower
from qplan.backends.tvm.ordering import order_sizes
from qplan.backends.tvm.overhead import reshape_in_place
from qplan.backends.tvm.schedule import assign_single_terms, schedule_by_rule
from qplan.backends.tvm.sorting import own_top_k
from qplan.data.stage import Artifact, StageGraph, StandIn
from qplan.data.target import Device
from qplan.errors import QplanError, first_line
from qplan.runtime.format.stage_abi import ABI

# A GPU's library is tied to the version of the virtual machine that it was built for.
_REQUIREMENTS = (
    f"apache-tvm=={tvm.__version__}",
    f"apache-tvm-ffi~={tvm_ffi.__version__}",
    "nvidia-cuda-runtime~=13.0",  # TVM links it, and a driver does not bring it
)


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
    tiled = matrices.uses_amx(stage)
    shuffles = any(weight.format.levels for weight in stage.quantised.values())
    libraries, builds = [], builds_for(device, tiled, shuffles)
    stored: Stored = {}
    for isa in builds:
        name = f"{stage.name}.twin" if isa.emulated else stage.name
        module, weights = lower(stage, isa, folder, stored)
        library, program = _native_library(module, isa, folder, name, stage.in_group)
        libraries.append(library)
    caches = [cache_buffers(cache, stage, isa) for cache in stage.caches]
    options = {"libraries": libraries, "weights": weights, "caches": caches, "dtypes": program.dtypes}
    twin = StandIn("twin", CPU, {"twin": True}, builds[-1].cpu) if not builds[0].runs_here else None
    return Artifact(libraries[0]["file"], (), options, twin, builds[0].name, _tools())


def _emit_for_cuda(stage: StageGraph, device: Device, folder: Path) -> Artifact:
    """The twin is the same Relax module over the same weight files, scheduled for this CPU."""
    isa, host = isa_for(device).without_amx(), builds_for(device)[-1]
    module, weights = lower(stage, isa, folder, {}, gpu=True)
    if stage.max_context:  # a token's time goes on launching kernels, and a renamed tensor ends a fusion
        module = relax.transform.CanonicalizeBindings()(module)
    executable, kernels = cuda.build(module, device, isa)
    libraries, twin = [_machine_library(executable, isa, folder, stage.name)], None
    for suffix, code in kernels.items():
        (folder / libraries[0]["file"]).with_suffix(suffix).write_bytes(code)
    if not cuda.runs_here(device, isa):
        libraries.append(_machine_library(_machine_twin(module, host), host, folder, f"{stage.name}.twin"))
        twin = StandIn("twin", CPU, ran_on=host.cpu)
    options = {"engine": "cuda", "gpu": cuda.index_of(device), "libraries": libraries, "weights": weights}
    built_for = f"cuda {cuda.target_of(device).attrs['arch']}"
    return Artifact(libraries[0]["file"], _REQUIREMENTS, options, twin, built_for, _tools())


def _machine_library(executable: Any, isa: Isa, folder: Path, name: str) -> dict[str, Any]:
    """For TVM's virtual machine."""
    return _described(linking.link_executable(executable, folder, name), isa)


def _native_library(
    module: Any, isa: Isa, folder: Path, name: str, in_group: bool = False
) -> tuple[dict[str, Any], sequence.CallSequence]:
    """The kernels, the generated C that calls them, and the thread pool, in one file."""
    target = tvm.target.Target(isa.target)
    module = _lower_for_cpu(module, isa)
    externals.check(module, sequence.PROVIDED)
    program = sequence.read(module)
    kernels = {
        symbol: announce_lengths(module[each]).with_attr("global_symbol", symbol)
        for each, symbol in program.kernels.items()
    }
    with kernel_options(check_arguments=False):
        built = tvm.tirx.build(tvm.IRModule(kernels), target) if kernels else None
    file = linking.link_stage(source.write(program), built, isa.machine, folder, name, in_group)
    return _described(file, isa) | {"abi": ABI}, program


def _machine_twin(module: Any, isa: Isa) -> Any:
    """A GPU's stage for this CPU, on the virtual machine that the GPU's engine drives."""
    target = tvm.target.Target(isa.target)
    with target:
        finalize = relax.backend.cpu_generic.pipeline.finalize_passes(target)
        module = tvm.transform.Sequential([*finalize, order_sizes()])(_lower_for_cpu(module, isa))
    externals.check(module)
    with kernel_options(check_arguments=True):
        return relax.build(linking.with_code(module, target), target, relax_pipeline=None)


def _described(file: str, isa: Isa) -> dict[str, Any]:
    return {"file": file, "machine": isa.machine, "cpu_flags": list(isa.flags)}


def _tools() -> dict[str, str]:
    return {"apache-tvm": str(tvm.__version__), **toolchain.tools()}


def _lower_for_cpu(module: Any, isa: Isa) -> Any:
    """To scheduled kernels, and a `main` that allocates their results and calls them."""
    generic = relax.backend.cpu_generic.pipeline
    with tvm.target.Target(isa.target) as target, _naming_the_operator():
        return tvm.transform.Sequential(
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
            ]
        )(module)


@contextlib.contextmanager
def _naming_the_operator() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Only the name of the function that was defining an operator says which one failed.
        frames = traceback.extract_tb(error.__traceback__)
        if not (names := [frame.name for frame in frames if "legalize_ops" in frame.filename]):
            raise
        raise QplanError(
            f"TVM cannot compile the operator {names[0].strip('_')} for these sizes ({first_line(error)});"
            " give each axis one size with --input, or put its layer on an onnx or openvino device"
        ) from error


def kernel_options(check_arguments: bool) -> Any:
    """Merging buffers would push the register tiles into memory, and LLVM finds common subexpressions itself.

    The kernels size their own buffers, so compacting them changes nothing, at a third of the time.
    A small kernel's checks of its arguments take as long to compile as the rest of it.
    """
    return tvm.transform.PassContext(
        config={
            "tirx.disable_storage_rewrite": True,
            "tirx.disable_cse_tir": True,
            "tirx.disable_assert": not check_arguments,
        },
        disabled_pass=["s_tir.CompactBufferAllocation"],
    )
