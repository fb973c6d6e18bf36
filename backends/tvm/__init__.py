"""The back end for TVM, with qplan's own kernels: what it can do. `emitter.py` writes its stages."""

from dataclasses import replace

from qplan.data.backend import AssumedCosts, BackendSpec, Capabilities, EngineMemory, MatmulShares
from qplan.data.rates import Rates

CPU = "llvm"
_MIB = 2**20
_ANY_TARGET = Capabilities(
    formats=("fp32", "fp16", "bf16", "int8", "int4"),
    keeps_16_bits=True,
    widens_filters=False,
    integer_rate=False,
)

SPEC = BackendSpec(
    name="tvm",
    title="TVM",
    emitter=f"{__name__}.emitter",
    packages=("apache-tvm",),
    modules=("tvm", "tvm_ffi"),
    devices={"cpu": CPU, "gpu": "cuda"},
    on_cpu=replace(
        _ANY_TARGET,
        batch_invariant=True,
        collectives=True,
        half_sums_on=("aarch64", "aarch64-v8.2-dotprod", "aarch64-v8.2-i8mm"),
        sparse_experts=True,
        looks_ahead=True,
        rotates=True,
        caches=("fp32", "fp16", "int8"),
        mixes_caches=True,
        windows="ring",
    ),
    elsewhere={"": replace(_ANY_TARGET, nvidia=True)},  # a tag such as nvidia/geforce-rtx-3090 is CUDA too
    architectures=("x86_64", "aarch64"),
    deterministic=True,
    maps_weights=True,
    # On a CPU, rates are fitted to timings of three models on a Zen 5, and memory to peak resident sizes.
    costs=AssumedCosts(
        rates=Rates(0.7, 0.85, 2e-6, 50e-6),
        cpu_decoder=Rates(0.9, 0.9, 1e-6, 50e-6, attention_cost=1.8),
        cpu_matmuls={
            "fp16": MatmulShares(1.0, 0.95),
            "bf16": MatmulShares(1.0, 0.95),
            "int8": MatmulShares(0.95, 0.8),
            "int4": MatmulShares(0.95, 0.8),
        },
        cpu_memory=EngineMemory(52 * _MIB, scratch=0.2, scores=0.35),
        accelerator_memory=EngineMemory(80 * _MIB),
    ),
    untimed=True,
    best_for_decoders=True,
    probe=f"{__name__}.peak:peak_flops",
)
