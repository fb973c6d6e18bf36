"""Every figure that the planner assumes. They are estimates unless a comment gives a source."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from qplan.data.rates import Rates
from qplan.data.target import Backend, Device, Precision

_MIB = 2**20


@dataclass(frozen=True)
class EngineMemory:
    """What an engine holds at its peak, beside the weights and the cache."""

    resident_bytes: int  # with no model loaded
    decoder_bytes: int = 0  # more, for generating text
    copy: Mapping[str, float] = field(default_factory=dict)  # by precision, as a share of a product's weights
    convolution_copy: float = 0.0
    unties: bool = False  # a table that is also a product's weight is held for each
    scratch: float = 1.0  # as a share of all the results of a decoder's layer
    forward_scratch: float = 1.0  # and of any other model's
    scores: float = 0.0  # as a share of attention's scores in fp32


# On a CPU: fitted to measured peak resident sizes, and rounded up.
PROCESS_BYTES = 30 * _MIB  # Python, NumPy and the runtime, which each engine's resident size includes
TOKENIZER_BYTES = 520  # for each token of the vocabulary
SERVER_BYTES = 16 * _MIB  # the HTTP libraries, with which a decoder must still fit
CPU_MEMORY: Mapping[Backend, EngineMemory] = {
    "onnx": EngineMemory(70 * _MIB, 4 * _MIB, {"int8": 0.31, "int4": 0.58}, 1.0, True, 1.1, 1.8, 0.75),
    "openvino": EngineMemory(
        100 * _MIB, 24 * _MIB, {"fp32": 1.35, "fp16": 1.15, "int8": 1.15, "int4": 1.25}, 1.0, False, 1.9, 2.4
    ),
    "tvm": EngineMemory(52 * _MIB, scratch=0.2, scores=0.35),
}
ACCELERATOR_MEMORY: Mapping[Backend, EngineMemory] = {
    "onnx": EngineMemory(60 * _MIB),
    "openvino": EngineMemory(200 * _MIB),
    "tvm": EngineMemory(80 * _MIB),
}


class Kernels(NamedTuple):
    """An engine's matmuls on a CPU, for weights of one precision."""

    gain_share: float = 0.0  # that it realises, of what the CPU's rate at this precision gains over fp32
    bandwidth_share: float = 1.0  # of the bandwidth that it reaches at fp32


# A decoder on a CPU, at fp32. Fitted, with the next, to engine trials of three models on a Zen 5.
CPU_DECODERS: Mapping[Backend, Rates] = {
    "onnx": Rates(0.75, 0.85, 12e-6, 50e-6, attention_cost=2.1),
    "openvino": Rates(0.75, 0.9, 22e-6, 100e-6, attention_cost=2.2),
    "tvm": Rates(0.9, 0.9, 1e-6, 50e-6, attention_cost=1.8),
}
CPU_KERNELS: Mapping[Backend, Mapping[Precision, Kernels]] = {
    "onnx": {"int8": Kernels(0.1, 0.7), "int4": Kernels(0.1, 0.75)},
    "openvino": {"fp16": Kernels(0.0, 0.6), "int8": Kernels(0.35, 0.65), "int4": Kernels(0.45, 0.6)},
    "tvm": {"fp16": Kernels(1.0, 0.95), "int8": Kernels(0.95, 0.8), "int4": Kernels(0.95, 0.8)},
}
_INTEGER_ACTIVATIONS = Kernels(0.6, 1.0)  # through any engine
# Any other model on a CPU, and any model on an iGPU or an NPU.
ENGINES: Mapping[Backend, Rates] = {
    "onnx": Rates(0.8, 0.85, 2e-6, 50e-6),
    "openvino": Rates(0.8, 0.85, 2e-6, 100e-6),
    "tvm": Rates(0.7, 0.85, 2e-6, 50e-6),
}
# A GPU of its own, through any engine. Fitted to llama.cpp on 16 NVIDIA GPUs by benchmarks/planning/gpus.py.
GPU = Rates(0.37, 0.92, 7.3e-6, 50e-6, attention_cost=4.8, cache_cost=2.1, wide_share=0.21)


def memory_of(device: Device) -> EngineMemory:
    return (CPU_MEMORY if device.kind == "cpu" else ACCELERATOR_MEMORY)[device.backend]


@dataclass(frozen=True)
class Constants:
    """A value, so that a benchmark can show how far a plan depends on each."""

    # `a`, the share of its TDP that a busy device draws at DASI 0. Fitted to ML.ENERGY's H100 and B200 runs.
    power_floor: float = 0.64
    # The three terms of a GPU's power, as shares of its TDP. Fitted by benchmarks/planning/power.py.
    gpu_power_floor: float = 0.088
    gpu_power_reached: float = 1.85
    gpu_power_dasi: float = 0.655
    # These four reproduce the values that QEIL v2 publishes.
    cpq_onset: float = 0.7
    cpq_gain: float = 6.0
    phi_onset: float = 0.65
    phi_gain: float = 15.0
    link_power_w: float = 1.0  # while a transfer is under way
    state_bytes_s: float = 2e9  # at which an engine exports a cache, or imports one
    turn_s: float = 300e-6  # for a stage's threads to take shared cores over; fitted to splits on two cores
    # The runner's own time around a pass, which a trial leaves out.
    infer_s: float = 10e-6  # to check a forward pass's inputs
    warm_token_s: float = 60e-6  # to draw a token
    token_s: float = 300e-6  # the same, once the weights have flushed its code from the caches
    cpu_decoders: Mapping[Backend, Rates] = field(default_factory=lambda: CPU_DECODERS)
    engines: Mapping[Backend, Rates] = field(default_factory=lambda: ENGINES)
    gpu: Rates = GPU

    def runner_s(self, pass_s: float, decoder: bool) -> float:
        """The longer a pass, the more of the caches it has flushed."""
        return min(self.token_s, self.warm_token_s + pass_s / 10) if decoder else self.infer_s

    def rates_of(
        self, device: Device, weights: Precision, activations: str, decoder: bool, convolves: bool
    ) -> Rates:
        """As shares of its peak at `weights`. `convolves`: most of the model's FLOPs are in convolutions."""
        if device.kind != "cpu":
            return self.gpu if device.kind == "gpu" else self.engines[device.backend]
        rates = (self.cpu_decoders if decoder else self.engines)[device.backend]
        if activations == "int8":
            kernels = _INTEGER_ACTIVATIONS
        else:  # a convolution of floats has only fp32 kernels
            kernels = Kernels() if convolves else CPU_KERNELS[device.backend].get(weights, Kernels())
        peak = device.peak_flops[weights]
        gain = max(1.0, peak / device.peak_flops.get("fp32", peak))
        speed_up = 1 + kernels.gain_share * (gain - 1)
        return replace(
            rates,
            compute_efficiency=rates.compute_efficiency * speed_up / gain,
            bandwidth_efficiency=rates.bandwidth_efficiency * kernels.bandwidth_share,
            attention_cost=rates.attention_cost * speed_up,  # it has no weights, so it gains nothing
        )


CONSTANTS = Constants()

# Between two hosts that the target does not link: gigabit Ethernet.
NETWORK_BYTES_S = 125e6
NETWORK_LATENCY_S = 0.5e-3
