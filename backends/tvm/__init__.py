"""Emits a TVM library: a Relax function over kernels written for the CPU's vector width.

`main` takes the stage's inputs, then for a stage with caches the slot of each token and a key and a value
buffer for each cache, then the weights. The weights stay in their own files, packed, for the engine to map.
"""

import os
import shutil
from pathlib import Path

import tvm
import tvm_ffi
from tvm import relax

from qplan.backends.tvm.isa import isa_for
from qplan.backends.tvm.kernels.attention import cache_shapes
from qplan.backends.tvm.lowering import lower
from qplan.backends.tvm.schedule import schedule_by_rule
from qplan.data.stage import Artifact, StageGraph
from qplan.data.target import Device
from qplan.errors import QplanError


def check(device: Device) -> None:
    if device.runs_on != "llvm":
        raise QplanError(
            f"{device.place}: the tvm back end builds for CPUs, not {device.runs_on}; choose onnx or openvino"
        )
    isa_for(device)
    if _linker() is None:
        raise QplanError(
            f"{device.place}: TVM needs a C compiler to link its library; install gcc (apt install gcc)"
        )


def emit(stage: StageGraph, device: Device, folder: Path) -> Artifact:
    isa = isa_for(device)
    module, weights = lower(stage, isa, folder)
    target = tvm.target.Target({"kind": "llvm", "mcpu": isa.cpu})
    with target:
        generic = relax.backend.cpu_generic.pipeline
        module = tvm.transform.Sequential(
            [
                relax.transform.DeadCodeElimination(),
                relax.transform.DecomposeOpsForInference(),
                *generic.library_dispatch_passes(target),
                *generic.legalize_passes(target),
                *generic.dataflow_lower_passes(target),
                relax.transform.DeadCodeElimination(),
                schedule_by_rule(isa),
                *generic.finalize_passes(target),
            ]
        )(module)
    # Merging buffers would push the register tiles into memory, and LLVM finds common subexpressions itself.
    with tvm.transform.PassContext(
        config={"tirx.disable_storage_rewrite": True, "tirx.disable_cse_tir": True}
    ):
        library = relax.build(module, target, relax_pipeline=None)
    library.export_library(str(folder / f"{stage.name}.so"), cc=_linker())
    options = {
        "machine": isa.machine,
        "cpu_flags": list(isa.flags),
        "weights": weights,
        "cache_shapes": [cache_shapes(cache, stage.max_context, isa) for cache in stage.caches],
    }
    # A library is tied to the version of the virtual machine that it was built for.
    requirements = (f"apache-tvm=={tvm.__version__}", f"apache-tvm-ffi~={tvm_ffi.__version__}")
    return Artifact(f"{stage.name}.so", requirements, options)


def _linker() -> str | None:
    return next(filter(None, map(shutil.which, (os.environ.get("CC", "gcc"), "clang", "cc"))), None)
