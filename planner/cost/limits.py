"""Checks a prediction against the target's limits."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from qplan.data.plan import Prediction
from qplan.data.target import Limits, Target
from qplan.data.units import format_joules, format_seconds, format_watts


class _Format(Protocol):
    def __call__(self, value: float, /, *, up: bool = False) -> str: ...


# By key in the target file: the field of both `Limits` and `Prediction`, and how to print it.
_CHECKED: Mapping[str, tuple[str, _Format]] = {
    "latency": ("latency_s", format_seconds),
    "first_token": ("first_token_s", format_seconds),
    "per_token": ("per_token_s", format_seconds),
    "energy": ("energy_j", format_joules),
    "power": ("power_w", format_watts),
}


class MissedLimit(NamedTuple):
    key: str
    predicted: float
    allowed: float
    format: _Format
    upper: bool  # `predicted` is the upper end of an interval

    def __str__(self) -> str:
        predicted = self.format(self.predicted, up=True)
        return (
            f"{self.key} {'up to ' * self.upper}~{predicted}, over the limit of {self.format(self.allowed)}"
        )


def stated(limits: Limits, decoder: bool) -> list[tuple[str, float]]:
    """Each limit that applies, under the name of the figure that it bounds."""
    fields = [field for field, _ in _CHECKED.values() if decoder or "token" not in field]
    return [(field, allowed) for field in fields if (allowed := getattr(limits, field)) is not None]


def misses(prediction: Prediction, limits: Limits) -> list[MissedLimit]:
    """A calibrated figure counts at the upper end of its interval."""
    upper = {field: high for field, (_, high) in prediction.interval.items()}
    return [
        MissedLimit(key, predicted, allowed, formatter, field in upper)
        for key, (field, formatter) in _CHECKED.items()
        if (allowed := getattr(limits, field)) is not None
        and (predicted := upper.get(field, getattr(prediction, field))) is not None
        and predicted > allowed
    ]


def unchecked(prediction: Prediction, target: Target) -> list[str]:
    """A note for each stated limit that a prediction cannot answer."""
    notes = [
        f"{target.place(f'limits.{key}')}: not applied, as this model generates no tokens; use limits.latency"
        for key, (field, _) in _CHECKED.items()
        if getattr(target.limits, field) is not None and getattr(prediction, field) is None
    ]
    if target.limits.kl is not None and not target.workload.lossy:  # else compiling measures it
        notes.append(f"{target.place('limits.kl')}: not applied, as nothing lossy is asked for")
    return notes
