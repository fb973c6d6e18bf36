"""The back end for ONNX Runtime: what it can do. `emitter.py` writes its stages."""

from dataclasses import replace

from qplan.data.backend import AssumedCosts, BackendSpec, Capabilities, EngineMemory, MatmulShares
from qplan.data.rates import Rates

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_MIB = 2**20
_NOT_WIDENED = "use int8, or the openvino or tvm back end"
_ANY_PROVIDER = Capabilities(
    arithmetic=("fp32", "fp16"),
    formats=("fp32", "fp16", "int8", "int4"),
    widens={"fp16": _NOT_WIDENED},
    other_caches="ONNX Runtime's int8 cache has scales that are fixed beforehand, and clips what passes them;"
    " use an fp16 cache, or the openvino or tvm back end",
)

SPEC = BackendSpec(
    name="onnx",
    title="ONNX Runtime",
    emitter=f"{__name__}.emitter",
    packages=("onnxruntime", "onnxruntime-gpu"),
    modules=("onnxruntime",),
    devices={"cpu": CPU, "gpu": CUDA},
    on_cpu=replace(
        _ANY_PROVIDER,
        arithmetic=("fp32",),
        formats=(*_ANY_PROVIDER.formats, "bf16"),
        widens=dict.fromkeys(("fp16", "bf16"), _NOT_WIDENED),
        sparse_experts=True,
        slow_caches=("fp16",),
        windows="pages",
    ),
    elsewhere={
        CUDA: replace(_ANY_PROVIDER, nvidia=True, integer_rate=False, no_integer_convolution="CUDA"),
        "Tensorrt": replace(_ANY_PROVIDER, nvidia=True),
        "QNN": replace(_ANY_PROVIDER, static_only=True),
        "": _ANY_PROVIDER,
    },
    # On a CPU, rates are fitted to timings of three models on a Zen 5, and memory to peak resident sizes.
    costs=AssumedCosts(
        rates=Rates(0.8, 0.85, 2e-6, 50e-6),
        cpu_decoder=Rates(0.75, 0.85, 12e-6, 50e-6, attention_cost=2.1),
        cpu_matmuls={"int8": MatmulShares(0.1, 0.7), "int4": MatmulShares(0.1, 0.75)},
        cpu_memory=EngineMemory(
            70 * _MIB,
            decoder_bytes=4 * _MIB,
            copy={"int8": 0.31, "int4": 0.58},
            convolution_copy=1.0,
            unties=True,
            scratch=1.1,
            forward_scratch=1.8,
            scores=0.75,
        ),
        accelerator_memory=EngineMemory(60 * _MIB),
    ),
    untimed=True,
)
