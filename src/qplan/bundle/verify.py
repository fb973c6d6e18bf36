"""Runs the emitted stages against eager PyTorch, through the runtime that the bundle will use."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch.utils import _pytree as pytree

from qplan.errors import MismatchError, QplanError, first_line
from qplan.passes.model import Model
from qplan.passes.quiet import quiet
from qplan.runtime import inputs
from qplan.runtime.check import TOLERANCE, error_of, save_known_answer
from qplan.runtime.engines import Chunk
from qplan.runtime.errors import BundleError, WrongResultError
from qplan.runtime.manifest import Decoder, Manifest
from qplan.runtime.pipeline import Pipeline

_TOKENS = 48
_LONGEST_WINDOW = 1024  # a longer one is read from the mask when tracing, and not run past here
_SINGLE_STEPS = 8


@dataclass(frozen=True)
class Verification:
    checked: str
    error: float  # the worst, relative to the output's largest magnitude
    tolerance: float = TOLERANCE


def verify(model: Model, contents: Manifest, folder: Path) -> Verification:
    """Raises unless they agree. Leaves one input and PyTorch's answer in the bundle, for `run.py check`."""
    try:
        pipeline = Pipeline(folder, contents)
        if contents.decoder:
            return _verify_decoder(model, contents, contents.decoder, pipeline, folder)
        return _verify_forward(model, contents, pipeline, folder)
    except WrongResultError as error:
        raise MismatchError(
            f"{model.place}: {str(error).partition(';')[0]}; no bundle was written"
        ) from error
    except BundleError as error:
        raise QplanError(f"{model.place}: {error}; try another back end for that device") from error


def _verify_decoder(
    model: Model, contents: Manifest, decoder: Decoder, pipeline: Pipeline, folder: Path
) -> Verification:
    windows = [cache.window or 0 for stage in contents.stages for cache in stage.caches]
    past_window = max(
        (window + 2 * _SINGLE_STEPS for window in windows if window <= _LONGEST_WINDOW), default=0
    )
    length = min(decoder.max_context, max(_TOKENS, past_window))
    ids = np.random.default_rng(0).integers(0, decoder.vocabulary, length)
    expected = _eager(model, {"ids": ids[None]})[0][0]
    # A prefill, then several tokens on top of a cache, then one token at a time.
    singly = max(1, length - _SINGLE_STEPS)
    worst = 0.0
    for start, stop in pairwise(sorted({0, singly // 3, *range(singly, length + 1)})):
        found = pipeline.step(ids[start:stop].tolist(), [Chunk(0, start, stop - start, stop - start)])
        worst = max(
            worst, _compare(model, found, expected[start:stop], f"the logits of tokens {start} to {stop - 1}")
        )
    known = min(length, _TOKENS)
    save_known_answer(folder, {"ids": ids[:known]}, {"logits": expected[known - 2 : known]})
    return Verification(f"{length} tokens stepped through the cache", worst)


def _verify_forward(model: Model, contents: Manifest, pipeline: Pipeline, folder: Path) -> Verification:
    """At the typical sizes, at the smallest, and with each axis in turn at its largest."""
    smallest = {name: axis.low for name, axis in contents.axes.items()}
    mixed = {
        name: min(axis.high, axis.low + 2 + index) for index, (name, axis) in enumerate(contents.axes.items())
    }
    cases = [
        mixed,
        inputs.typical_sizes(contents),
        smallest,
        *({**smallest, name: axis.high} for name, axis in contents.axes.items()),
    ]
    # A second input shows up a value that tracing froze, even when no size varies.
    cases = [mixed, *{tuple(case.items()): case for case in cases}.values()][1 if contents.axes else 0 :]
    worst = 0.0
    for seed, sizes in enumerate(cases):
        arrays = inputs.sample(contents, sizes, seed)
        expected = _eager(model, arrays)
        if any(np.isnan(array).any() for array in expected):  # it may take roots or logarithms of its input
            arrays = {name: np.asarray(np.abs(array)) for name, array in arrays.items()}
            expected = _eager(model, arrays)
        found = pipeline.forward(arrays)
        shapes = ", ".join(f"{name}{list(array.shape)}" for name, array in arrays.items())
        for (name, array), answer in zip(found.items(), expected, strict=True):
            if np.isnan(answer).any():
                raise QplanError(
                    f"{model.place}: PyTorch itself gives NaN in `{name}` for random inputs,"
                    " so a bundle cannot be verified; check the weights"
                )
            worst = max(worst, _compare(model, array, answer, f"`{name}` for {shapes}"))
        if seed == 0:
            save_known_answer(folder, arrays, dict(zip(found, expected, strict=True)))
    return Verification(f"{len(cases)} random inputs", worst)


def _eager(model: Model, arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    try:
        with quiet(), torch.no_grad():  # on copies: a model may change its input in place
            result = model.eager({name: torch.tensor(array) for name, array in arrays.items()})
    except Exception as error:
        shapes = ", ".join(f"{name}{list(array.shape)}" for name, array in arrays.items())
        raise QplanError(
            f"{model.place}: PyTorch itself fails on {shapes}: {first_line(error)}; narrow the inputs' ranges"
        ) from error
    return [leaf.detach().numpy() for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def _compare(model: Model, found: np.ndarray, expected: np.ndarray, what: str) -> float:
    error = error_of(found, expected)
    if error > TOLERANCE:
        same_form = (found.shape, found.dtype) == (expected.shape, expected.dtype)
        difference = (
            f"by {error:.1e} of the largest value, over the limit of {TOLERANCE:.0e}"
            if same_form
            else f"as {found.dtype}{list(found.shape)} against {expected.dtype}{list(expected.shape)}"
        )
        raise MismatchError(
            f"{model.place}: the compiled stages differ from PyTorch in {what} {difference}, so no bundle was"
            " written; try another back end, and check that forward keeps no state between calls"
        )
    return error
