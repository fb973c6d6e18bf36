"""What a plan or a compile decided and measured.

The same value is printed by `--json`, kept in a manifest, drawn by the report and returned by the API. Each
field's name is its key in that JSON, which is released: fields may be added, but not renamed.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self

from qplan.data.bounds import Amount, Count, LayerRange, Positive, Signed
from qplan.data.groups import site_of
from qplan.data.plan import LayerScore, Prediction

Phase = Literal["prefill", "decode", "forward"]
_LIMITED = {"latency_s", "first_token_s", "per_token_s", "energy_j", "power_w"}
_OPTIONAL = {"optional": True}  # the key is left out of the JSON while its field is None


@dataclass(frozen=True, kw_only=True)
class Stage:
    """Neighbouring layers that run on one device, or that a tensor-parallel group shares."""

    device: str  # of a group, its leader
    backend: str
    layers: Annotated[range, LayerRange()]  # indices into the model's layers
    # Of a group: its members in rank order, and each one's share of what can be divided.
    devices: tuple[str, ...] | None = field(default=None, metadata=_OPTIONAL)
    shares: tuple[Positive, ...] | None = field(default=None, metadata=_OPTIONAL)

    @property
    def members(self) -> tuple[str, ...]:
        """Every device that it runs on."""
        return self.devices or (self.device,)

    @property
    def site(self) -> str:
        """As `--split` names it."""
        return site_of(self.members)


StagesByPhase = Mapping[Phase, tuple[Stage, ...]]


@dataclass(frozen=True, kw_only=True)
class WorkloadSummary:
    """The request that the figures are for. Only a model that generates has tokens and a cache."""

    prompt_tokens: Count | None = field(default=None, metadata=_OPTIONAL)
    new_tokens: Count | None = field(default=None, metadata=_OPTIONAL)
    max_context: Count | None = field(default=None, metadata=_OPTIONAL)
    concurrency: Count | None = field(default=None, metadata=_OPTIONAL)
    # Of the prompt's tokens, those of its one image; and how often the vision tower runs for that.
    image_tokens: Count | None = field(default=None, metadata=_OPTIONAL)
    image_tiles: Count | None = field(default=None, metadata=_OPTIONAL)
    inputs: tuple[str, ...] | None = field(default=None, metadata=_OPTIONAL)  # as `--input` takes them
    cache: str | None = field(default=None, metadata=_OPTIONAL)
    weights: str
    bits: float | None = field(default=None, metadata=_OPTIONAL)  # as `--bits` states them
    activations: str

    @property
    def stored_as(self) -> str:
        """Of the weights, as in "int4" or "3.5-bit"."""
        return f"{self.bits:g}-bit" if self.bits else self.weights

    @property
    def reads_text(self) -> bool:
        """Of a model that generates. An encoder may read sound or an image instead."""
        return all("=int64[" in spec for spec in self.inputs or ())

    @property
    def quantised_parts(self) -> list[str]:
        """What has fewer than 32 bits beside the weights, as in "fp16 cache"."""
        parts = {"cache": self.cache, "activations": self.activations}
        return [f"{precision} {part}" for part, precision in parts.items() if precision not in (None, "fp32")]


@dataclass(frozen=True, kw_only=True)
class DeviceSummary:
    peak_flops: Positive | None  # None: it has no rate for the weights' precision
    memory_bytes: Positive
    kind: str
    preset: str | None
    bandwidth_bytes_s: Positive
    pool: str | None
    max_temperature_c: Positive
    static_shapes: bool
    thermal_resistance_c_w: Amount | None


@dataclass(frozen=True, kw_only=True)
class PoolSummary:
    memory_bytes: Positive | None


@dataclass(frozen=True, kw_only=True)
class LayerSummary:
    """A layer's cost in each phase of its model."""

    name: str
    prefill: LayerScore | None = field(default=None, metadata=_OPTIONAL)
    decode: LayerScore | None = field(default=None, metadata=_OPTIONAL)
    forward: LayerScore | None = field(default=None, metadata=_OPTIONAL)

    def score(self, phase: Phase) -> LayerScore:
        if (score := getattr(self, phase)) is None:
            raise ValueError(f"the layer {self.name!r} has no {phase} cost")
        return score


