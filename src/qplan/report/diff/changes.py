"""What a comparison of two summaries finds. The first three types are public."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Change:
    """One figure on both sides. A side that lacks it has None."""

    name: str  # as a threshold names it
    device: str | None = None  # for one device's share of `memory`, which no threshold judges
    unit: str  # s, 1/s, J, W, B, nats, or "" for a ratio
    basis: Literal["predicted", "measured"]
    old: float | None
    new: float | None
    threshold: str | None = None  # None: it was not judged
    failed: bool = False


@dataclass(frozen=True, kw_only=True)
class Move:
    """Neighbouring layers that changed device or engine in one phase."""

    phase: str
    layers: tuple[str, ...]
    old: str  # "npu (openvino)"
    new: str


@dataclass(frozen=True, kw_only=True)
class Difference:
    """A setting or an input that differs, and may explain the figures."""

    name: str
    old: str | None
    new: str | None


@dataclass(frozen=True, kw_only=True)
class DiffFindings:
    changes: tuple[Change, ...]
    moves: tuple[Move, ...]
    differences: tuple[Difference, ...]
    failures: tuple[str, ...]  # the names of the thresholds that were exceeded
    notes: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return not self.failures
