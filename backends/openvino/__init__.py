"""The back end for OpenVINO: what it can do. `emitter.py` writes its stages."""

from dataclasses import replace

from qplan.data.backend import AssumedCosts, BackendSpec, Capabilities, EngineMemory, MatmulShares
from qplan.data.rates import Rates

_MIB = 2**20
_ANY_DEVICE = Capabilities(
    arithmetic=("fp32", "fp16"),
    formats=("fp32", "fp16", "int8", "int4"),
    other_caches="qplan's int8 cache for OpenVINO is paged, which needs its CPU; use an fp16 cache",
    soft_cap_needs_fp32="OpenVINO holds the cache of attention with a soft cap at fp32; for a narrower one,"
    " use the tvm back end, or onnx for fp16",
)

SPEC = BackendSpec(
    name="openvino",
    title="OpenVINO",
    emitter=f"{__name__}.emitter",
    packages=("openvino",),
    modules=("openvino",),
    devices={"cpu": "CPU", "gpu": "GPU", "igpu": "GPU", "npu": "NPU"},
    on_cpu=replace(
        _ANY_DEVICE,
        arithmetic=("fp32",),
        formats=(*_ANY_DEVICE.formats, "bf16"),
        sparse_experts=True,
        sparse_experts_only_on=("x86_64",),
        widens_experts=True,
        caches=("fp32", "fp16", "int8"),
        windows="pages",
        windows_only_on=("x86_64",),  # its paged attention needs SVE on Arm
        wrong_integer_activations={  # seen with OpenVINO 2026.5, under qemu-user
            "aarch64": "OpenVINO's kernels for Arm give wrong results with int8 activations;"
            " use the onnx back end, or drop --activations"
        },
    ),
    elsewhere={"NPU": replace(_ANY_DEVICE, arithmetic=("fp16",), static_only=True), "": _ANY_DEVICE},
    upper_case=True,
    # On a CPU, rates are fitted to timings of three models on a Zen 5, and memory to peak resident sizes.
    costs=AssumedCosts(
        rates=Rates(0.8, 0.85, 2e-6, 100e-6),
        cpu_decoder=Rates(0.75, 0.9, 22e-6, 100e-6, attention_cost=2.2),
        cpu_matmuls={
            "fp16": MatmulShares(0.0, 0.6),
            "bf16": MatmulShares(0.0, 0.6),
            "int8": MatmulShares(0.35, 0.65),
            "int4": MatmulShares(0.45, 0.6),
        },
        cpu_memory=EngineMemory(
            100 * _MIB,
            decoder_bytes=24 * _MIB,
            copy={"fp32": 1.35, "fp16": 1.15, "bf16": 1.15, "int8": 1.15, "int4": 1.25},
            convolution_copy=1.0,
            scratch=1.9,
            forward_scratch=2.4,
        ),
        accelerator_memory=EngineMemory(200 * _MIB),
    ),
    untimed=False,  # only a measurement would ever choose it for a CPU
)
