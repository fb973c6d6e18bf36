"""Compares one result with its reference, and says whether the engine or the trace is to blame."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from qplan.build.verify.reference import (
    WIDEST_TOLERANCE,
    Reference,
    Tolerance,
    difference,
    rms_error,
)
from qplan.errors import MismatchError
from qplan.passes.eager import Case
from qplan.runtime.check import error_of, save_known_answer
from qplan.runtime.engines.base import Arrays


@contextlib.contextmanager
def blaming(reference: Reference, cases: Sequence[Case]) -> Iterator[None]:
    """Turns a mismatch into a `TraceError` if the traced graph is wrong. A quantised one was checked."""
    try:
        yield
    except MismatchError as error:
        try:
            if not reference.quantised:
                reference.check_graph(cases)
        except (RuntimeError, IndexError):  # there is no telling, so the model may be the cause
            raise MismatchError(f"{error}, and check that forward keeps no state between calls") from None
        raise


def save_answer(
    reference: Reference, folder: Path, given: Arrays, answer: Arrays, allowed: dict[str, float]
) -> None:
    """Leaves the known answer in the bundle, for `run.py check`."""
    capped = {name: min(tolerance, WIDEST_TOLERANCE) for name, tolerance in allowed.items()}
    save_known_answer(folder, given, answer, capped, bool(reference.program.quantised))


def compare(
    reference: Reference, found: np.ndarray, expected: np.ndarray, tolerance: Tolerance, what: str
) -> float:
    """Returns the error, or raises if it is over the tolerance. `what` names the result."""
    if (error := error_of(found, expected)) > tolerance.largest:
        how, cure = difference(found, expected, error, tolerance.largest)
    elif tolerance.rms is not None and (rms := rms_error(found, expected)) > tolerance.rms:
        how, cure = difference(found, expected, rms, tolerance.rms)
        how = f"in root mean square {how}"
    else:
        return error
    # A cause in the model that changes values shows in its traced graph too, which `blaming` asks.
    hint = f", and {cure}" if found.shape != expected.shape else ""
    raise MismatchError(
        f"{reference.model.place}: the compiled stages differ from {reference.name} in {what} {how},"
        f" so no bundle was written; try another back end{hint}"
    )
