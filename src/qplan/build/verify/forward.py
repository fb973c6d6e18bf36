"""Verifies the phase `forward`: at many sizes, on hard values, and on the user's own inputs."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from qplan.build.verify.cases import Cases, Point
from qplan.build.verify.compare import blaming, compare, save_answer
from qplan.build.verify.further import Judge, overflows
from qplan.build.verify.reference import (
    WIDEST_TOLERANCE,
    Reference,
    Tolerance,
    pooled,
)
from qplan.build.verify.runner import DeclinedError, Steps
from qplan.data.summary import Verification
from qplan.errors import QplanError
from qplan.passes.eager import eager, shapes
from qplan.runtime.check import largest, thinned
from qplan.runtime.engines.base import Arrays
from qplan.runtime.format.manifest import Manifest

_QUANTISED_PASSES = 4  # such a case is also interpreted, with both sets of weights


def verify_forward(
    reference: Reference,
    contents: Manifest,
    pipeline: Steps,
    folder: Path,
    own: Sequence[Arrays],
    suspects: Sequence[Point],
) -> Verification:
    made = Cases(
        reference.model, reference.program, contents, _QUANTISED_PASSES if reference.quantised else 1
    )
    cases = list(made.usual())
    expected, tolerances = reference.expect(cases)
    found = [{name: array.copy() for name, array in pipeline.forward(arrays).items()} for arrays, _ in cases]
    results = []
    for name, tolerance in tolerances.items():
        parts = [
            (ours[name], theirs[name], f"`{name}` for {shapes(arrays)}")
            for ours, theirs, (arrays, _) in zip(found, expected, cases, strict=True)
        ]
        if reference.quantised and all(ours.shape == theirs.shape for ours, theirs, _ in parts):
            parts = [(pooled(found, name), pooled(expected, name), f"`{name}`")]
        with blaming(reference, cases):
            results += [
                (compare(reference, ours, theirs, tolerance, what), tolerance.largest)
                for ours, theirs, what in parts
            ]
    allowed = [_rescaled(reference, answer, expected, tolerances) for answer in expected]
    # The first case is small. But an answer near zero is mostly noise, and would fail the widest tolerance.
    kept = min(range(len(cases)), key=lambda index: max(WIDEST_TOLERANCE, *allowed[index].values()))
    save_answer(reference, folder, cases[kept][0], expected[kept], allowed[kept])
    judge = Judge(reference, pipeline, expected, tolerances)
    swept, hard, real = _verify_further(reference, made, judge, own, suspects)
    checked = f"{len(cases) + swept} random and {hard} hard inputs" + (f", and {real} real" if real else "")
    if judge.ill_conditioned:
        checked += f" ({judge.ill_conditioned} ill-conditioned, so held to their own rounding noise)"
    error, limit = max(results + judge.results, key=lambda result: result[0] / result[1])
    return Verification(checked=checked, error=error, tolerance=limit, reference=reference.name)


def _verify_further(
    reference: Reference, made: Cases, judge: Judge, own: Sequence[Arrays], suspects: Sequence[Point]
) -> tuple[int, ...]:
    """Returns how many cases were judged: at other sizes, with hard values, and of the user's."""
    swept = hard = 0
    for arrays, answers in made.swept(suspects):
        judge.judge(arrays, answers, "a random input")
        swept += 1
    for kind, arrays in made.hard():
        try:
            answers = eager(reference.model, arrays)
        except QplanError:  # the model takes no such values
            continue
        if not any(np.isnan(answer).any() for answer in answers) and not overflows(reference, arrays):
            with contextlib.suppress(DeclinedError):  # an error is no wrong answer
                judge.judge(arrays, answers, f"{kind}, in an input")
                hard += 1
    real = made.afforded(list(own))
    for arrays in real:
        judge.judge(arrays, eager(reference.model, arrays), "a sample")
    return swept, hard, len(real)


def _rescaled(
    reference: Reference, answer: Arrays, cases: list[Arrays], tolerances: dict[str, Tolerance]
) -> dict[str, float]:
    """The tolerances relative to what is kept of `answer`, where a quantised one was to all the cases."""
    allowed = {name: tolerance.largest for name, tolerance in tolerances.items()}
    for name in allowed:
        if reference.quantised and answer[name].dtype.kind == "f":
            allowed[name] *= max(largest(case[name]) for case in cases) / largest(thinned(answer[name]))
    return allowed
