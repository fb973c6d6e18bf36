"""Checks a bundle where it is installed: its files, its engines, and its answer to a known input."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from .engines import Chunk
from .errors import WrongResultError
from .executor.base import Executor
from .format.manifest import check_files
from .hosts.parts import HOSTS, files_for
from .inputs.feeds import conform
from .integrity.first_start import KNOWN_ANSWER

if TYPE_CHECKING:
    from .bundle import Bundle

TOLERANCE = 1e-3  # of an output's largest magnitude
_KEPT_VALUES = 4096  # of each output, evenly spread


def error_of(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference over the largest expected magnitude; for integers, the share that differ."""
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return float("inf")
    if expected.dtype.kind != "f":
        return float(np.mean(found != expected)) if expected.size else 0.0
    if not agree_where_not_finite(found, expected):
        return float("inf")
    finite = np.isfinite(expected)
    return float(np.abs(found[finite] - expected[finite]).max(initial=0)) / largest(expected)


def agree_where_not_finite(found: np.ndarray, expected: np.ndarray) -> bool:
    """Whether both have NaN and each infinity in the same places."""
    finite = np.isfinite(expected)
    same = np.array_equal(found[~finite], expected[~finite], equal_nan=True)
    return same and bool(np.isfinite(found[finite]).all())


def largest(array: np.ndarray) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=np.finfo(np.float32).tiny))


def save_known_answer(
    folder: Path,
    inputs: Mapping[str, np.ndarray],
    outputs: Mapping[str, np.ndarray],
    tolerances: Mapping[str, float],
    quantised: bool,
) -> None:
    """A decoder's input is `ids`, and its output the logits of the last two of them.

    Outputs with no tolerance are not checked.
    `quantised`: PyTorch gave the answer with the weights as stored, rather than the model's own.
    """
    arrays = {f"in.{name}": array for name, array in inputs.items()}
    arrays |= {f"out.{name}": thinned(outputs[name]) for name in tolerances}
    arrays |= {f"tolerance.{name}": np.array(tolerance) for name, tolerance in tolerances.items()}
    np.savez(folder / KNOWN_ANSWER, allow_pickle=False, narrowed=quantised, **arrays)


def check(bundle: "Bundle") -> Iterator[str]:
    """Yields a line for each thing that is right, and raises at the first that is not."""
    folder, manifest = bundle.folder, bundle.manifest
    # A runner may have been given no weights. Each worker checks its own as it starts.
    files = manifest.files if (folder / HOSTS).exists() else files_for(folder, manifest, None)
    bundle.files.verify(bundle.files.listed, afresh=True)
    check_files(folder, {name: files[name] for name in files if name not in bundle.files.listed}, hashes=True)
    yield f"{len(files)} files match their hashes"
    if manifest.deployment:
        from .supervision.start import each_plan

        for name, pipeline in each_plan(bundle.pipeline):
            yield from (f"{name}: {line}" for line in check_plan(bundle, pipeline))
    else:
        yield from check_plan(bundle, bundle.pipeline)
    if manifest.decoder and manifest.decoder.draft:
        yield from (f"draft: {line}" for line in check(type(bundle)(folder / manifest.decoder.draft)))


def check_plan(bundle: "Bundle", pipeline: Executor) -> Iterator[str]:
    for engine in pipeline.engines:
        yield f"{engine.stage.place} loads"
    with np.load(bundle.files.folder / KNOWN_ANSWER) as known:
        inputs = {name[3:]: known[name] for name in known if name.startswith("in.")}
        if bundle.manifest.encoder:
            pipeline.encode(0, inputs["source"])
        if bundle.manifest.decoder:
            *prompt, last = inputs["ids"].tolist()
            rows = [
                pipeline.step(prompt, [Chunk(0, 0, len(prompt))]),
                pipeline.step([last], [Chunk(0, len(prompt), 1)]),
            ]
            outputs = {"logits": np.concatenate(rows)}
        else:
            outputs = pipeline.forward(conform(bundle.manifest, inputs))
        results = [
            (error_of(thinned(array), known[f"out.{name}"]), float(known[f"tolerance.{name}"]), name)
            for name, array in outputs.items()
            if f"out.{name}" in known
        ]
        how = " with the stored weights" if known["narrowed"] else ""
    worst, tolerance, name = max(results, key=lambda result: result[0] / result[1])
    if worst > tolerance:
        raise WrongResultError(
            f"for the known input, `{name}` differs from PyTorch's{how} by {worst:.1e} of its largest value,"
            f" over the limit of {tolerance:.1e}; install the engines in requirements.txt, or compile on this"
            " machine"
        )
    yield (
        f"the known input gives PyTorch's answer{how}, to {worst:.1e} of its largest value"
        f" (limit {tolerance:.1e})"
    )


def thinned(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1)[:: array.size // _KEPT_VALUES + 1]
