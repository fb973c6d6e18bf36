"""The keys of a target file, each checked on its own. `load.py` checks them against each other."""

import re
from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from qplan.data.backend import Kind
from qplan.data.formats import FORMATS
from qplan.data.target import OBJECTIVES, Objective, Workload
from qplan.target import quantities, values
from qplan.target.document import Key, SourceMap

VERSION = CALIBRATION_VERSION = 1
MAX_DEVICES = 64
NAMED: tuple[Key, ...] = (("devices",), ("pools",), ("hosts",), ("workload", "inputs"))
_Activations = Annotated[Literal["fp32", "int8"], BeforeValidator(values.one_of("fp32", "int8"))]


class _BadKeyError(ValueError):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


class _Section(BaseModel):
    # The keys that set a gate or a guard. One that an unset variable left empty must not turn that off.
    guards: ClassVar[Collection[str]] = ()

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        """Refuses unknown keys and empty guards. Any other empty key is absent; `x-` keys hold anchors."""
        if not isinstance(data, dict):
            return {} if data is None else data
        for key, value in data.items():
            if key not in cls.model_fields and not key.startswith("x_"):
                raise _BadKeyError(key, f"unknown key; {values.suggest(key, cls.model_fields)}")
            if value is None and key in cls.guards:
                raise _BadKeyError(key, "it has no value, and so would not apply; give it one, or remove it")
        return {key: value for key, value in data.items() if value is not None}


class ConditionSpec(_Section):
    guards = ("load", "clock", "memory_used", "temperature", "battery")

    load: values.Load | None = None
    clock: Annotated[values.Share, Field(ge=0.01)] | None = None
    memory_used: values.Share | None = None
    temperature: values.Celsius | None = None
    battery: values.Share | None = None


class DeviceSpec(_Section):
    guards = ("sensor",)

    preset: values.Text | None = None
    backend: values.BackendOrAuto = "auto"
    kind: Annotated[Kind, BeforeValidator(values.one_of(*get_args(Kind)))] | None = None
    host: values.Name | None = None
    threads: Annotated[int, Field(gt=0, le=4096)] | None = None
    peak_flops: values.PeakRates | None = None
    bandwidth: values.MemoryRate | None = None
    memory: values.Bytes | None = None
    reserved_memory: values.BytesOrZero | None = None
    pool: values.Name | None = None
    tdp: values.Watts | None = None
    idle_power: Annotated[float, BeforeValidator(quantities.POWER.parse)] | None = None
    temperature: values.Celsius | None = None
    max_temperature: Annotated[values.Celsius, Field(ge=1)] | None = None  # Φ divides by it
    ambient: values.Celsius | None = None
    thermal_resistance: values.CelsiusPerWatt | None = None
    time_constant: values.Seconds | None = None
    sensor: values.Sensor | None = None
    static_shapes: bool = False
    chunk: values.Count | None = None
    lacks: values.Operators = ()
    runs_on: values.Text | None = None
    arch: values.Arch | None = None
    processor: values.Processor | None = None
    condition: ConditionSpec = ConditionSpec()


class PoolSpec(_Section):
    memory: values.Bytes | None = None
    reserved_memory: values.BytesOrZero | None = None
    bandwidth: values.MemoryRate | None = None
    power: values.Watts | None = None


class HostSpec(_Section):
    address: values.Address


class LinkSpec(_Section):
    between: Annotated[list[values.Name], Field(min_length=2, max_length=2)]
    bandwidth: values.LinkRate
    latency: Annotated[float, BeforeValidator(quantities.TIME.parse)] | None = None


class WorkloadSpec(_Section):
    prompt_tokens: values.Count = Workload.prompt_tokens
    new_tokens: values.Count = Workload.new_tokens
    max_context: values.Count | None = None
    concurrency: values.Count = Workload.concurrency
    weights: values.AnyFormat = Workload.weights
    bits: values.Bits | None = None
    cache: values.AnyPrecision | None = Workload.cache
    activations: _Activations = Workload.activations
    inputs: values.Inputs = ()
    image_tokens: values.Count | None = None

    @model_validator(mode="after")
    def _one_way_to_size_the_weights(self) -> Self:
        if self.bits and "weights" in self.model_fields_set and not FORMATS[self.weights].integer:
            raise _BadKeyError(
                "bits", f"it makes the weights integers, not {self.weights}; remove one of the two"
            )
        return self


class LimitsSpec(_Section):
    guards = ("latency", "first_token", "per_token", "energy", "power", "kl")

    latency: values.Seconds | None = None
    first_token: values.Seconds | None = None
    per_token: values.Seconds | None = None
    energy: values.Joules | None = None
    power: values.Watts | None = None
    kl: values.Ratio | None = None


class WeightsSpec(_Section):
    energy: values.Ratio = 0.0
    latency: values.Ratio = 0.0
    utilization: values.Ratio = 0.0


def _objective(value: object) -> Objective:
    if isinstance(value, dict):
        weights = WeightsSpec.model_validate(value)
        if not (weights.energy or weights.latency or weights.utilization):
            raise ValueError("every weight is 0; give energy, latency or utilization a positive one")
        return Objective(weights.energy, weights.latency, weights.utilization, name=None)
    return OBJECTIVES[values.one_of(*OBJECTIVES)(value)]


_Weight = Annotated[float, Field(ge=-1e3, le=1e3)] | None


class GateSpec(_Section):
    crowding: _Weight = None
    load: _Weight = None
    clock: _Weight = None
    memory_used: _Weight = None
    temperature: _Weight = None
    battery: _Weight = None
    bias: _Weight = None
    slope: _Weight = None
    doubt: Annotated[float, Field(ge=0, le=10)] | None = None


