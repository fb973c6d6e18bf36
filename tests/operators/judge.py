"""Says whether a bundle's results are PyTorch's."""

import re

import numpy as np
from torch.utils import _pytree as pytree

from operators.database import operators
from qplan.runtime.check import TOLERANCE

_SMALLEST = 1e-36  # engines flush what is nearly subnormal
_NOISE = 8  # times PyTorch's own float32 error
# PyTorch does not say which of several equal values these pick.
_ANY_OF_EQUALS = re.compile(r"topk|kthvalue|(nan)?median|mode")
# Whether their mean of an infinity is that infinity or NaN depends on the order in which PyTorch adds.
_ANY_NON_FINITE = re.compile(
    r"(var|std)_mean.*|native_\w+_norm|_native_batch_norm_legit|_softmax_backward_data"
)


def fault_in(trial, found):
    """None if all is right, and otherwise the first difference in words."""
    name = trial.call.name
    if trial.expected is None:
        return "it answers where PyTorch raises"
    for index, (ours, theirs) in enumerate(zip(found, trial.expected, strict=True)):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return f"output {index} is {ours.dtype}{list(ours.shape)}, not {theirs.dtype}{list(theirs.shape)}"
        if ours.tobytes() == theirs.tobytes():
            continue
        if operators()[name].has_nondeterministic_output or (index and _has_a_choice(name, trial)):
            continue
        if agreeing(ours, theirs, theirs).all() or _sorts_alike(trial, ours, theirs):
            continue
        right = agreeing(ours, theirs, trial.precise[index])
        if _ANY_NON_FINITE.fullmatch(name):
            right |= ~np.isfinite(ours) & ~np.isfinite(theirs)
        if not right.all():
            at = tuple(int(i) for i in np.argwhere(~right)[0])
            given = [x[at].item() for x in trial.arrays if x.shape == ours.shape]
            return f"output {index}{list(at)} is {ours[at]}, not {theirs[at]}" + f", for {given}" * bool(
                given
            )
    return None


def agreeing(found, expected, precise):
    """For each element. Floats get the compiler's tolerance, and more where float32 is itself off."""
    if expected.dtype.kind != "f":
        return (found == expected) | (found == precise)
    with np.errstate(all="ignore"):
        found, expected, precise = (
            x.astype(np.float64) for x in (found, expected, precise.astype(found.dtype))
        )
        allowed = TOLERANCE * _largest(expected) + _NOISE * _largest(expected - precise) + _SMALLEST
        return np.logical_or.reduce(
            [
                (found == x) | (np.isnan(found) & np.isnan(x)) | (abs(found - x) <= allowed)
                for x in (expected, precise)
            ]
        )


def _largest(array):
    return np.abs(array[np.isfinite(array)]).max(initial=0)


def _has_a_choice(name, trial):
    x = trial.arrays[0] if trial.arrays else np.zeros(0)
    return _ANY_OF_EQUALS.fullmatch(name) and len(np.unique(x)) < x.size


def _sorts_alike(trial, ours, theirs):
    """Whether both are orders that sort a vector. Unless asked to, PyTorch sorts a long one unstably."""
    if trial.call.name not in ("sort", "argsort") or ours.dtype != np.int64 or ours.ndim != 1:
        return False
    x, (_, options) = trial.arrays[0], pytree.tree_unflatten(trial.call.leaves, trial.call.structure)
    is_order = np.array_equal(np.sort(ours), np.arange(x.size))
    return is_order and not options.get("stable") and np.array_equal(x[ours], x[theirs], equal_nan=True)
