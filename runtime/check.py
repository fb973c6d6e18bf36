"""Checks a bundle where it is installed: its files, its engines, and its answer to a known input."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from .errors import StageError, WrongResultError
from .executor.base import Executor
from .format.manifest import Manifest, check_files
from .hosts.parts import HOSTS, files_for
from .integrity.files import Files
from .integrity.hardware import fingerprint
from .tasks.base import TaskRunner

KNOWN_ANSWER = "check.npz"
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
    np.savez(folder / KNOWN_ANSWER, allow_pickle=False, narrowed=quantised)
    extend_known_answer(folder, inputs, outputs, tolerances)


def extend_known_answer(
    folder: Path,
    inputs: Mapping[str, np.ndarray],
    outputs: Mapping[str, np.ndarray],
    tolerances: Mapping[str, float],
) -> None:
    """Adds the inputs and outputs of one more phase."""
    with np.load(folder / KNOWN_ANSWER) as known:
        arrays = dict(known)
    arrays |= {f"in.{name}": array for name, array in inputs.items()}
    arrays |= {f"out.{name}": thinned(outputs[name]) for name in tolerances}
    arrays |= {f"tolerance.{name}": np.array(tolerance) for name, tolerance in tolerances.items()}
    np.savez(folder / KNOWN_ANSWER, allow_pickle=False, **arrays)


def check_files_of(folder: Path, manifest: Manifest, own: Files) -> str:
    """Hashes every file that is here afresh. Returns a line that says so."""
    # A runner may have been given no weights. Each worker checks its own as it starts.
    files = manifest.files if (folder / HOSTS).exists() else files_for(folder, manifest, None)
    own.verify(own.listed, afresh=True)
    check_files(folder, {name: files[name] for name in files if name not in own.listed}, hashes=True)
    return f"{len(files)} files match their hashes"


def check_plans(task: TaskRunner, executor: Executor) -> Iterator[str]:
    """Yields a line for each thing that is right in each plan, and raises at the first that is not."""
    for name, plan in executor.each_plan():
        yield from (f"{name}: {line}" if name else line for line in check_plan(task, plan))


def check_once(task: TaskRunner, executor: Executor) -> None:
    """Checks the known answer of every plan whose workers are up, the first time that a bundle runs here.

    Other hardware, engines or workers make it a first time again.
    """
    manifest, memo = task.manifest, task.files.memo
    if KNOWN_ANSWER not in manifest.files:  # it is still being built, or only serves to time an engine
        return
    if (machine := " ".join([fingerprint(manifest.stages), *executor.workers()])) in memo.machines:
        return
    passed = True
    for name, plan in executor.each_plan(only_up=True):
        try:
            list(check_plan(task, plan))
        except WrongResultError as error:
            raise WrongResultError(f"on this hardware, {f'in {name}, ' * bool(name)}{error}") from None
        except StageError:
            if not manifest.deployment:
                raise
            passed = False  # a standby plan may answer, and the next start tries again
    if passed:
        memo.machines.append(machine)
        memo.save()


def check_plan(task: TaskRunner, executor: Executor) -> Iterator[str]:
    for stage in executor.stages:
        yield f"{stage.place} loads"
    with np.load(task.files.folder / KNOWN_ANSWER) as known:
        outputs = task.run_known_input(executor, {n[3:]: known[n] for n in known if n.startswith("in.")})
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
