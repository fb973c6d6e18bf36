"""Judges a bundle on the cases beyond the usual ones: other sizes, hard values and the user's own inputs.

Some of these are ill-conditioned, or have an answer near zero, so each may earn a wider limit of its own.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from qplan.build.verify.conditioning import redrawn
from qplan.build.verify.reference import MARGIN, Reference, Tolerance, difference, interpreted
from qplan.build.verify.runner import Steps
from qplan.errors import MismatchError, QplanError, TraceError
from qplan.passes.eager import eager, shapes
from qplan.passes.program import Program
from qplan.runtime.check import TOLERANCE, error_of, largest
from qplan.runtime.engines.base import Arrays

# An answer that is smaller than this share of the usual ones is mostly their rounding error.
_LEAST_SHARE = 1e-2
_NUDGES = 8
_QUANTISED_ROOM = 2  # of many cases, one will be noisier than the few that set the limit


class Judge:
    """Judges further cases, by the outputs of the `usual` ones and the `tolerances` that those met."""

    def __init__(
        self,
        reference: Reference,
        pipeline: Steps,
        usual: Sequence[Arrays],
        tolerances: Mapping[str, Tolerance],
    ) -> None:
        self._reference, self._pipeline = reference, pipeline
        self._scales = {name: max(largest(_floats(case[name])) for case in usual) for name in usual[0]}
        room = _QUANTISED_ROOM if reference.quantised else 1
        self._limits = {name: room * tolerance.largest for name, tolerance in tolerances.items()}
        self.results: list[tuple[float, float]] = []  # errors, with the common limits that they met
        self.ill_conditioned = 0

    def judge(self, arrays: Arrays, answers: Sequence[np.ndarray], kind: str) -> None:
        """Raises unless the bundle gives `answers`, which are eager PyTorch's."""
        reference, program = self._reference, self._reference.program
        expected = dict(zip(program.output_names, answers, strict=True))
        found = {name: array.copy() for name, array in self._pipeline.forward(arrays).items()}
        if reference.quantised:
            self._check_graph(arrays, expected, kind)
            expected = reference.stored(arrays)
        share = 1 if reference.quantised else _LEAST_SHARE
        errors = {name: self._error(name, found, expected, share) for name in self._limits}
        self.results += [
            (errors[name], limit) for name, limit in self._limits.items() if errors[name] <= limit
        ]
        if not (over := {name: error for name, error in errors.items() if error > self._limits[name]}):
            return
        if fault := self._unexplained(
            program, arrays, found, expected, self._rounded(arrays, expected, over)
        ):
            if not reference.quantised:
                self._check_graph(arrays, expected, kind)
            name, limit = fault
            how, _ = difference(found[name], expected[name], errors[name], limit)
            raise MismatchError(
                f"{reference.model.place}: the compiled stages differ from {reference.name} in `{name}` for"
                f" {kind} of {shapes(arrays)} {how}, so no bundle was written; try another back end"
            )
        self.ill_conditioned += 1

    def _check_graph(self, arrays: Arrays, expected: Arrays, kind: str) -> None:
        program = dataclasses.replace(self._reference.program, quantised={}, activations={})
        found = interpreted(program, arrays)
        if fault := self._unexplained(program, arrays, found, expected, dict.fromkeys(found, TOLERANCE)):
            name, limit = fault
            error = self._error(name, found, expected, _LEAST_SHARE)
            how, _ = difference(found[name], expected[name], error, limit)
            raise TraceError(
                f"{program.place}: the traced graph differs from PyTorch in `{name}` for {kind} of"
                f" {shapes(arrays)} {how}, so no bundle was written; check that forward keeps no state"
                " between calls, and does the same while it is traced"
            )

    def _rounded(self, arrays: Arrays, expected: Arrays, names: Mapping[str, float]) -> dict[str, float]:
        """The limits of those outputs, given what a quantised engine's rounding does to this very case."""
        if not self._reference.quantised:
            return {name: self._limits[name] for name in names}
        rounded = self._reference.rounded(arrays)
        noise = {name: self._error(name, rounded, expected, 1) for name in names}
        return {name: self._limits[name] + _QUANTISED_ROOM * MARGIN * noise[name] for name in names}

    def _unexplained(
        self, program: Program, arrays: Arrays, found: Arrays, expected: Arrays, limits: Mapping[str, float]
    ) -> tuple[str, float] | None:
        """An output that is off by more than its limit and its own fp32 noise, with the limit that it had."""
        share = 1 if program.quantised else _LEAST_SHARE
        over = {name: self._error(name, found, expected, share) for name in limits}
        over = {name: error for name, error in over.items() if error > limits[name]}
        if misshapen := [name for name in over if found[name].shape != expected[name].shape]:
            return misshapen[0], limits[misshapen[0]]
        widest, plain = dict(limits), interpreted(program, arrays) if over else {}
        draws = itertools.chain(
            ((draw, plain) for draw in redrawn(program, arrays)),
            ((draw, expected) for draw in self._nudged(program, arrays, expected)),
        )
        for draw, base in draws if over else ():
            for name in over:
                widest[name] = max(widest[name], limits[name] + MARGIN * self._error(name, draw, base, share))
            if not (over := {name: error for name, error in over.items() if error > widest[name]}):
                break
        return next(((name, widest[name]) for name in over), None)

    def _nudged(self, program: Program, arrays: Arrays, expected: Arrays) -> Iterator[Arrays]:
        """PyTorch's answers to inputs a few bits larger, for the outputs that are nearly zero.

        Such an answer may be only PyTorch's own rounding, as for the norm of a constant, which is 0.
        """
        small = [
            name for name, x in expected.items() if largest(_floats(x)) < _LEAST_SHARE * self._scales[name]
        ]
        for step in range(1, _NUDGES + 1) if small and not program.quantised else ():
            factor = np.float32(1 + step * 2.0**-23)
            moved = {name: np.asarray(x * factor) if x.dtype.kind == "f" else x for name, x in arrays.items()}
            answers = dict(zip(program.output_names, eager(self._reference.model, moved), strict=True))
            yield {**expected, **{name: answers[name] for name in small}}

    def _error(self, name: str, found: Arrays, expected: Arrays, share: float) -> float:
        """Over the output's largest magnitude, or over `share` of its usual one if that is more."""
        error = error_of(found[name], expected[name])
        if expected[name].dtype.kind != "f" or not np.isfinite(error):
            return error
        own = largest(expected[name])
        return error * own / max(own, share * self._scales[name])


def overflows(reference: Reference, arrays: Arrays) -> bool:
    """Whether a device that computes in fp16 could not take them. Its runner says so, and answers nothing."""
    try:
        if reference.halved:
            reference.rounded(arrays)
    except QplanError:
        return True
    return False


def _floats(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.kind == "f" else np.ones(1)
