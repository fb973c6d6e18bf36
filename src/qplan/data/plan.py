"""Where each layer runs, and what that is predicted to cost."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from qplan.data.bounds import Amount, Count, Positive, Signed
from qplan.data.groups import Member, site_of
from qplan.data.pins import PinOption, parse_pin
from qplan.data.target import Device, Target

Method = Literal["pgsam", "exact", "greedy"]

Basis = Literal["datasheet", "trial", "calibrated"]
Ground = Literal["datasheet", "probe", "busy probe", "trial", "calibrated"]
# To end "the times rest on".
GROUNDS: Mapping[str, str] = {
    "datasheet": "the target's figures and assumed engine rates",
    "probe": "this machine's probe and assumed engine rates",
    "busy probe": "a probe of this machine while it was busy, and assumed engine rates",
    "trial": "the engine trial of this model",
    "calibrated": "a calibration",
}


def describe_grounds(rests_on: Mapping[str, str]) -> str:
    """As in "the engine trial of this model (cpu); a calibration (npu)"."""
    devices = {
        ground: [name for name in rests_on if rests_on[name] == ground] for ground in rests_on.values()
    }
    return "; ".join(
        f"{GROUNDS.get(ground, ground)} ({', '.join(names)})" for ground, names in devices.items()
    )


@dataclass(frozen=True)
class Search:
    """How to look for a plan. Pins are as `--split` takes them; one for a phase overrides `split` there."""

    split: str | None = None
    prefill: str | None = None
    decode: str | None = None
    method: Method = "pgsam"
    seed: int = 0

    @cached_property
    def pins(self) -> Mapping[str, PinOption]:
        """Those that are given, by their field's name. Raises if one cannot be read."""
        texts = {"split": self.split, "prefill": self.prefill, "decode": self.decode}
        return {name: parse_pin(text, f"--{name}") for name, text in texts.items() if text is not None}


@dataclass(frozen=True, order=True)
class PlannedStage:
    """Layers `start` up to, not including, `stop` on one device, or on a tensor-parallel group."""

    device: str  # of a group, its leader
    start: int
    stop: int
    prefill: bool = False  # on the device's second engine, which takes only the prompts
    members: tuple[Member, ...] = ()  # of a group, in rank order from the leader; none for one device

    @property
    def devices(self) -> tuple[str, ...]:
        return tuple(member.device for member in self.members) or (self.device,)

    @property
    def site(self) -> str:
        return site_of(self.devices)

    def device_in(self, target: Target) -> Device:
        """With the engine that runs this stage."""
        return target.devices[self.device].in_phase("prefill" if self.prefill else "decode")

    def devices_in(self, target: Target) -> list[Device]:
        """Likewise for each of `devices`."""
        return [replace(self, device=name).device_in(target) for name in self.devices]


@dataclass(frozen=True)
class Plan:
    phases: Mapping[str, tuple[PlannedStage, ...]]
    microbatches: int = 1  # the batches that concurrent requests decode in, each at another stage
    overlap: int = 1  # the requests in flight at once
    pipeline_chunk: int | None = None  # the tokens of a prompt's pieces, if its hosts read them at once

    @property
    def stages(self) -> tuple[PlannedStage, ...]:
        """Every distinct stage, in order of first use."""
        return tuple(dict.fromkeys(stage for stages in self.phases.values() for stage in stages))

    @property
    def devices(self) -> tuple[str, ...]:
        """Every device that it uses, in order of first use."""
        return tuple(dict.fromkeys(name for stage in self.stages for name in stage.devices))


@dataclass(frozen=True)
class Prediction:
    """Modelled figures for one request. None of them is a measurement."""

    first_token_s: Amount | None  # None for a model that does not generate
    per_token_s: Amount | None
    latency_s: Positive
    energy_j: Positive
    energy_above_idle_j: Signed
    power_w: Amount
    memory_bytes: Mapping[str, Count]  # by device
    basis: Basis = "datasheet"
    handover_s: Amount = 0.0  # of the latency: moving the prompt's cache to the decode stages
    requests_per_s: Positive | None = None  # where stages overlap on successive requests
    temperature_c: Mapping[str, Signed] = field(default_factory=dict)  # of each used device, for its Φ
    # By the name of a figure above, its 90% interval. Only calibrated devices give it any width.
    interval: Mapping[str, tuple[Amount, Amount]] = field(default_factory=dict)
    rests_on: Mapping[str, Ground] = field(default_factory=dict)  # the times of each used device

    @property
    def period_s(self) -> float:
        """The time that one request is charged idle power for."""
        return 1 / self.requests_per_s if self.requests_per_s else self.latency_s

    @property
    def idle_power_w(self) -> float:
        """Of the whole target."""
        return max(0.0, self.energy_j - self.energy_above_idle_j) / self.period_s


class Footprint(NamedTuple):
    """Bytes on one device."""

    weights: int
    cache: int
    scratch: int
    engine: int  # with its repacked copies of the weights
    second_copy: int = 0  # weights and cache that it holds again, because the phases' stages differ


@dataclass(frozen=True)
class Alternative:
    """A plan that the search weighed."""

    plan: Plan
    prediction: Prediction
    missed: tuple[str, ...] = ()  # the limits that it misses, in words


@dataclass(frozen=True)
class Standby:
    """A plan that is compiled and loaded beside the main one, for when these devices are lost or hot."""

    without: tuple[str, ...]
    plan: Plan
    prediction: Prediction
    missed: tuple[str, ...] = ()  # the limits that it misses, in words

    @property
    def name(self) -> str:
        return f"without {' and '.join(self.without)}"


@dataclass(frozen=True)
class LayerScore:
    """One layer in one phase."""

    flops: Amount
    bytes: Amount
    dasi: Mapping[str, Amount]  # by device
    seconds: Mapping[str, Amount] = field(default_factory=dict)  # by device, before memory pressure and heat


@dataclass(frozen=True)
class Decision:
    """The planner's answer: a plan that passed the predictor's check."""

    plan: Plan
    prediction: Prediction
    single_device: Mapping[str, Prediction | None]  # None: the model does not fit that device
    scores: Mapping[str, tuple[LayerScore, ...]]  # by phase, one for each layer
    search_s: float
    notes: tuple[str, ...] = ()
    memory: Mapping[str, Footprint] = field(default_factory=dict)  # of each used device
    unused: Mapping[str, str] = field(default_factory=dict)  # why, by device
    front: tuple[Alternative, ...] = ()  # in energy and latency, fastest first; at most a few dozen
    rejected: tuple[Alternative, ...] = ()  # ranked above the chosen plan, but over a limit; best first
    standbys: tuple[Standby, ...] = ()  # in order of preference

    @property
    def plans(self) -> tuple[Plan, ...]:
        return self.plan, *(each.plan for each in self.standbys)

    @property
    def stages(self) -> tuple[PlannedStage, ...]:
        """Every distinct stage of every plan."""
        return tuple(dict.fromkeys(stage for plan in self.plans for stage in plan.stages))
