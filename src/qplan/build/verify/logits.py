"""Judges a quantised decoder's logits row by row, against the noise that simulated rounding gives each row.

A few rows are ill-conditioned. At the first token, many models write a huge value into the residual stream
and later cancel it, so that the least rounding changes those logits beyond recognition. Such rows neither
loosen the limit of the others, nor pass unchecked: each is held to its own noise.

In a mixture of experts, rounding may also tip a router's near tie, and no simulation can tell which way.
Such a row is judged only among the medians, and the rows after it, which read its keys, by no more than it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qplan.build.verify.reference import ENOUGH_FOR_RMS, MARGIN, RMS_MARGIN, WIDEST_TOLERANCE, Reference
from qplan.build.verify.routing import RouterScores, near_ties
from qplan.errors import MismatchError
from qplan.runtime.check import TOLERANCE, agree_where_not_finite, largest
from qplan.runtime.engines.base import Arrays

_MOST_ILL_CONDITIONED = 0.02  # of the rows, or else one of each sequence
_DRAWS = 6  # of the rounding, for a row that is over the common limit
_LEAST_FOR_MEDIAN = 5
_LEAST_UNTIED = 16  # rows. In a deep model, other routes are part of every row's noise
_CURE = "try another back end"


@dataclass(frozen=True)
class LogitsRow:
    """One token's logits, as the bundle gave them."""

    case: int
    position: int
    step: str  # the kind of pass that made it, in words
    logits: np.ndarray


@dataclass(frozen=True)
class LogitsVerdict:
    """Figures are shares of the largest expected logit."""

    error: float  # the largest, of the rows that are held to `limit`
    limit: float
    own_limits: dict[tuple[int, int], float]  # of the ill-conditioned rows, by case and position
    rerouted: int  # rows past the limit that a near tie explains


