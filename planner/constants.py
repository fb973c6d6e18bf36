"""Every figure that the planner assumes. They are estimates unless a comment gives a source."""

from collections.abc import Mapping
from dataclasses import dataclass

from qplan.data.target import Backend

_MIB = 2**20


@dataclass(frozen=True)
class Engine:
    compute_efficiency: float  # share of the peak FLOP/s that its kernels reach
    bandwidth_efficiency: float
    operator_s: float  # to dispatch one operator
    stage_s: float  # to call one stage, for each pass
    resident_bytes: int  # the engine with no model loaded
    weight_copies: float  # bytes held for each byte of weights; above 1 if it keeps a repacked copy


# The resident sizes are what a runner held beside SmolLM2-135M's weights, cache and scratch, rounded up.
ENGINES: Mapping[Backend, Engine] = {
    "onnx": Engine(0.8, 0.85, 2e-6, 50e-6, 60 * _MIB, 1.0),
    "openvino": Engine(0.8, 0.85, 2e-6, 100e-6, 200 * _MIB, 1.0),
    "tvm": Engine(0.7, 0.85, 2e-6, 50e-6, 80 * _MIB, 1.0),
}

# `a`, the share of its TDP that a busy device draws at DASI 0. Fitted to ML.ENERGY's H100 and B200 runs.
POWER_FLOOR = 0.64

LINK_POWER_W = 1.0  # while a transfer is under way

# Between two hosts that the target does not link: gigabit Ethernet.
NETWORK_BYTES_S = 125e6
NETWORK_LATENCY_S = 0.5e-3
