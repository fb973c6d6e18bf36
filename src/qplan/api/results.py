"""What `plan` and `compile` return. These are views of the summary, so the compiler's own types stay free."""

import copy
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from qplan.data.saved import as_saved

T = TypeVar("T", "Prediction", "Verification", "Quality")


@dataclass(frozen=True, kw_only=True)
class Stage:
    device: str
    backend: str
    layers: range  # indices into `PlanResult.layers`


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """Modelled figures for one request. None of them is a measurement."""

    latency_s: float
    first_token_s: float | None  # None for a model that does not generate
    per_token_s: float | None
    requests_per_s: float | None  # None unless stages overlap on successive requests
    energy_j: float
    power_w: float
    memory_bytes: Mapping[str, int]  # by device
    basis: Literal["datasheet", "trial", "calibrated"]
    interval: Mapping[str, tuple[float, float]]  # 90%, by a field's name; only from calibrated devices


@dataclass(frozen=True, kw_only=True)
class Verification:
    """Measured: the stages' largest difference from `reference`, over its largest value."""

    error: float
    tolerance: float
    reference: str
    checked: str


@dataclass(frozen=True, kw_only=True)
class Quality:
    """Measured: a lossy bundle against fp32 PyTorch, on `cases` held-out samples of `data`."""

    data: str
    cases: int
    relative_error: float
    kl: float | None  # in nats; None if no output is logits
    top1: float | None  # the share of predictions that agree


class PlanResult:
    def __init__(self, summary: Mapping[str, Any]) -> None:
        self._summary = summary

    @property
    def plan(self) -> dict[str, tuple[Stage, ...]]:
        """By phase: `prefill` and `decode`, or `forward`."""
        return {
            phase: tuple(
                Stage(device=each["device"], backend=each["backend"], layers=range(*each["layers"]))
                for each in stages
            )
            for phase, stages in self._summary["plan"].items()
        }

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(layer["name"] for layer in self._summary["layers"])

    @property
    def prediction(self) -> Prediction:
        return _view(Prediction, self._summary["prediction"])

    @property
    def notes(self) -> tuple[str, ...]:
        """Remarks on the model and the plan, and what was assumed of the target."""
        return (*self._summary["notes"], *self._summary["assumptions"])

    def explain(self, width: int = 100) -> str:
        """What `qplan explain` prints."""
        from qplan.report import as_text

        return as_text(self._summary, width)

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return as_saved(copy.deepcopy(self._summary))

    def __repr__(self) -> str:
        devices = dict.fromkeys(stage.device for stages in self.plan.values() for stage in stages)
        return f"<{type(self).__name__}: {self._summary['model']} on {', '.join(devices)}>"


class CompileResult(PlanResult):
    """It stands for its folder too: `qplan.load(result)` opens the bundle."""

    def __init__(self, summary: Mapping[str, Any], path: Path) -> None:
        super().__init__(summary)
        self.path = path

    @property
    def verification(self) -> Verification:
        return _view(Verification, self._summary["verification"])

    @property
    def quality(self) -> Quality | None:
        """None if nothing lossy was asked for."""
        return _view(Quality, self._summary["quality"]) if "quality" in self._summary else None

    def __fspath__(self) -> str:
        return str(self.path)


def _view(kind: type[T], data: Mapping[str, Any]) -> T:
    return kind(**{field.name: copy.deepcopy(data[field.name]) for field in dataclasses.fields(kind)})