@dataclass(frozen=True, kw_only=True)
class AlternativeSummary:
    """A plan that the search weighed."""

    plan: StagesByPhase
    prediction: Prediction
    missed: tuple[str, ...]  # the limits that it misses, in words


@dataclass(frozen=True, kw_only=True)
class StandbyVerification:
    error: Amount | None = field(default=None, metadata=_OPTIONAL)
    tolerance: Amount


@dataclass(frozen=True, kw_only=True)
class StandbySummary(AlternativeSummary):
    """A plan that is compiled beside the main one, for when these devices are lost or hot."""

    without: tuple[str, ...]
    verification: StandbyVerification | None = field(default=None, metadata=_OPTIONAL)


@dataclass(frozen=True, kw_only=True)
class BenchModel:
    """Lets `run.py bench` predict for the machine's condition, and be fed to a calibration."""

    gates: tuple[Mapping[str, Any], ...] = ()  # one for each calibrated stage and phase
    entry: Mapping[str, Any] | None = None  # as a calibration's results have it, for a plan of one stage
    busy: bool | None = field(default=None, metadata=_OPTIONAL)  # other processes voided an engine trial


@dataclass(frozen=True)
class PhaseTime:
    seconds: Amount  # in the fastest round: other load can only slow a round down
    noise_s: Amount = 0.0  # how much slower the median round was


@dataclass(frozen=True, kw_only=True)
class EngineTrial:
    """One engine's times, scaled to the whole model."""

    phases: Mapping[Phase, PhaseTime]
    export_s: Amount = 0.0
    import_s: Amount = 0.0
    request_s: Amount


@dataclass(frozen=True, kw_only=True)
class Trial:
    """Measured: the engines of one `auto` device, on a sample of the model's layers."""

    basis: Literal["measured"] = "measured"
    layers_tried: Count
    engines: Mapping[str, EngineTrial]


@dataclass(frozen=True)
class VerifiedStage:
    """What ran in a stage's place while it was verified."""

    stage: str
    device: str
    built_for: str
    ran_on: str
    how: Literal["itself", "same file on the CPU", "twin"]


