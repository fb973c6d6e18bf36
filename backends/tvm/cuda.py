"""Builds a stateless stage for an NVIDIA GPU, with dlight's schedules.

The library holds the kernels as CUDA source, since that is all that TVM emits without a driver. nvcc turns
that source into PTX and machine code here, and the engine hands TVM one of those when it asks for a compiler.
"""

import json
import math
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm import relax
from tvm.relax import dpl
from tvm.relax.backend.gpu_generic import gpu_3d_axis_1_cumsum
from tvm.s_tir import dlight

from qplan.backends.tvm import externals, linking
from qplan.backends.tvm.gemv import GemvOr
from qplan.backends.tvm.isa import Isa
from qplan.backends.tvm.ordering import order_sizes
from qplan.backends.tvm.overhead import reshape_in_place
from qplan.backends.tvm.schedule import assign_single_terms
from qplan.data.target import Device
from qplan.errors import QplanError, first_line

_OLDEST = "sm_75"  # that CUDA 13, which TVM's wheel links, knows. A driver compiles PTX for any later GPU
_LIMITS = {"max_shared_memory_per_block": 48 * 1024}  # every GPU has that, and dlight warns if none is stated


@dataclass(frozen=True)
class _Declining:
    """Leaves a kernel to the next rule where dlight's own would raise, as on a mean of every element."""

    rule: Any

    def apply(self, *arguments: Any) -> Any:
        try:
            return self.rule.apply(*arguments)
        except Exception:  # it has exception types of its own
            return None


_SCHEDULES = (
    GemvOr(_Declining(dlight.gpu.Matmul())),
    *map(_Declining, (dlight.gpu.GEMV(), dlight.gpu.Reduction(), dlight.gpu.GeneralReduction())),
    dlight.gpu.Fallback(),
)


def target_of(device: Device) -> Any:
    """`runs_on` is `cuda`, `cuda:1` for a second GPU, or any TVM tag or JSON for a CUDA target."""
    name = device.runs_on
    try:
        plain = re.fullmatch(r"cuda(:[0-9]{1,3})?", name)
        given = json.loads(name) if name.startswith("{") else name
        given = {"kind": "cuda", "arch": _OLDEST} if plain else given
        if isinstance(given, dict) and given.get("kind") == "cuda":
            given = _LIMITS | given
        target = tvm.target.Target(given)
    except Exception as error:  # it has exception types of its own
        raise QplanError(
            f"{device.place}: TVM has no target {name} ({first_line(error)});"
            " set runs_on to llvm, cuda, or a tag such as nvidia/geforce-rtx-3090"
        ) from error
    if target.kind.name != "cuda":
        raise QplanError(
            f"{device.place}: TVM's wheel has a runtime for llvm and cuda only, so nothing could run {name};"
            " use one of those (`arch` names a CPU), or the openvino or onnx back end"
        )
    return target


def check(device: Device) -> None:
    arch = str(target_of(device).attrs["arch"])
    if shutil.which("nvcc") is None:
        raise QplanError(
            f"{device.place}: TVM needs nvcc to build for CUDA; install the CUDA toolkit, or use backend onnx"
        )
    known = subprocess.run(["nvcc", "--list-gpu-code"], capture_output=True, text=True).stdout.split()
    if arch.rstrip("af") not in known:
        raise QplanError(
            f"{device.place}: this nvcc builds for {', '.join(known)}, not {arch}; use backend onnx"
        )


def runs_here(device: Device, isa: Isa) -> bool:
    return isa.runs_here and bool(tvm.cuda(index_of(device)).exist)


def index_of(device: Device) -> int:
    return int(device.runs_on[5:]) if device.runs_on.startswith("cuda:") else 0


def build(module: Any, device: Device, isa: Isa) -> tuple[Any, dict[str, bytes]]:
    """The executable, and its kernels by the suffix of their file."""
    target = target_of(device).with_host(tvm.target.Target(isa.target))
    os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"  # source, even where this machine has a driver
    stock = relax.backend.cuda.pipeline
    with target:
        module = tvm.transform.Sequential(
            [
                relax.transform.DeadCodeElimination(),
                relax.transform.DecomposeOpsForInference(),
                tvm.transform.module_pass(_scan_serially, opt_level=0),
                *stock.library_dispatch_passes(target),
                *stock.legalize_passes(target)[:-1],  # the last one schedules
                assign_single_terms(),
                dlight.ApplyDefaultSchedule(*_SCHEDULES),
                reshape_in_place(),
                *stock.dataflow_lower_passes(target)[1:],
                *stock.finalize_passes(target),
                order_sizes(),
            ]
        )(module)
        externals.check(module)
        executable = relax.build(linking.with_code(module, target.host), target, relax_pipeline=None)
    sources = [part.inspect_source("cuda") for part in _imported(executable.mod) if part.kind == "cuda"]
    return executable, _compiled("".join(sources), str(target.attrs["arch"]))


def _scan_serially(module: Any, _: Any) -> Any:
    """A thread for each cumulative sum.

    Of TVM's parallel kernels, one fails on a dynamic axis, and the other counts on a warp's lockstep.
    """
    blocks = relax.BlockBuilder(module)

    def serial(call: Any, _: Any) -> Any:
        (x,), dims, dtype = call.args, list(call.ty.shape), str(call.ty.dtype)
        if call.attrs.axis is None or call.attrs.exclusive:
            return call
        axis = int(call.attrs.axis) % len(dims)
        shape = [math.prod(dims[:axis]), dims[axis], math.prod(dims[axis + 1 :])]
        kernel = blocks.add_func(gpu_3d_axis_1_cumsum(in_dtype=str(x.ty.dtype), out_dtype=dtype), "scan")
        sums = relax.call_tir(kernel, relax.op.reshape(x, shape), relax.TensorType(shape, dtype))
        return relax.op.reshape(sums, dims)

    main = dpl.rewrite_call(dpl.is_op("relax.cumsum")(dpl.wildcard()), serial, module["main"])
    blocks.update_func(module.get_global_var("main"), main)
    return blocks.get()


def _imported(module: Any) -> list[Any]:
    return [module, *(found for part in module.imports for found in _imported(part))]


def _compiled(source: str, arch: str) -> dict[str, bytes]:
    """Not through TVM, which would add fast math."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "kernels.cu").write_text(source, encoding="utf-8")
        for form, given in (("--ptx", "kernels.cu"), ("--cubin", "kernels.ptx")):
            command = ["nvcc", form, "-O3", f"-arch={arch}", given]
            done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
            if done.returncode:
                problem = next((x for x in done.stderr.splitlines() if "error" in x), done.stderr[-200:])
                raise QplanError(f"nvcc rejects TVM's kernels ({problem}); use backend onnx")
        return {suffix: Path(scratch, f"kernels{suffix}").read_bytes() for suffix in (".ptx", ".cubin")}
