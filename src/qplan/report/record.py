"""A summary, typed and checked. It may come from a manifest that anyone has edited."""

from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

# Wide enough for any hardware, and narrow enough that no ratio of two figures overflows.
Amount = Annotated[float, Field(ge=0, le=1e30), AfterValidator(lambda value: value * (value >= 1e-30))]
Positive = Annotated[float, Field(ge=1e-30, le=1e30)]
Phase = Literal["prefill", "decode", "forward"]
_LIMITED = {"latency_s", "first_token_s", "per_token_s", "energy_j", "power_w"}


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Stage(_Part):
    device: str
    backend: str
    layers: tuple[NonNegativeInt, NonNegativeInt]


Plan = dict[Phase, list[Stage]]


class Prediction(_Part):
    first_token_s: Amount | None
    per_token_s: Amount | None
    latency_s: Positive
    energy_j: Positive
    energy_above_idle_j: float
    power_w: Amount
    memory_bytes: dict[str, Amount]
    basis: str
    rests_on: dict[str, str] = {}
    interval: dict[str, tuple[Amount, Amount]] = {}
    handover_s: Amount
    requests_per_s: Positive | None
    temperature_c: dict[str, float]

    @property
    def period_s(self) -> float:
        """The time that one request is charged idle power for."""
        return 1 / self.requests_per_s if self.requests_per_s else self.latency_s

    @property
    def idle_power_w(self) -> float:
        """Of the whole target."""
        return max(0.0, self.energy_j - self.energy_above_idle_j) / self.period_s


class Alternative(_Part):
    plan: Plan
    prediction: Prediction
    missed: list[str]


class Workload(_Part):
    weights: str
    activations: str
    cache: str = "fp32"
    inputs: list[str] = []
    prompt_tokens: PositiveInt = 1
    new_tokens: NonNegativeInt = 0
    max_context: PositiveInt = 1
    concurrency: PositiveInt = 1


class Device(_Part):
    kind: str
    preset: str | None
    peak_flops: Positive | None  # None: it has no rate for the weights' precision
    bandwidth_bytes_s: Positive
    memory_bytes: Positive
    pool: str | None
    max_temperature_c: Positive
    static_shapes: bool
    thermal_resistance_c_w: Amount | None


class Pool(_Part):
    memory_bytes: Positive | None


class Score(_Part):
    flops: Amount
    bytes: Amount
    dasi: dict[str, Amount]
    seconds: dict[str, Amount]


class Layer(_Part):
    name: str
    prefill: Score | None = None
    decode: Score | None = None
    forward: Score | None = None

    def score(self, phase: Phase) -> Score:
        if (score := getattr(self, phase)) is None:
            raise ValueError(f"the layer {self.name!r} has no {phase} cost")
        return score


class Timed(_Part):
    seconds: Amount
    noise_s: Amount


class EngineTrial(_Part):
    phases: dict[Phase, Timed]
    request_s: Amount


class Trial(_Part):
    layers_tried: NonNegativeInt
    engines: dict[str, EngineTrial]


class VerifiedStage(_Part):
    stage: str
    device: str
    built_for: str
    ran_on: str
    how: Literal["itself", "same file on the CPU", "twin"]


class Verification(_Part):
    checked: str
    error: Amount | None = None  # only `compile --json` has it
    tolerance: Amount
    reference: str
    stages: list[VerifiedStage]


class Quality(_Part):
    data: str
    cases: NonNegativeInt
    calibrated: bool
    relative_error: float
    output: str | None
    predictions: NonNegativeInt
    kl: float | None
    top1: float | None
    kl_limit: float | None


class Kept(_Part):
    name: str
    precision: str
    reason: str


class Quantisation(_Part):
    weight_bytes: Amount
    fp32_weight_bytes: Amount
    bytes_by_precision: dict[str, Amount]
    kept: list[Kept]
    integer_activations: NonNegativeInt


class Draft(_Part):
    model: str
    plan: Plan
    prediction: Prediction
    quality: Quality | None = None


class Build(_Part):
    inputs: dict[str, dict[str, str]]  # by role, and then by name: a SHA-256, or a commit on the hub
    search: dict[str, str | int | None]
    tools: dict[str, str]


class Decoder(_Part):
    draft: str | None


class Record(_Part):
    model: str
    workload: Workload
    objective: str | dict[str, Amount]
    limits: dict[str, Amount]
    devices: dict[str, Device]
    pools: dict[str, Pool]
    idle_power_w: dict[str, Amount] = {}  # of each device, with that of the chip that it is a part of
    plan: Plan
    prediction: Prediction
    single_device: dict[str, Prediction | None]
    memory: dict[str, dict[str, Amount]]
    unused: dict[str, str]
    front: list[Alternative]
    rejected: list[Alternative]
    layers: list[Layer] = Field(min_length=1)
    trials: dict[str, Trial]
    notes: list[str]
    assumptions: list[str] = []
    draft: Draft | None = None
    # Only a bundle has these.
    verification: Verification | None = None
    quality: Quality | None = None
    quantisation: Quantisation | None = None
    decoder: Decoder | None = None
    build: Build | None = None

    @property
    def generates(self) -> bool:
        return "decode" in self.plan

    @property
    def reads_text(self) -> bool:
        """Of a model that generates. An encoder may read sound or an image instead."""
        return all("=int64[" in spec for spec in self.workload.inputs)

    def first_layer(self, phase: Phase) -> int:
        """An encoder-decoder's decode begins behind its encoder."""
        return self.plan[phase][0].layers[0] if phase == "decode" and self.plan[phase] else 0

    def over_a_limit(self, prediction: Prediction) -> bool:
        upper = {key: high for key, (_, high) in prediction.interval.items()}
        return any(
            upper.get(key, getattr(prediction, key) or 0) > self.limits[key]
            for key in _LIMITED & self.limits.keys()
        )

    def stage_of(self, phase: Phase, layer: int) -> Stage:
        return next(stage for stage in self.plan[phase] if layer < stage.layers[1])

    @model_validator(mode="after")
    def _holds_together(self) -> Self:
        if list(self.plan) not in (["prefill", "decode"], ["forward"]):
            raise ValueError(f"the plan's phases are {list(self.plan)}")
        for phase, stages in self.plan.items():
            first = self.first_layer(phase) if self.workload.inputs else 0
            edges = [first, *(edge for stage in stages for edge in stage.layers), len(self.layers)]
            if edges[::2] != edges[1::2] or any(s.layers[0] >= s.layers[1] for s in stages):
                raise ValueError(f"the {phase} stages do not run each layer once")
            for layer in self.layers:
                layer.score(phase)
        plans = [self.plan, *([self.draft.plan] if self.draft else [])]
        named = {stage.device for plan in plans for stages in plan.values() for stage in stages}
        named.update(self.single_device, self.memory, self.unused, self.trials, self.prediction.temperature_c)
        named.update(self.draft.prediction.memory_bytes if self.draft else ())
        named.update(stage.device for stage in (self.verification.stages if self.verification else ()))
        if unknown := named - self.devices.keys():
            raise ValueError(f"it has no device {min(unknown)!r}")
        return self
