"""Where each layer runs, and what that is predicted to cost."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from qplan.data.target import Device, Target


@dataclass(frozen=True, order=True)
class Stage:
    """Layers `start` up to, not including, `stop` on one device."""

    device: str
    start: int
    stop: int
    prefill: bool = False  # on the device's second engine, which takes only the prompts

    def device_in(self, target: Target) -> Device:
        """With the engine that runs this stage."""
        return target.devices[self.device].in_phase("prefill" if self.prefill else "decode")


@dataclass(frozen=True)
class Plan:
    phases: Mapping[str, tuple[Stage, ...]]

    @property
    def stages(self) -> tuple[Stage, ...]:
        """Every distinct stage, in order of first use."""
        return tuple(dict.fromkeys(stage for stages in self.phases.values() for stage in stages))


@dataclass(frozen=True)
class Prediction:
    """Modelled figures for one request. None of them is a measurement."""

    first_token_s: float | None  # None for a model with no phases
    per_token_s: float | None
    latency_s: float
    energy_j: float
    energy_above_idle_j: float
    power_w: float
    memory_bytes: Mapping[str, int]
    basis: Literal["datasheet", "calibrated"] = "datasheet"


@dataclass(frozen=True)
class LayerScore:
    """One layer in one phase."""

    flops: float
    bytes: float
    dasi: Mapping[str, float]  # by device


@dataclass(frozen=True)
class Decision:
    """The planner's answer: a plan that passed the predictor's check."""

    plan: Plan
    prediction: Prediction
    single_device: Mapping[str, Prediction | None]  # None: the model does not fit that device
    scores: Mapping[str, tuple[LayerScore, ...]]  # by phase, one for each layer
    search_s: float
    notes: tuple[str, ...] = ()
