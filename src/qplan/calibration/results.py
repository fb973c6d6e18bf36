"""Reads what a kit, or `run.py bench --json`, printed."""

import json
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from qplan.data.formats import FormatName
from qplan.data.profile import CacheCost, ExpertCost, Layer, Scaled
from qplan.data.target import Device, Workload
from qplan.errors import QplanError
from qplan.planner.cost.timing import Load, load_of, passes_on
from qplan.runtime.calibration import RESULTS_FORMAT, VERSION
from qplan.target.values import BackendName

_MOST_BYTES, _MOST_LAYERS = 64 * 2**20, 4096
_Amount = Annotated[float, Field(ge=0, le=1e18)]
_Seconds = Annotated[float, Field(ge=1e-9, le=1e9)]
_Watts = Annotated[float, Field(ge=0, le=1e6)]
_Count = Annotated[int, Field(ge=1, le=2**24)]
_Line = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]{1,400}$")]
_Phase = Annotated[str, Field(pattern="^(prefill|decode|forward)$")]
_HEADS = ({"prefill": "prefill", "decode": "decode"}, {"forward": "forward"}, {"forward": "convolution"})


class _Cache(BaseModel):
    flops_per_pair: _Amount
    bytes_per_token: Annotated[int, Field(ge=0, le=2**40)]
    window: _Count | None
    flops_per_token: _Amount = 0.0
    state_bytes: Annotated[int, Field(ge=0, le=2**40)] = 0


class _Experts(BaseModel):
    bytes: _Amount
    share: Annotated[float, Field(ge=0, le=1)]


_Scaled = dict[Literal["fixed", "per_token", "per_sequence", "once"], _Amount]


class _Layer(BaseModel):
    count: _Count
    flops: _Scaled
    bytes: _Scaled
    scratch_bytes: _Scaled
    caches: list[_Cache]
    experts: list[_Experts]
    operators: Annotated[int, Field(ge=0, le=2**24)]
    attention_flops: _Amount

    def costs(self) -> Layer:
        flops, moved, scratch = (
            Scaled(**{str(key): amount for key, amount in each.items()})
            for each in (self.flops, self.bytes, self.scratch_bytes)
        )
        return Layer(
            "",
            flops,
            moved,
            caches=tuple(CacheCost(**dict(each)) for each in self.caches),
            scratch_bytes=scratch,
            operators=self.operators,
            experts=tuple(ExpertCost(**dict(each)) for each in self.experts),
            attention_flops=self.attention_flops,
        )


class _Condition(BaseModel):
    load: Annotated[float, Field(ge=0, le=1e6)] | None = None
    clock: Annotated[float, Field(ge=0.01, le=1)] | None = None
    memory_used: Annotated[float, Field(ge=0, le=1)] | None = None
    temperature: Annotated[float, Field(ge=-100, le=200)] | None = None
    battery: Annotated[float, Field(ge=0, le=1)] | None = None


class Sample(BaseModel):
    seconds: dict[_Phase, _Seconds]
    watts: dict[_Phase, _Watts] = {}
    condition: _Condition
    competing: bool = False  # the kit made load of its own
    stolen: Annotated[float, Field(ge=0, le=1)] = 0.0  # the share of its time that a hypervisor took

    @property
    def figures(self) -> dict[str, float]:
        return self.condition.model_dump(exclude_none=True)


class RequestResult(BaseModel):
    model: str
    heads: dict[_Phase, str]
    layers: list[_Layer] = Field(min_length=1)
    prompt_tokens: _Count = 1
    new_tokens: _Count = 1
    max_context: _Count = 1
    samples: list[Sample] = Field(default=[], max_length=64)

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.heads not in _HEADS or any(each.seconds.keys() != self.heads.keys() for each in self.samples):
            raise ValueError("its phases are not those of one kind of model")
        if sum(each.count for each in self.layers) > _MOST_LAYERS:
            raise ValueError(f"it has over {_MOST_LAYERS} layers")
        return self

    def load(self, device: Device, phase: str) -> Load:
        layers = [layer for each in self.layers for layer in [each.costs()] * each.count]
        workload = Workload(self.prompt_tokens, self.new_tokens, self.max_context)
        return load_of(layers, passes_on(device, phase, workload), device.static_shapes)


class ResultEntry(BaseModel):
    device: str
    backend: BackendName
    weights: FormatName
    activations: Literal["fp32", "int8"]
    engine: str
    hardware: str
    runs: list[RequestResult] = Field(min_length=1, max_length=64)
    failure: str | None = None
    meter: _Line | None = None
    idle_w: _Watts = 0.0
    unmetered: str | None = None  # why

    @model_validator(mode="after")
    def _is_measured(self) -> Self:
        if not self.failure and any(all(each.competing for each in run.samples) for run in self.runs):
            raise ValueError("a run has no times")
        return self

    @property
    def label(self) -> str:
        return f"{self.device} ({self.backend}, {self.weights})"


Trips = Annotated[list[tuple[_Amount, _Seconds]], Field(min_length=2, max_length=64)]


class TimedLink(BaseModel):
    hosts: dict[str, str] = Field(min_length=1, max_length=2)  # addresses. One alone is timed from the runner
    trips: Trips  # of frames: bytes, and seconds one way
    exchanges: Trips | None = None  # of a group: the bytes that each end sends, and the seconds of a round


class Results(BaseModel):
    format: str = Field(pattern=f"^{RESULTS_FORMAT}$")
    version: int = Field(ge=VERSION, le=VERSION)
    source: Literal["kit", "bench"]
    processor: _Line
    arch: _Line | None = None  # the first release wrote none
    cpus: Annotated[int, Field(ge=1, le=4096)]
    entries: list[ResultEntry] = []
    links: list[TimedLink] = []


def read_results(path: Path) -> Results:
    cure = "--results takes what a kit's run.py, or a bundle's `run.py bench --json`, printed"
    try:
        with path.open("rb") as file:
            data = json.loads(file.read(_MOST_BYTES))
        benched = isinstance(data, dict) and data.get("basis") == "measured"
        if benched and not (data := data.get("calibration")):
            raise QplanError(
                f"{path}: no calibration can rest on this bench; take one with --batch 1, of a plan with"
                " one stage and no worker, for a model that is no encoder-decoder and has no recurrence,"
                " on a machine that runs its own code and not a twin"
            )
        return Results.model_validate(data)
    except OSError as error:
        raise QplanError(f"{path}: {error.strerror}; {cure}") from None
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))[:80] or "its start"
        raise QplanError(
            f"{path}: it is not version {VERSION} of a kit's results ({first['msg']}, at {where}); {cure}"
        ) from None
    except (ValueError, RecursionError):
        raise QplanError(f"{path}: it is not JSON; {cure}") from None
