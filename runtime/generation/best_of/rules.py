"""Every threshold of the choice."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

from ...errors import BundleError
from .finals import KINDS

MOST_CANDIDATES = 1024
_SHARES = (
    *("min_alphanumeric", "entropy_keep", "verify_keep", "answer_weight", "min_share"),
    *("stop_confidence", "stop_agreement", "relax", "narrow_at"),
)
_WORDS = {"true": True, "on": True, "false": False, "off": False}


@dataclasses.dataclass(frozen=True)
class Rules:
    final_answer: str = "none"  # the kind of short answer that a candidate ends in, or begins with
    # Structure: a candidate must pass each of these.
    min_characters: int = 20
    min_spaces: int = 3
    min_alphanumeric: float = 0.5
    # EAC
    entropy_keep: float = 0.7
    verify_keep: float = 0.6
    answer_weight: float = 0.9  # of agreement on the final answer, in the quality; the rest is word overlap
    # ARDE
    margin_nats: float = 1.2
    # CSVET
    early_stop: bool = True
    min_samples: int = 6
    min_share: float = 0.35
    wave: int = 4
    stop_confidence: float = 0.8
    stop_agreement: float = 0.5
    relax: float = 0.25
    energy_budget_j: float = math.inf
    narrow_at: float = 0.5

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if wanted := _wanted(field.name, type(field.default), value):
                raise BundleError(f"the selection's {field.name} is {value!a:.40}; it must be {wanted}")

    @staticmethod
    def of(settings: Mapping[str, Any]) -> "Rules":
        known = [field.name for field in dataclasses.fields(Rules)]
        for name in settings.keys() - known:
            raise BundleError(f"the selection has no setting {name!a:.40}; it has {', '.join(known)}")
        return Rules(**settings)


def parse(assignments: Iterable[str], **others: Any) -> dict[str, Any]:
    """Settings from texts such as `entropy_keep=0.5`, and from those of `others` that are not None."""
    settings = {name: value for name, value in others.items() if value is not None}
    for name, _, text in (each.partition("=") for each in assignments):
        settings[name.strip().replace("-", "_")] = _value(text.strip())
    return settings


def _wanted(name: str, kind: type, value: Any) -> str | None:
    if kind is str:
        return None if isinstance(value, str) and value in KINDS else f"one of {', '.join(KINDS)}"
    if kind is bool:
        return None if type(value) is bool else "true or false"
    if kind is int:
        low = int(name in ("min_samples", "wave"))
        return None if type(value) is int and value >= low else f"a whole number of {low} or more"
    number = isinstance(value, float) or (type(value) is int and abs(value) < 2**63)
    if name in _SHARES:
        return None if number and 0 <= value <= 1 else "a number from 0 to 1"
    if name == "energy_budget_j":
        return None if number and value > 0 else "a number of joules above 0"
    return None if number and value >= 0 else "a number of 0 or more"


def _value(text: str) -> object:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            pass
    return _WORDS.get(text.lower(), text)
