"""The figures that the planner assumes for every engine: estimates, unless a comment gives a source.

Those of one engine are in its `BackendSpec`.
"""

from dataclasses import dataclass, replace

from qplan.data.backend import EngineMemory, MatmulShares
from qplan.data.rates import Rates
from qplan.data.target import Device, Workload

_MIB = 2**20

# On a CPU: fitted to measured peak resident sizes, and rounded up.
PROCESS_BYTES = 30 * _MIB  # Python, NumPy and the runtime, which each engine's resident size includes
TOKENIZER_BYTES = 520  # for each token of the vocabulary
SERVER_BYTES = 16 * _MIB  # the HTTP libraries, with which a decoder must still fit

_INTEGER_ACTIVATIONS = MatmulShares(0.6, 1.0)  # on a CPU, through any engine
# A GPU of its own, through any engine. Fitted to llama.cpp on 16 NVIDIA GPUs by benchmarks/planning/gpus.py.
GPU = Rates(0.37, 0.92, 7.3e-6, 50e-6, attention_cost=4.8, cache_cost=2.1, wide_share=0.21)


def memory_of(device: Device) -> EngineMemory:
    costs = device.backend_spec.costs
    return costs.cpu_memory if device.kind == "cpu" else costs.accelerator_memory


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
    # An exchange within a group, over a link that is not calibrated.
    message_s: float = 25e-6  # to send one message and to receive one
    cipher_bytes_s: float = 0.5e9  # at which a member encrypts what it sends, and decrypts as much
    spin_s: float = 1e-3  # for which a waiting member keeps its core, before it sleeps
    # The runner's own time around a pass, which a trial leaves out.
    infer_s: float = 10e-6  # to check a forward pass's inputs
    warm_token_s: float = 60e-6  # to draw a token
    token_s: float = 300e-6  # the same, once the weights have flushed its code from the caches
    gpu: Rates = GPU

    def runner_s(self, pass_s: float, decoder: bool) -> float:
        """The longer a pass, the more of the caches it has flushed."""
        return min(self.token_s, self.warm_token_s + pass_s / 10) if decoder else self.infer_s

    def rates_of(self, device: Device, workload: Workload, decoder: bool, convolves: bool) -> Rates:
        """As shares of its peak for the weights' format. `convolves`: most FLOPs are in convolutions."""
        costs = device.backend_spec.costs
        if device.kind != "cpu":
            return self.gpu if device.kind == "gpu" else costs.rates
        rates = (costs.cpu_decoder if decoder else None) or costs.rates
        if workload.integer_activations:
            kernels = _INTEGER_ACTIVATIONS
        else:  # a convolution of floats has only fp32 kernels
            kernels = MatmulShares() if convolves else costs.cpu_matmuls.get(workload.weights, MatmulShares())
        peak = device.peak_flops[workload.format.rate]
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
