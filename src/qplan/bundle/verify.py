"""Compares what a bundle computes with its reference, in each way that its runner steps a model."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from qplan.bundle.decoder_steps import TOKENS, random_cases, stepped
from qplan.bundle.lossy.logits import Expected, Row
from qplan.bundle.reference import (
    WIDEST_TOLERANCE,
    Case,
    Reference,
    Tolerance,
    answerable,
    difference,
    eager,
    pooled,
    rms_error,
    shapes,
)
from qplan.bundle.runner import Steps
from qplan.bundle.stage import Emitted, Verified
from qplan.errors import MismatchError, QplanError
from qplan.passes import heap
from qplan.passes.canonical.lookups import computed_indices
from qplan.passes.model import Model
from qplan.passes.program import Program
from qplan.runtime import inputs
from qplan.runtime.check import TOLERANCE, error_of, largest, save_known_answer, thinned
from qplan.runtime.engines.base import Arrays
from qplan.runtime.manifest import Decoder, Manifest

_TEXT_TOKENS = 96  # enough for every kind of pass


@dataclass(frozen=True)
class Verification:
    checked: str
    error: float  # the nearest to its tolerance, relative to the output's largest magnitude
    tolerance: float
    reference: str
    stages: tuple[Verified, ...] = ()


def verify(
    reference: Reference,
    contents: Manifest,
    pipeline: Steps,
    folder: Path,
    stages: Sequence[Emitted] = (),
    text: Arrays | None = None,
) -> Verification:
    """Raises unless they agree. Leaves one input and its answer in the bundle, for `run.py check`.

    `text` is a real case, on which a quantised decoder is judged too.
    """
    if contents.decoder:
        done = _verify_decoder(reference, contents, contents.decoder, pipeline, folder, text)
    else:
        done = _verify_forward(reference, contents, pipeline, folder)
    return replace(done, stages=tuple(emitted.verified for emitted in stages))


def _verify_decoder(
    reference: Reference,
    contents: Manifest,
    decoder: Decoder,
    pipeline: Steps,
    folder: Path,
    text: Arrays | None,
) -> Verification:
    given = random_cases(contents, decoder)
    cases = [(arrays, eager(reference.model, arrays)) for arrays in given]
    length = given[0]["ids"].shape[1]
    checked = f"{length} tokens stepped through the cache"
    checked += f", and {len(given)} random sources through the encoder" if contents.encoder else ""
    known = slice(min(length, TOKENS) - 2, min(length, TOKENS))  # the rows that `run.py check` repeats

    def question() -> Arrays:
        return {**given[0], "ids": given[0]["ids"][0, : known.stop]}

    if not reference.lossy:
        with _blaming(reference, cases):
            worst = max(
                _compare(
                    reference, step.logits, cases[step.case][1][0][0, step.places], Tolerance(), step.what
                )
                for step in stepped(pipeline, contents, decoder, given)
            )
        _save(reference, folder, question(), {"logits": cases[0][1][0][0, known]}, {"logits": TOLERANCE})
        return Verification(checked, worst, TOLERANCE, reference.name)

    reference.check_graph(cases)
    del cases
    groups = [Expected(reference, given, "random tokens")]
    if text is not None:
        ids = text["ids"][:, :_TEXT_TOKENS]
        groups.append(Expected(reference, [{**text, "ids": ids}], "held-out samples"))
        checked += f", and {ids.shape[1]} of held-out samples"
    heap.trim()  # before the bundle is loaded
    verdicts = [
        group.judge(
            [
                Row(step.case, position, step.kind, logits)
                for step in stepped(pipeline, contents, decoder, group.cases)
                for position, logits in zip(step.places, step.logits, strict=True)
            ]
        )
        for group in groups
    ]
    if places := sorted({position for verdict in verdicts for _, position in verdict.own_limits}):
        checked += (
            f" (token {', '.join(map(str, places))}: ill-conditioned, so held to its own rounding noise)"
        )
    if rerouted := sum(verdict.rerouted for verdict in verdicts):
        checked += f" ({rerouted} tokens at or after a router's near tie are judged only by the median)"
    # A device may break a tie in another way than this machine did.
    stops = (stop for stop in range(known.stop, 1, -1) if not groups[0].tied[0][stop - 2 : stop].any())
    known = next((slice(stop - 2, stop) for stop in stops), known)
    first, answer = verdicts[0], groups[0].logits[0][known]
    limit = max(
        first.own_limits.get((0, position), first.limit) for position in range(known.start, known.stop)
    )
    allowed = limit * groups[0].scale / largest(thinned(answer))
    _save(reference, folder, question(), {"logits": answer}, {"logits": allowed})
    nearest = max(verdicts, key=lambda verdict: verdict.error / verdict.limit)
    return Verification(checked, nearest.error, nearest.limit, reference.name)


@contextlib.contextmanager
def _blaming(reference: Reference, cases: Sequence[Case]) -> Iterator[None]:
    """A mismatch is the engines' only if the traced graph is right. A lossy one has been checked already."""
    try:
        yield
    except MismatchError as error:
        try:
            if not reference.lossy:
                reference.check_graph(cases)
        except (RuntimeError, IndexError):  # there is no telling, so the model may be the cause
            raise MismatchError(f"{error}, and check that forward keeps no state between calls") from None
        raise


