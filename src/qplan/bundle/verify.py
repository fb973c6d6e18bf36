"""Runs the emitted stages against their reference, through the runtime that the bundle will use."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from qplan.bundle.reference import Reference, answerable, eager, pooled, shapes
from qplan.errors import EngineError, MismatchError, QplanError
from qplan.passes.canonical.lookups import computed_indices
from qplan.passes.model import Model
from qplan.passes.program import Program
from qplan.runtime import inputs
from qplan.runtime.check import error_of, largest, save_known_answer, thinned
from qplan.runtime.engines import Chunk
from qplan.runtime.engines.base import Arrays
from qplan.runtime.errors import BundleError, WrongResultError
from qplan.runtime.manifest import Decoder, Manifest
from qplan.runtime.pipeline import DECODE, PREFILL, Pipeline

_TOKENS = 48
_LONGEST_WINDOW = 1024  # a longer one is read from the mask when tracing, and not run past here
_SINGLE_STEPS = 8


@dataclass(frozen=True)
class Verification:
    checked: str
    error: float  # the nearest to its tolerance, relative to the output's largest magnitude
    tolerance: float
    reference: str
    twins: tuple[str, ...] = ()  # stages built for another CPU, whose twins ran in their place


@contextlib.contextmanager
def running(model: Model, contents: Manifest, folder: Path) -> Iterator[Pipeline]:
    """The emitted stages, with the runtime's errors turned into the compiler's."""
    try:
        yield Pipeline(folder, contents)
    except WrongResultError as error:
        raise MismatchError(
            f"{model.place}: {str(error).partition(';')[0]}; no bundle was written"
        ) from error
    except BundleError as error:
        raise EngineError(f"{model.place}: {error}; try another back end for that device") from error


def verify(reference: Reference, contents: Manifest, pipeline: Pipeline, folder: Path) -> Verification:
    """Raises unless they agree. Leaves one input and its answer in the bundle, for `run.py check`."""
    if contents.decoder:
        done = _verify_decoder(reference, contents, contents.decoder, pipeline, folder)
    else:
        done = _verify_forward(reference, contents, pipeline, folder)
    twinned = (stage.name for stage in contents.stages if len(stage.options.get("libraries", ())) > 1)
    return replace(done, twins=tuple(twinned))


def _verify_decoder(
    reference: Reference, contents: Manifest, decoder: Decoder, pipeline: Pipeline, folder: Path
) -> Verification:
    windows = [cache.window or 0 for stage in contents.stages for cache in stage.caches]
    past_window = max(
        (window + 2 * _SINGLE_STEPS for window in windows if window <= _LONGEST_WINDOW), default=0
    )
    length = min(decoder.max_context, max(_TOKENS, past_window))
    ids = np.random.default_rng(0).integers(0, decoder.vocabulary, length)
    arrays = {"ids": ids[None]}
    (outputs,), tolerances = reference.expect([(arrays, eager(reference.model, arrays))])
    expected, tolerance = outputs["logits"][0], tolerances["logits"]
    # A prefill, several tokens on top of a cache in each phase (as a draft is), then one token at a time.
    singly = max(1, length - _SINGLE_STEPS)
    edges = sorted({0, singly // 3, 2 * singly // 3, *range(singly, length + 1)})
    found = [
        pipeline.step(ids[start:stop].tolist(), [Chunk(0, start, stop - start, stop - start)], phase).copy()
        for start, stop in pairwise(edges)
        for phase in [PREFILL if start < max(1, 2 * singly // 3) else DECODE]
    ]
    # Rounding noise was measured against the largest of all the logits, so a lossy error is too.
    spans = [(0, length)] if reference.lossy else list(pairwise(edges))
    worst = max(
        _compare(
            reference,
            np.concatenate(found)[a:b],
            expected[a:b],
            tolerance,
            f"the logits of tokens {a} to {b - 1}",
        )
        for a, b in spans
    )
    known = min(length, _TOKENS)
    _save(
        reference,
        folder,
        {"ids": ids[:known]},
        {"logits": expected[known - 2 : known]},
        [outputs],
        tolerances,
    )
    return Verification(f"{length} tokens stepped through the cache", worst, tolerance, reference.name)


def _verify_forward(
    reference: Reference, contents: Manifest, pipeline: Pipeline, folder: Path
) -> Verification:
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
        results += [
            (_compare(reference, ours, theirs, tolerance, what), tolerance) for ours, theirs, what in parts
        ]
    _save(reference, folder, cases[0][0], expected[0], expected, tolerances)
    error, tolerance = max(results, key=lambda result: result[0] / result[1])
    return Verification(f"{len(cases)} random inputs", error, tolerance, reference.name)


def _save(
    reference: Reference,
    folder: Path,
    given: Arrays,
    answer: Arrays,
    cases: list[Arrays],
    tolerances: dict[str, float],
) -> None:
    """A lossy tolerance is relative to all the cases, so it is rescaled to the part that is kept."""
    allowed = dict(tolerances)
    for name in tolerances:
        if reference.lossy and answer[name].dtype.kind == "f":
            allowed[name] *= largest(pooled(cases, name)) / largest(thinned(answer[name]))
    save_known_answer(folder, given, answer, allowed, bool(reference.program.narrow))


def _forward_cases(
    model: Model, program: Program, contents: Manifest
) -> Iterator[tuple[Arrays, list[np.ndarray]]]:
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
    reference: Reference, found: np.ndarray, expected: np.ndarray, tolerance: float, what: str
) -> float:
    error = error_of(found, expected)
    if error > tolerance:
        same_form = (found.shape, found.dtype) == (expected.shape, expected.dtype)
        difference = (
            f"by {error:.1e} of the largest value, over the limit of {tolerance:.1e}"
            if same_form
            else f"as {found.dtype}{list(found.shape)} against {expected.dtype}{list(expected.shape)}"
        )
        cure = "try another back end, and check that forward " + (
            "keeps no state between calls" if same_form else "does not squeeze a dynamic axis"
        )
        raise MismatchError(
            f"{reference.model.place}: the compiled stages differ from {reference.name} in {what}"
            f" {difference}, so no bundle was written; {cure}"
        )
    return error