@dataclass(frozen=True, kw_only=True)
class Verification:
    """Measured: the stages' largest difference from `reference`, over its largest value."""

    checked: str
    error: Amount | None = field(default=None, metadata=_OPTIONAL)  # a compile has it, and a manifest not
    tolerance: Amount
    reference: str
    stages: tuple[VerifiedStage, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Quality:
    """Measured: a quantised bundle against fp32 PyTorch, on `cases` held-out samples of `data`."""

    data: str
    cases: Count
    calibrated: bool  # on other cases of that data
    relative_error: Signed  # root mean square, of the worst float output
    output: str | None = None  # the one that is read as logits; without one, there are no figures below
    predictions: Count = 0  # its rows: tokens, for a decoder
    kl: Signed | None = None  # mean KL(fp32 ‖ bundle), in nats
    top1: Signed | None = None  # the share of predictions whose best class is fp32's
    kl_limit: Amount | None = None


@dataclass(frozen=True)
class KeptMatrix:
    """A matrix that has more bits than were asked for."""

    name: str
    precision: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Quantisation:
    weight_bytes: Count
    fp32_weight_bytes: Count
    bytes_by_precision: Mapping[str, Count]
    kept: tuple[KeptMatrix, ...]
    integer_activations: Count
    # The mean for a weight of the quantised matrices, scales included.
    bits: float | None = field(default=None, metadata=_OPTIONAL)


@dataclass(frozen=True, kw_only=True)
class DraftSummary:
    """What the main model's summary repeats of its draft's."""

    model: str
    plan: StagesByPhase
    prediction: Prediction
    quality: Quality | None = field(default=None, metadata=_OPTIONAL)


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """What went into a bundle."""

    inputs: Mapping[str, Mapping[str, str]]  # by role, and then by name: a SHA-256, or a commit on the hub
    search: Mapping[str, str | int | None]
    tools: Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class SearchTime:
    seconds: Amount


@dataclass(frozen=True, kw_only=True)
class Summary:
    """A plan, the reasons for it and, once it is compiled, what was measured of its bundle."""

    qplan: str | None = field(default=None, metadata=_OPTIONAL)  # the version that made it
    model: str
    workload: WorkloadSummary
    objective: str | Mapping[str, Amount]
    limits: Mapping[str, Amount]
    devices: Mapping[str, DeviceSummary]
    pools: Mapping[str, PoolSummary]
    # Of each device, with that of the chip that it is a part of.
    idle_power_w: Mapping[str, Amount] = field(default_factory=dict)
    plan: StagesByPhase
    prediction: Prediction
    predictor: BenchModel = BenchModel()
    trials: Mapping[str, Trial]  # by `auto` device
    single_device: Mapping[str, Prediction | None]  # None: the model does not fit that device
    memory: Mapping[str, Mapping[str, Count]]  # by device, the parts of its `Footprint`
    unused: Mapping[str, str]  # why, by device
    front: tuple[AlternativeSummary, ...]
    rejected: tuple[AlternativeSummary, ...]
    standby: tuple[StandbySummary, ...] = ()
    layers: tuple[LayerSummary, ...]
    uncosted: Mapping[str, str] = field(default_factory=dict)  # operators with no cost rule, and where
    notes: tuple[str, ...]
    draft: DraftSummary | None = field(default=None, metadata=_OPTIONAL)
    # A compile adds these.
    verification: Verification | None = field(default=None, metadata=_OPTIONAL)
    quality: Quality | None = field(default=None, metadata=_OPTIONAL)
    quantisation: Quantisation | None = field(default=None, metadata=_OPTIONAL)
    build: Provenance | None = field(default=None, metadata=_OPTIONAL)
    # These vary from run to run, or name paths on the build machine, so a manifest has none of them.
    assumptions: tuple[str, ...] | None = field(default=None, metadata=_OPTIONAL)
    search: SearchTime | None = field(default=None, metadata=_OPTIONAL)
    reused: tuple[str, ...] | None = field(default=None, metadata=_OPTIONAL)  # from the build cache

    def as_dict(self) -> dict[str, Any]:
        """In JSON's types."""
        return as_json(self)

    def for_bundle(self) -> Self:
        """Without what differs between equal builds. An error does: its last bits depend on the threads."""
        standby = tuple(
            replace(each, verification=each.verification and replace(each.verification, error=None))
            for each in self.standby
        )
        verification = self.verification and replace(self.verification, error=None)
        return replace(
            self, standby=standby, verification=verification, assumptions=None, search=None, reused=None
        )

    def as_draft(self) -> DraftSummary:
        return DraftSummary(
            model=self.model, plan=self.plan, prediction=self.prediction, quality=self.quality
        )

    @property
    def generates(self) -> bool:
        return "decode" in self.plan

    @property
    def remarks(self) -> tuple[str, ...]:
        return *self.notes, *(self.assumptions or ())

    def first_layer(self, phase: Phase) -> int:
        """Decoding begins behind an encoder or a vision tower."""
        return self.plan[phase][0].layers.start if phase == "decode" and self.plan[phase] else 0

    @property
    def shown_plan(self) -> Mapping[str, tuple[Stage, ...]]:
        """The plan with a vision tower as the phase that it is in the bundle. In `plan` it opens prefill."""
        if not self.workload.image_tiles:
            return {str(phase): stages for phase, stages in self.plan.items()}
        edge, prefill = self.first_layer("decode"), self.plan["prefill"]
        return {
            "vision": tuple(stage for stage in prefill if stage.layers.start < edge),
            "prefill": tuple(stage for stage in prefill if stage.layers.start >= edge),
            "decode": self.plan["decode"],
        }

    def stage_of(self, phase: Phase, layer: int) -> Stage:
        return next(stage for stage in self.plan[phase] if layer < stage.layers.stop)

    def over_a_limit(self, prediction: Prediction) -> bool:
        upper = {key: high for key, (_, high) in prediction.interval.items()}
        return any(
            upper.get(key, getattr(prediction, key) or 0) > self.limits[key]
            for key in _LIMITED & self.limits.keys()
        )


def as_json(value: Any) -> Any:
    """Any part of a summary, in JSON's types."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, range):
        return [value.start, value.stop]
    if isinstance(value, Mapping):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    items = ((each, getattr(value, each.name)) for each in dataclasses.fields(value))
    return {each.name: as_json(item) for each, item in items if item is not None or not each.metadata}
