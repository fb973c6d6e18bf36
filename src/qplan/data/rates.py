"""How near an engine comes to a device's data sheet: assumed, or fitted to measured runs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

_WIDE_BYTES_S = 1e12


@dataclass(frozen=True)
class Rates:
    """The constants of a layer's time. `planner/cost/timing.py` has the formula."""

    compute_efficiency: float  # share of the peak FLOP/s that its kernels reach
    bandwidth_efficiency: float
    operator_s: float  # to dispatch one operator
    stage_s: float  # to call one stage, for each pass
    attention_cost: float = 1.0  # of a FLOP of attention, in FLOPs of a matmul
    cache_cost: float = 1.0  # of a byte of the cache, in bytes of weights
    activation_cost: float = 0.0  # times that activations cross memory while no matmul runs
    unhidden: float = 0.0  # share of the shorter of computing and reading that the longer does not hide
    wide_share: float = 1.0  # of the bandwidth past 1 TB/s, that one stream of kernels can use

    def bytes_s(self, bandwidth_bytes_s: float) -> float:
        """At which the engine reads weights."""
        unused_bytes_s = (1 - self.wide_share) * max(0.0, bandwidth_bytes_s - _WIDE_BYTES_S)
        return (bandwidth_bytes_s - unused_bytes_s) * self.bandwidth_efficiency


@dataclass(frozen=True)
class CostModel:
    """The fitted rates of one phase, or of one kind of model with no phases."""

    rates: Rates
    margin: float  # the 90% interval of a time t runs from t / (1 + margin) to t * (1 + margin)
    gate: Mapping[str, float] = field(default_factory=dict)  # those of its figures that were learned
    slowdown: float = 1.0  # in the device's stated condition
    doubt: float = 0.0  # of the slowdown's logarithm, at 90%

    @property
    def stretch(self) -> float:
        """From a time in the stated condition to its interval's upper end."""
        return math.exp(math.hypot(math.log1p(self.margin), self.doubt))


@dataclass(frozen=True)
class Power:
    """As a meter read it."""

    idle_w: float
    floor_w: float  # while busy at a DASI of 0
    full_w: float  # and of 1
    meter: str


@dataclass(frozen=True)
class Calibration:
    """Of one engine, at one precision, on one device."""

    backend: str
    weights: str
    processor: str  # of the machine that measured it
    models: Mapping[str, CostModel]  # by the names in `data/timed.py`
    activations: str = "fp32"
    cpus: int = 1
    baseline: Mapping[str, float] = field(default_factory=dict)  # the condition that it was measured in
    power: Power | None = None
    like: str | None = None  # the calibration that it was transferred from


@dataclass(frozen=True)
class MeasuredLink:
    hosts: tuple[str | None, ...]  # None is the runner
    bandwidth_bytes_s: float
    latency_s: float
    # Of a group's exchange, which takes no frames. None if that was not timed.
    exchange_bytes_s: float | None = None
    exchange_latency_s: float | None = None


@dataclass(frozen=True)
class Stale:
    """A part of a target's calibration that no longer holds: a device's entry, or a timed link."""

    key: str  # in the target, as in "calibration.entries[0]"
    reason: str
    cure: str
    device: str | None = None  # None for a link, and for an entry whose device has no such name now
    precisions: tuple[str, ...] = ()  # of an entry: its weights and activations
    models: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()  # of a link
