"""The precisions that an engine holds in memory on a device, which may be wider than those asked for."""

import platform
from dataclasses import dataclass

from qplan.data.target import Device, Precision, Workload
from qplan.data.weights import QUANT_RANGE
from qplan.errors import QplanError

SOFT_CAP_NEEDS_FP32 = (
    "OpenVINO holds the cache of attention with a soft cap at fp32; for a narrower one, use the tvm back end,"
    " or onnx for fp16"
)
_ENGINES = {"onnx": "ONNX Runtime", "openvino": "OpenVINO"}
_CPUS = ("CPU", "CPUExecutionProvider", "llvm")
_CUDA = "CUDAExecutionProvider"
_WIDENS = "so it widens them on loading and only the files shrink"


@dataclass(frozen=True)
class EffectivePrecisions:
    weights: Precision
    cache: Precision
    notes: tuple[str, ...] = ()  # what the engine lacks, and the alternative
    arithmetic: Precision = "fp32"  # or fp16
    rotates: bool = False  # the integer weights that can be


def held(
    device: Device, workload: Workload, soft_cap: bool = False, convolutions: bool = False
) -> EffectivePrecisions:
    """Raises if the workload states a cache that the engine cannot hold.

    `soft_cap`: the model's attention has one. `convolutions`: they hold most of its weights.
    """
    arithmetic, arithmetic_lack = _arithmetic(device, workload)
    weights, weights_lack = _weights(device, workload, convolutions, arithmetic)
    cache, cache_lack = _cache(device, workload, soft_cap)
    lacks = filter(None, (weights_lack, cache_lack, arithmetic_lack))
    rotated = rotates(device) and weights in QUANT_RANGE
    return EffectivePrecisions(
        weights, cache, tuple(f"{device.name}: {lack}" for lack in lacks), arithmetic, rotated
    )


def rotates(device: Device) -> bool:
    """Whether its kernels are quicker with rotated weights."""
    return device.runs_on == "llvm"


def _arithmetic(device: Device, workload: Workload) -> tuple[Precision, str | None]:
    """A GPU computes in fp16 only beside narrow weights. An NPU has no choice."""
    if device.runs_on in _CPUS:
        return "fp32", None
    if device.backend == "tvm":
        lack = (
            "TVM computes in fp32 there, and peak_flops has no such figure, so times are too short; state it"
        )
        return "fp32", None if "fp32" in device.peak_flops else lack
    if device.kind == "npu" or device.runs_on.startswith("NPU"):
        lack = "an NPU computes in fp16 anyway; --weights fp16 halves the files and loses no more"
        return "fp16", lack if workload.weights == "fp32" else None
    return "fp32" if workload.weights == "fp32" or workload.activations == "int8" else "fp16", None


def _weights(
    device: Device, workload: Workload, convolutions: bool, arithmetic: Precision
) -> tuple[Precision, str | None]:
    on_arm = device.runs_on == "CPU" and (device.arch or platform.machine()).startswith("aarch64")
    if workload.activations == "int8" and on_arm:  # seen with OpenVINO 2026.5, under qemu-user
        raise QplanError(
            f"{device.place}: OpenVINO's kernels for Arm give wrong results with int8 activations;"
            " use the onnx back end, or drop --activations"
        )
    if workload.activations == "int8" and device.runs_on.startswith(_CUDA):
        return "fp32", f"ONNX Runtime has no integer convolution for CUDA, {_WIDENS}; use --weights fp16"
    if workload.weights in ("fp32", arithmetic) or workload.activations == "int8":
        return workload.weights, None
    if convolutions and device.backend in _ENGINES:
        return "fp32", (
            f"{_ENGINES[device.backend]} has no convolution of fp32 inputs and {workload.weights} weights,"
            f" {_WIDENS}; use --weights int8 with --activations int8"
        )
    if device.backend == "onnx" and workload.weights == "fp16":
        return "fp32", (
            f"ONNX Runtime has no product of fp32 inputs and fp16 weights, {_WIDENS};"
            " use int8, or the openvino or tvm back end"
        )
    return workload.weights, None


def _cache(device: Device, workload: Workload, soft_cap: bool) -> tuple[Precision, str | None]:
    """Unless the workload states one, it is fp16 beside narrow weights."""
    # On a CPU, ONNX Runtime's attention is slower over an fp16 cache than over an fp32 one.
    wide = workload.weights == "fp32" or device.runs_on == "CPUExecutionProvider"
    cache = workload.cache or ("fp32" if wide else "fp16")
    if cache == "int4":
        raise QplanError(f"{device.place}: no back end holds an int4 cache; use int8 or fp16")
    if cache == "int8" and (device.static_shapes or (device.backend == "tvm" and device.runs_on != "llvm")):
        raise QplanError(
            f"{device.place}: its attention is plain operators, which read no int8 cache; use an fp16 one"
        )
    if device.backend == "onnx" and cache == "int8":
        raise QplanError(
            f"{device.place}: ONNX Runtime's int8 cache has scales that are fixed beforehand, and clips what"
            " passes them; use an fp16 cache, or the openvino or tvm back end"
        )
    if device.backend == "openvino" and cache == "int8" and device.runs_on != "CPU":
        raise QplanError(
            f"{device.place}: qplan's int8 cache for OpenVINO is paged, which needs its CPU, and this device"
            f" runs on {device.runs_on}; use an fp16 cache"
        )
    if device.backend == "openvino" and cache != "fp32" and soft_cap and not device.static_shapes:
        if workload.cache:
            raise QplanError(f"{device.place}: {SOFT_CAP_NEEDS_FP32}")
        return "fp32", SOFT_CAP_NEEDS_FP32
    return cache, None


def computing_rate(device: Device, workload: Workload) -> float:
    """Its peak FLOP/s in the precision that its engine multiplies in.

    On an NVIDIA GPU, TVM and ONNX Runtime widen narrow weights first, so they reach no integer rate.
    """
    stated = device.peak_flops[workload.weights]
    if device.kind == "cpu" or not (device.backend == "tvm" or device.runs_on.startswith(_CUDA)):
        return stated
    return min(stated, device.peak_flops.get(_arithmetic(device, workload)[0], stated))
