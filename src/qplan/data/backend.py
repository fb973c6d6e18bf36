"""What a back end can do, as plain data. Each device carries its back end's, so nothing tests a name.

The defaults are those of the simplest back end: fp32 on a CPU, with attention in plain operators.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from qplan.data.formats import FormatName, Precision
from qplan.data.rates import Rates

Kind = Literal["cpu", "gpu", "igpu", "npu"]
# The cache of a windowed layer: a ring of its window; or as long as the context, with the pages that have
# left the window given back to the system, or whole.
WindowStorage = Literal["ring", "pages", "whole"]


@dataclass(frozen=True)
class Capabilities:
    """A back end on one class of its devices. Each text is a cause and a cure, for a message."""

    # fp16 beside fp32 is used only with quantised weights, except on an NPU, which has no choice.
    arithmetic: tuple[Precision, ...] = ("fp32",)
    nvidia: bool = False  # such a GPU, which NVML can meter
    static_only: bool = False  # it takes no axis whose size varies
    batch_invariant: bool = False  # a token's logits do not depend on which others share its pass
    collectives: bool = False  # its stages exchange partial results, so it can be in a tensor-parallel group
    sparse_experts: bool = False  # of a mixture, it runs only the chosen ones, unless its shapes are static
    sparse_experts_only_on: tuple[str, ...] = ()  # the architectures where that holds, if not all
    widens_experts: bool = False  # it then holds those of 16-bit floats in fp32
    looks_ahead: bool = False  # its attention kernel lets a token see later ones, as an image's tokens may

    formats: tuple[FormatName, ...] = ("fp32",)  # of the weights that it stores; any other is refused
    # Those that it has no matmul for beside fp32 inputs, and so widens on loading; with the cure.
    widens: Mapping[FormatName, str] = field(default_factory=dict)
    keeps_16_bits: bool = False  # it multiplies fp16 and bf16 weights in fp32, with no wider copy in memory
    half_sums_on: tuple[str, ...] = ()  # each `arch` where it sums short chains of 16-bit weights in fp16
    widens_filters: bool = True  # likewise a convolution's quantised weights
    rotates: bool = False  # its kernels are quicker with rotated weights, and read LOOKUP_FORMATS
    integer_rate: bool = True  # its matmuls reach an accelerator's integer rate, and not just the floats'
    no_integer_convolution: str | None = None  # so it widens the weights beside int8 activations
    wrong_integer_activations: Mapping[str, str] = field(default_factory=dict)  # by architecture

    caches: tuple[Precision, ...] = ("fp32", "fp16")
    other_caches: str | None = None  # why it holds no other; None: attention is plain operators
    slow_caches: tuple[Precision, ...] = ()  # held only if the user asks, as a wider one is quicker
    mixes_caches: bool = False  # beside an int8 cache, it holds the layers that have outliers at fp16
    windows: WindowStorage = "whole"
    windows_only_on: tuple[str, ...] = ()  # the architectures where that holds, if not all
    # If attention with a soft cap takes a lesser kernel, whose cache is whole and fp32.
    soft_cap_needs_fp32: str | None = None


@dataclass(frozen=True)
class EngineMemory:
    """What an engine holds at its peak, beside the weights and the cache."""

    resident_bytes: int = 100 * 2**20  # with no model loaded; it includes Python, NumPy and the runtime
    decoder_bytes: int = 0  # more, for generating text
    copy: Mapping[str, float] = field(default_factory=dict)  # by format, as a share of a matmul's weights
    convolution_copy: float = 0.0
    unties: bool = False  # a table that is also a matmul's weight is held for each
    scratch: float = 1.0  # as a share of all the results of a decoder's layer
    forward_scratch: float = 1.0  # and of any other model's
    scores: float = 0.0  # as a share of attention's scores in fp32


@dataclass(frozen=True)
class MatmulShares:
    """An engine's matmuls on a CPU for weights of one format, against those for fp32."""

    gain_share: float = 0.0  # that it realises, of what the CPU's rate for this format gains over fp32
    bandwidth_share: float = 1.0  # of the bandwidth that it reaches at fp32


@dataclass(frozen=True)
class AssumedCosts:
    """What the planner takes for an engine that has been neither calibrated nor timed."""

    rates: Rates = field(default=Rates(0.8, 0.85, 2e-6, 50e-6))  # at fp32; a discrete GPU has its own
    cpu_decoder: Rates | None = None  # in their place, for a decoder on a CPU
    cpu_matmuls: Mapping[FormatName, MatmulShares] = field(default_factory=dict)
    cpu_memory: EngineMemory = field(default_factory=EngineMemory)
    accelerator_memory: EngineMemory = field(default_factory=EngineMemory)


@dataclass(frozen=True)
class BackendSpec:
    name: str  # in targets and manifests, and of its module in `runtime/engines`
    title: str  # in messages
    emitter: str  # the module that follows `qplan.backends.Emitter`; only it may import the engine
    packages: tuple[str, ...]  # pip's names for builds of the engine, the usual one first
    modules: tuple[str, ...]  # that they install; the first has the engine's `__version__`

    devices: Mapping[Kind, str]  # the default `runs_on` for each kind of device that it reaches
    on_cpu: Capabilities = field(default_factory=Capabilities)
    # For any other `runs_on`: the first whose regular expression matches its start.
    elsewhere: Mapping[str, Capabilities] = field(default_factory=dict)
    upper_case: bool = False  # its names for devices are
    architectures: tuple[str, ...] = ()  # if it generates machine code, those that it has kernels for

    deterministic: bool = False  # its results are the same on any number of threads
    maps_weights: bool = False  # it reads the weights' files in place on a CPU, where others repack them
    costs: AssumedCosts = field(default_factory=AssumedCosts)
    # For `backend: auto` on a CPU. Where the engines cannot be timed, the first that is `untimed` is
    # taken, with those that are `best_for_decoders` ahead for a decoder and behind for any other model.
    untimed: bool = False
    best_for_decoders: bool = False
    probe: str | None = None  # "module:function", which times this CPU's matmuls at each precision

    @property
    def cpu(self) -> str | None:
        """Its `runs_on` for a CPU."""
        return self.devices.get("cpu")

    def capabilities(self, runs_on: str) -> Capabilities:
        if runs_on == self.cpu:
            return self.on_cpu
        found = (each for pattern, each in self.elsewhere.items() if re.match(pattern, runs_on))
        return next(found, Capabilities())

    def spelt(self, runs_on: str) -> str:
        """A `runs_on` that a user typed, as the engine spells it. `cpu` names any engine's CPU."""
        known = {name.lower(): name for name in self.devices.values()}
        known |= {"cpu": self.cpu} if self.cpu else {}
        return known.get(runs_on.lower(), runs_on.upper() if self.upper_case else runs_on)
