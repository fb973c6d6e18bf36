"""Compares what a bundle computes with its reference, in each way that its runner steps a model."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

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
from qplan.passes.canonical.lookups import computed_indices
from qplan.passes.model import Model
from qplan.passes.program import Program
from qplan.runtime import inputs
from qplan.runtime.check import error_of, largest, save_known_answer, thinned
from qplan.runtime.engines import Chunk
from qplan.runtime.engines.base import Arrays
from qplan.runtime.manifest import Decoder, Manifest
from qplan.runtime.stepping.stepper import DECODE, PREFILL

_TOKENS = 160  # engines attend to a long cache in segments, of up to 128 keys
_LONGEST_WINDOW = 1024  # a longer one is read from the mask when tracing, and not run past here
_PAST_WINDOW = 16
_BRIEF_TOKENS = 10  # of the answers to an encoder's other sources
# The last tokens: a chunk wide enough for the threaded prefill kernels, a draft, and single ones.
_CHUNK_TOKENS, _DRAFT_TOKENS, _SINGLE_TOKENS = 40, 5, 7


@dataclass(frozen=True)
class Verification:
    checked: str
    error: float  # the nearest to its tolerance, relative to the output's largest magnitude
    tolerance: float
    reference: str
    stages: tuple[Verified, ...] = ()


def verify(
    reference: Reference, contents: Manifest, pipeline: Steps, folder: Path, stages: Sequence[Emitted] = ()
) -> Verification:
    """Raises unless they agree. Leaves one input and its answer in the bundle, for `run.py check`."""
    if contents.decoder:
        done = _verify_decoder(reference, contents, contents.decoder, pipeline, folder)
    else:
        done = _verify_forward(reference, contents, pipeline, folder)
    return replace(done, stages=tuple(emitted.verified for emitted in stages))


def _verify_decoder(
    reference: Reference, contents: Manifest, decoder: Decoder, pipeline: Steps, folder: Path
) -> Verification:
    windows = [cache.window or 0 for stage in contents.stages for cache in stage.caches]
    past_window = max((window + _PAST_WINDOW for window in windows if window <= _LONGEST_WINDOW), default=0)
    length = min(decoder.max_context, max(_TOKENS, past_window))
    ids = np.random.default_rng(0).integers(0, decoder.vocabulary, length)
    first, *others = _sources(contents)
    given = [{"ids": ids[None], **first}, *({"ids": ids[None, :_BRIEF_TOKENS], **each} for each in others)]
    cases = [(arrays, eager(reference.model, arrays)) for arrays in given]
    outputs, tolerances = reference.expect(cases)
    tolerance, parts = tolerances["logits"], []
    # The least source goes first, since an engine may keep a kernel that it chose for one token.
    for arrays, expected in sorted(
        zip(given, outputs, strict=True), key=lambda pair: np.size(pair[0].get("source", 0))
    ):
        if contents.encoder:
            pipeline.encode(0, arrays["source"])
        source = f" for {shapes({contents.inputs[0].name: arrays['source']})}" if contents.encoder else ""
        parts += [
            (
                rows,
                expected["logits"][0, places],
                f"the logits of tokens {min(places)} to {max(places)}{source}",
            )
            for places, rows in _steps(pipeline, arrays["ids"][0].tolist(), decoder)
        ]
    # Rounding noise was measured against the largest of all the logits, so a lossy error is too.
    if reference.lossy:
        ours, theirs, _ = zip(*parts, strict=True)
        parts = [(np.concatenate(ours), np.concatenate(theirs), f"the logits of tokens 0 to {length - 1}")]
    with _blaming(reference, cases):
        worst = max(_compare(reference, found, due, tolerance, what) for found, due, what in parts)
    known = min(length, _TOKENS)
    answer = {"logits": outputs[0]["logits"][0, known - 2 : known]}
    allowed = _rescaled(reference, answer, outputs, tolerances)
    _save(reference, folder, {"ids": ids[:known], **first}, answer, allowed)
    checked = f"{length} tokens stepped through the cache"
    checked += f", and {len(given)} random sources through the encoder" if contents.encoder else ""
    return Verification(checked, worst, tolerance.largest, reference.name)


def _sources(contents: Manifest) -> list[Arrays]:
    """An encoder's, of a small, the least and the largest size. A second shows a result that was kept."""
    if contents.encoder is None:
        return [{}]
    axes = contents.axes.items()
    sizes = [{name: min(axis.high, axis.low + _BRIEF_TOKENS) for name, axis in axes}]
    sizes += [{name: axis.low for name, axis in axes}]
    sizes += [{name: axis.high for name, axis in axes}] if axes else []
    name = contents.inputs[0].name
    return [{"source": inputs.sample(contents, each, seed)[name]} for seed, each in enumerate(sizes)]


def _steps(pipeline: Steps, ids: list[int], decoder: Decoder) -> Iterator[tuple[list[int], np.ndarray]]:
    """Steps through `ids` in each way that the runner does. Yields each step's positions and their logits."""
    last = len(ids) - 1
    singles = max(1, len(ids) - _SINGLE_TOKENS)
    draft = max(1, singles - _DRAFT_TOKENS)
    chunk = max(draft // 2, draft - _CHUNK_TOKENS)
    edges = sorted({*range(0, chunk, decoder.prefill_chunk), chunk, draft, *range(singles, last + 1)})
    for start, stop in pairwise(edges):
        whole = Chunk(0, start, stop - start, stop - start)
        logits = pipeline.step(ids[start:stop], [whole], PREFILL if start < draft else DECODE)
        yield list(range(start, stop)), logits.copy()
    # Slot 0 takes other tokens and rewinds, so that the fork goes wrong if it reads that slot's cache.
    pipeline.fork(0, 1)
    others = [(token + 1) % decoder.vocabulary for token in ids[singles:]]
    pipeline.step(others, [Chunk(0, singles, len(others))], DECODE)
    both = [Chunk(0, singles, 1), Chunk(1, last, 1)]
    yield [singles, last], pipeline.step([ids[singles], ids[last]], both, DECODE).copy()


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