class Expected:
    """The logits due for some sequences, and how far rounding moves each row."""

    def __init__(self, reference: Reference, cases: Sequence[Arrays], what: str) -> None:
        self._reference, self.cases, self._what = reference, cases, what
        exact = [RouterScores() for _ in cases]
        self.logits = [
            reference.stored(case, scores.recording)["logits"][0]
            for case, scores in zip(cases, exact, strict=True)
        ]
        self.scale = max(map(largest, self.logits))
        self._noise, self.tied = [], []  # for each case, by position
        for case, due, scores in zip(cases, self.logits, exact, strict=True):
            rounded = reference.rounded(case, (moved := RouterScores()).recording)["logits"][0]
            self._noise.append(np.array([*map(self._errors, rounded, due)]))
            self.tied.append(near_ties(scores, moved, len(due), MARGIN))

    def judge(self, rows: Sequence[LogitsRow]) -> LogitsVerdict:
        """Raises unless the bundle's rows differ from these by no more than rounding explains."""
        peak, rms = np.array([self._errors(x.logits, self.logits[x.case][x.position]) for x in rows]).T
        noise, rms_noise = np.array([self._noise[x.case][x.position] for x in rows]).T
        tied = np.array([self.tied[x.case][x.position] for x in rows])
        most = max(len(self.cases), int(_MOST_ILL_CONDITIONED * len(rows)))
        wild = (noise > WIDEST_TOLERANCE / MARGIN) & (noise >= np.sort(noise)[-most])
        ordinary = ~wild & np.array([row.position > 0 for row in rows])
        if (ordinary & ~tied).sum() >= _LEAST_UNTIED:
            ordinary &= ~tied
        ordinary = ordinary if ordinary.any() else ~ordinary
        limit = min(WIDEST_TOLERANCE, TOLERANCE + MARGIN * float(noise[ordinary].max()))

        rerouted = _rerouted(rows, peak, tied, limit)
        over = sorted(np.flatnonzero((peak > limit) & ~rerouted).tolist(), key=lambda index: -peak[index])
        own_limits = {}
        for index in over:
            row, own = rows[index], limit
            if len(over) <= most and np.isfinite(peak[index]):
                own = TOLERANCE + MARGIN * noise[index]
                own = own if peak[index] <= own else max(own, TOLERANCE + MARGIN * self._redrawn(row))
            if peak[index] > own:
                others = f" and {len(over) - 1} more" if over[1:] else ""
                where = f"token {row.position}{others} ({row.step})"
                raise self._mismatch(where, "by", peak[index], max(own, limit), _cure(noise, limit, most))
            own_limits[row.case, row.position] = float(own)

        if (ordinary := ordinary & (peak <= limit)).sum() * rows[0].logits.size >= ENOUGH_FOR_RMS:
            self._check_mean(rms[ordinary], rms_noise[ordinary])
        if len(rows) * rows[0].logits.size >= ENOUGH_FOR_RMS:
            self._check_medians(np.array([row.step for row in rows]), rms, rms_noise)
        return LogitsVerdict(
            float(peak[peak <= limit].max(initial=0)), limit, own_limits, int(rerouted.sum())
        )

    def _check_mean(self, errors: np.ndarray, noise: np.ndarray) -> None:
        """Catches a fault that is small but everywhere."""
        error, limit = (float(np.sqrt(np.square(each).mean())) for each in (errors, noise))
        if error > (limit := TOLERANCE + RMS_MARGIN * limit):
            raise self._mismatch("all tokens", "in root mean square by", error, limit)

    def _check_medians(self, steps: np.ndarray, errors: np.ndarray, noise: np.ndarray) -> None:
        """Catches a fault in every row of one kind of pass."""
        for step in dict.fromkeys(steps):
            if (own := steps == step).sum() >= _LEAST_FOR_MEDIAN:
                limit = TOLERANCE + RMS_MARGIN * max(np.median(noise), np.median(noise[own]))
                if (error := float(np.quantile(errors[own], 0.5, method="lower"))) > limit:
                    raise self._mismatch(f"most tokens ({step})", "in root mean square by", error, limit)

    def _redrawn(self, row: LogitsRow) -> float:
        """The row's largest error under several other roundings. One draw may be small by chance."""
        case = self.cases[row.case]
        prefixes = np.repeat(case["ids"][:, : row.position + 1], _DRAWS, 0)
        due = self.logits[row.case][row.position]
        return max(self._errors(x, due)[0] for x in self._reference.redrawn({**case, "ids": prefixes}))

    def _errors(self, found: np.ndarray, due: np.ndarray) -> tuple[float, float]:
        """The largest difference, and the root mean square. What is not finite must be equal."""
        finite = np.isfinite(due)
        if found.shape != due.shape or not agree_where_not_finite(found, due):
            return np.inf, np.inf
        errors = np.abs(found[finite] - due[finite], dtype=np.float64) / self.scale
        return float(errors.max(initial=0)), float(np.sqrt(np.square(errors).sum() / due.size))

    def _mismatch(self, where: str, how: str, error: float, limit: float, cure: str = _CURE) -> MismatchError:
        return MismatchError(
            f"{self._reference.model.place}: on {self._what}, the compiled stages differ from"
            f" {self._reference.name} in the logits of {where} {how} {error:.1e} of the largest value,"
            f" over the limit of {limit:.1e}, so no bundle was written; {cure}"
        )


def _cure(noise: np.ndarray, limit: float, most: int) -> str:
    """No engine is to blame if the simulation itself has more than the `most` rows past the limit."""
    if (count := int((noise > limit).sum())) <= most:
        return _CURE
    return (
        f"simulated rounding also moves {count} of {len(noise)} tokens past it, so the model is"
        " ill-conditioned at this precision; give --cache or --weights more bits"
    )


def _rerouted(rows: Sequence[LogitsRow], errors: np.ndarray, tied: np.ndarray, limit: float) -> np.ndarray:
    """The rows past the limit that are near a tie, or err by less than an earlier one that is."""
    over = (errors > limit) & np.isfinite(errors)
    tipped = [(rows[index], errors[index]) for index in np.flatnonzero(over & tied).tolist()]
    return over & [
        any(x.case == row.case and x.position <= row.position and error <= far for x, far in tipped)
        for row, error in zip(rows, errors, strict=True)
    ]