class HeadSpec(_Section):
    flops: values.ComputeRate
    bandwidth: values.MemoryRate
    operator: values.Seconds
    stage: values.Seconds
    attention_cost: values.Ratio
    cache_cost: values.Ratio
    activation_cost: values.Ratio
    unhidden: values.Ratio
    margin: Annotated[values.Ratio, Field(gt=0)]
    gate: GateSpec = GateSpec()


class PowerSpec(_Section):
    idle: Annotated[float, BeforeValidator(quantities.POWER.parse)]
    floor: values.Watts
    full: values.Watts


class CalibratedSpec(_Section):
    device: values.Name
    backend: values.BackendName
    weights: values.AnyFormat
    activations: _Activations = Workload.activations
    engine: values.Text
    hardware: values.Text
    processor: values.Processor
    cpus: Annotated[int, Field(gt=0, le=4096)]
    like: values.Text | None = None
    condition: ConditionSpec = ConditionSpec()
    prefill: HeadSpec | None = None
    decode: HeadSpec | None = None
    forward: HeadSpec | None = None
    convolution: HeadSpec | None = None
    meter: values.Processor | None = None
    power: PowerSpec | None = None

    @model_validator(mode="after")
    def _in_pairs(self) -> Self:
        for first, second in (("prefill", "decode"), ("meter", "power")):
            if (getattr(self, first) is None) != (getattr(self, second) is None):
                raise ValueError(
                    f"it needs both {first} and {second}, or neither; run `qplan calibrate` again"
                )
        return self


class ExchangeSpec(_Section):
    bandwidth: values.LinkRate
    latency: values.Seconds


class MeasuredLinkSpec(_Section):
    hosts: Annotated[list[values.Name], Field(min_length=1, max_length=2)]  # one alone: from the runner
    addresses: Annotated[list[values.Address], Field(max_length=2)]
    bandwidth: values.LinkRate
    latency: values.Seconds
    exchange: ExchangeSpec | None = None  # one round between two members of a group


class CalibrationSpec(_Section):
    version: Annotated[int, Field(ge=1, le=CALIBRATION_VERSION)]
    entries: list[CalibratedSpec] = []
    links: list[MeasuredLinkSpec] = []


class TargetSpec(_Section):
    guards = ("survive_failures",)

    version: Annotated[int, Field(ge=1, le=VERSION)] = VERSION
    devices: Annotated[dict[values.Name, DeviceSpec], Field(min_length=1, max_length=MAX_DEVICES)]
    pools: Annotated[dict[values.Name, PoolSpec], Field(max_length=MAX_DEVICES)] = {}
    hosts: Annotated[dict[values.Name, HostSpec], Field(max_length=MAX_DEVICES)] = {}
    links: list[LinkSpec] = []
    workload: WorkloadSpec = WorkloadSpec()
    limits: LimitsSpec = LimitsSpec()
    objective: Annotated[Objective, BeforeValidator(_objective)] = Objective()
    survive_failures: Annotated[int, Field(ge=0)] = 0
    calibration: CalibrationSpec | None = None


def validate(data: object, source: SourceMap) -> TargetSpec:
    # First, because a newer format's keys would otherwise be reported as misspelt.
    calibration = data.get("calibration") if isinstance(data, dict) else None
    for key, part, known in (((), data, VERSION), (("calibration",), calibration, CALIBRATION_VERSION)):
        version = str(part.get("version")) if isinstance(part, dict) else ""
        if re.fullmatch(r"[0-9]{1,9}", version) and int(version) > known:
            raise source.error(
                (*key, "version"), f"this qplan reads version {known}, not {version}; upgrade qplan"
            )
    try:
        return TargetSpec.model_validate(data)
    except ValidationError as errors:
        raise source.error(*explain(errors.errors()[0])) from None


_NOT_A_MAPPING = "expected keys with values; write `key: value` lines, with a space after the colon"
_NOT_A_LIST = "expected a list; write [a, b], or one `- item` a line"
_NOT_WHOLE = "{input!r} is not a whole number; write plain digits, like 1024"
_PROBLEMS = {  # by pydantic's error type
    "missing": "is required; add it",
    "model_type": _NOT_A_MAPPING,
    "dict_type": _NOT_A_MAPPING,
    "list_type": _NOT_A_LIST,
    "tuple_type": _NOT_A_LIST,
    "int_type": _NOT_WHOLE,
    "int_parsing": _NOT_WHOLE,
    "int_from_float": _NOT_WHOLE,
    "string_type": "expected one value, as text; put it in quotes",
    "bool_parsing": "{input!r} is neither true nor false; write one of those",
    "greater_than": "must be more than {gt:g}; correct it, or leave it out",
    "greater_than_equal": "must be at least {ge:g}; correct it, or leave it out",
    "less_than_equal": "must be at most {le:.0f}; correct it, or leave it out",
    "too_short": "has {actual_length} entries; give at least {min_length}",
    "too_long": "has too many entries; give at most {max_length}",
}


def explain(error: ErrorDetails) -> tuple[Key, str]:
    key = tuple(part for part in error["loc"] if part != "[key]")
    context = error.get("ctx", {})
    if cause := context.get("error"):
        return (*key, cause.key) if isinstance(cause, _BadKeyError) else key, str(cause)
    if template := _PROBLEMS.get(error["type"]):
        return key, template.format(input=error["input"], **context)
    return key, f"{error['msg'].lower()}; correct it"