def _verify_forward(reference: Reference, contents: Manifest, pipeline: Steps, folder: Path) -> Verification:
    cases = list(_forward_cases(reference.model, reference.program, contents))
    expected, tolerances = reference.expect(cases)
    found = [{name: array.copy() for name, array in pipeline.forward(arrays).items()} for arrays, _ in cases]
    results = []
    for name, tolerance in tolerances.items():
        parts = [
            (ours[name], theirs[name], f"`{name}` for {shapes(arrays)}")
            for ours, theirs, (arrays, _) in zip(found, expected, cases, strict=True)
        ]
        if reference.lossy and all(ours.shape == theirs.shape for ours, theirs, _ in parts):
            parts = [(pooled(found, name), pooled(expected, name), f"`{name}`")]
        with _blaming(reference, cases):
            results += [
                (_compare(reference, ours, theirs, tolerance, what), tolerance.largest)
                for ours, theirs, what in parts
            ]
    allowed = [_rescaled(reference, answer, expected, tolerances) for answer in expected]
    # The first case is small. But an answer near zero is mostly noise, and would fail the widest tolerance.
    kept = min(range(len(cases)), key=lambda index: max(WIDEST_TOLERANCE, *allowed[index].values()))
    _save(reference, folder, cases[kept][0], expected[kept], allowed[kept])
    error, limit = max(results, key=lambda result: result[0] / result[1])
    return Verification(f"{len(cases)} random inputs", error, limit, reference.name)


def _rescaled(
    reference: Reference, answer: Arrays, cases: list[Arrays], tolerances: dict[str, Tolerance]
) -> dict[str, float]:
    """A lossy tolerance is relative to all the cases. These are relative to what is kept of `answer`."""
    allowed = {name: tolerance.largest for name, tolerance in tolerances.items()}
    for name in allowed:
        if reference.lossy and answer[name].dtype.kind == "f":
            allowed[name] *= max(largest(case[name]) for case in cases) / largest(thinned(answer[name]))
    return allowed


def _save(
    reference: Reference, folder: Path, given: Arrays, answer: Arrays, allowed: dict[str, float]
) -> None:
    capped = {name: min(tolerance, WIDEST_TOLERANCE) for name, tolerance in allowed.items()}
    save_known_answer(folder, given, answer, capped, bool(reference.program.narrow))


def _forward_cases(model: Model, program: Program, contents: Manifest) -> Iterator[Case]:
    """Inputs with PyTorch's answers: at small, typical and least sizes, and with each axis at its largest."""
    axes = contents.axes
    small = {name: min(axis.high, axis.low + 2 + index) for index, (name, axis) in enumerate(axes.items())}
    least = {name: axis.low for name, axis in axes.items()}
    others = [
        inputs.typical_sizes(contents),
        least,
        *({**least, name: axis.high} for name, axis in axes.items()),
    ]
    # Even where no size varies there are two, since a second input shows up a value that tracing froze.
    for seed, sizes in enumerate([small, *{tuple(case.items()): case for case in others}.values()]):
        arrays, expected = answerable(model, inputs.sample(contents, sizes, seed))
        yield arrays, expected

    # Samples of an integer with no known range are 0 or 1, which would hide an overflow in a hash.
    hashed = computed_indices(program) - {spec.name for spec in contents.inputs if spec.limit}
    wide = {
        name: np.random.default_rng(0).integers(2**23, 2**24, array.shape, array.dtype)
        for name, array in arrays.items()
        if name in hashed and array.dtype.kind == "i"
    }
    try:
        case = answerable(model, arrays | wide) if wide else None
    except QplanError:  # the model takes no such values
        return
    if case:
        yield case


def _compare(
    reference: Reference, found: np.ndarray, expected: np.ndarray, tolerance: Tolerance, what: str
) -> float:
    if (error := error_of(found, expected)) > tolerance.largest:
        how, cure = difference(found, expected, error, tolerance.largest)
    elif tolerance.rms is not None and (rms := rms_error(found, expected)) > tolerance.rms:
        how, cure = difference(found, expected, rms, tolerance.rms)
        how = f"in root mean square {how}"
    else:
        return error
    # A cause in the model that changes values shows in its traced graph too, which `_blaming` asks.
    hint = f", and {cure}" if found.shape != expected.shape else ""
    raise MismatchError(
        f"{reference.model.place}: the compiled stages differ from {reference.name} in {what} {how},"
        f" so no bundle was written; try another back end{hint}"
    )
