"""The precisions that an engine holds in memory on a device, which may be wider than those asked for."""

from dataclasses import dataclass

from qplan.data.target import Device, Precision, Workload
from qplan.errors import QplanError

SOFT_CAP_NEEDS_FP32 = (
    "OpenVINO holds the cache of attention with a soft cap at fp32; for a narrower one, use the tvm back end,"
    " or onnx for fp16"
)


@dataclass(frozen=True)
class Held:
    weights: Precision
    cache: Precision
    notes: tuple[str, ...] = ()  # what the engine lacks, and the alternative


def held(device: Device, workload: Workload, soft_cap: bool = False) -> Held:
    """Unless the workload states one, the cache is fp16 beside narrow weights, where that is faster.

    Raises if the workload states a cache that the engine cannot hold. `soft_cap`: the model's attention has
    one.
    """
    weights = workload.weights
    # On a CPU, ONNX Runtime widens an fp16 cache for every token, which is slower than reading fp32.
    wide = weights == "fp32" or device.runs_on == "CPUExecutionProvider"
    cache = workload.cache or ("fp32" if wide else "fp16")
    if cache == "int4":
        raise QplanError(f"{device.place}: no back end holds an int4 cache; use int8 or fp16")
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
    if device.backend == "openvino" and cache != "fp32" and soft_cap:
        if workload.cache:
            raise QplanError(f"{device.place}: {SOFT_CAP_NEEDS_FP32}")
        return Held(weights, "fp32", (f"{device.name}: {SOFT_CAP_NEEDS_FP32}",))
    if device.backend == "onnx" and weights == "fp16":
        note = (
            f"{device.name}: ONNX Runtime has no product of fp32 inputs and fp16 weights, so it widens them"
            " on loading and only the files shrink; use int8, or the openvino or tvm back end"
        )
        return Held("fp32", cache, (note,))
    return Held(weights, cache)
