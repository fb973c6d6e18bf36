"""Compares what a bundle computes with its reference, in each way that its runner steps a model."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from qplan.build.emit.stage import Emitted, Verified
from qplan.build.verify.cases import Cases, Point
from qplan.build.verify.decoder_steps import TOKENS, hardened, random_cases, stepped
from qplan.build.verify.further import Judge, overflows
from qplan.build.verify.logits import Expected, LogitsRow
from qplan.build.verify.reference import (
    WIDEST_TOLERANCE,
    Reference,
    Tolerance,
    difference,
    pooled,
    rms_error,
)
from qplan.build.verify.runner import DeclinedError, Steps
from qplan.errors import MismatchError, QplanError, TraceError
from qplan.passes import heap
from qplan.passes.eager import Case, eager, shapes
from qplan.passes.model import Model, is_pretrained_model
from qplan.runtime.check import TOLERANCE, error_of, largest, save_known_answer, thinned
from qplan.runtime.engines.base import Arrays
from qplan.runtime.format.manifest import DecoderEntry, Manifest

_TEXT_TOKENS = 96  # enough for every kind of pass
_LOSSY_PASSES = 4  # such a case is also interpreted, with both sets of weights


@dataclass(frozen=True)
class VerificationReport:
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
    own: Sequence[Arrays] = (),
    suspects: Sequence[Point] = (),
) -> VerificationReport:
    """Raises unless they agree. Leaves one input and its answer in the bundle, for `run.py check`.

    `own` are real inputs, on which it is judged too. A decoder takes the first.
    `suspects` are sizes that must be among those that are tried.
    """
    if contents.decoder:
        done = _verify_decoder(reference, contents, contents.decoder, pipeline, folder, next(iter(own), None))
    else:
        done = _verify_forward(reference, contents, pipeline, folder, own, suspects)
    return replace(done, stages=tuple(emitted.verified for emitted in stages))


def _verify_decoder(
    reference: Reference,
    contents: Manifest,
    decoder: DecoderEntry,
    pipeline: Steps,
    folder: Path,
    text: Arrays | None,
) -> VerificationReport:
    given = random_cases(contents, decoder)
    length = given[0]["ids"].shape[1]
    checked = f"{length} tokens stepped through the cache"
    checked += f", and {len(given)} random sources through the encoder" if contents.encoder else ""
    known = slice(min(length, TOKENS) - 2, min(length, TOKENS))  # the rows that `run.py check` repeats

    if text is not None:
        text = {**text, "ids": text["ids"][:, :_TEXT_TOKENS]}
        checked += f", and {text['ids'].shape[1]} of {'held-out ' * reference.lossy}samples"
    if not reference.lossy:
        given = [hardened(given[0], decoder), *given[1:], *filter(None, [text])]
    cases = [(arrays, eager(reference.model, arrays)) for arrays in given]
    _check_first_token(reference.model, *cases[0])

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
        return VerificationReport(checked, worst, TOLERANCE, reference.name)

    reference.check_graph(cases)
    del cases
    groups = [Expected(reference, given, "random tokens")]
    if text is not None:
        groups.append(Expected(reference, [text], "held-out samples"))
    heap.trim()  # before the bundle is loaded
    verdicts = [
        group.judge(
            [
                LogitsRow(step.case, position, step.kind, logits)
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
    return VerificationReport(checked, nearest.error, nearest.limit, reference.name)


def _check_first_token(model: Model, arrays: Arrays, answers: list[np.ndarray]) -> None:
    """The trace is of two tokens or more. transformers' models are made to be stepped a token at a time."""
    if is_pretrained_model(model.module):
        return
    (alone,), (together,) = eager(model, {**arrays, "ids": arrays["ids"][:, :1]}), answers
    if (error := error_of(alone, together[:, :1])) > TOLERANCE:
        raise TraceError(
            f"{model.place}: its logits for one token alone differ from those for the first of several, by"
            f" {error:.1e} of the largest value, so no bundle was written; make forward treat both alike"
        )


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


def _verify_forward(
    reference: Reference,
    contents: Manifest,
    pipeline: Steps,
    folder: Path,
    own: Sequence[Arrays],
    suspects: Sequence[Point],
) -> VerificationReport:
    source = Cases(reference.model, reference.program, contents, _LOSSY_PASSES if reference.lossy else 1)
    cases = list(source.usual())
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
    judge = Judge(reference, pipeline, expected, tolerances)
    swept, hard, real = _verify_further(reference, source, judge, own, suspects)
    checked = f"{len(cases) + swept} random and {hard} hard inputs" + (f", and {real} real" if real else "")
    if judge.ill_conditioned:
        checked += f" ({judge.ill_conditioned} ill-conditioned, so held to their own rounding noise)"
    error, limit = max(results + judge.results, key=lambda result: result[0] / result[1])
    return VerificationReport(checked, error, limit, reference.name)


def _verify_further(
    reference: Reference, source: Cases, judge: Judge, own: Sequence[Arrays], suspects: Sequence[Point]
) -> tuple[int, ...]:
    """Returns how many cases were judged: at other sizes, with hard values, and of the user's."""
    swept = hard = 0
    for arrays, answers in source.swept(suspects):
        judge.judge(arrays, answers, "a random input")
        swept += 1
    for kind, arrays in source.hard():
        try:
            answers = eager(reference.model, arrays)
        except QplanError:  # the model takes no such values
            continue
        if not any(np.isnan(answer).any() for answer in answers) and not overflows(reference, arrays):
            with contextlib.suppress(DeclinedError):  # an error is no wrong answer
                judge.judge(arrays, answers, f"{kind}, in an input")
                hard += 1
    real = source.afforded(list(own))
    for arrays in real:
        judge.judge(arrays, eager(reference.model, arrays), "a sample")
    return swept, hard, len(real)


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
    save_known_answer(folder, given, answer, capped, bool(reference.program.quantised))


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
