"""Runs a model in eager PyTorch, whose answers are the ones that a bundle must give."""

import numpy as np
import torch
from torch.utils import _pytree as pytree

from qplan.errors import QplanError, first_line
from qplan.passes.lazy import dense
from qplan.passes.model import Model
from qplan.passes.quiet import quiet

Arrays = dict[str, np.ndarray]  # by name
Case = tuple[Arrays, list[np.ndarray]]  # inputs, with eager PyTorch's answers


def eager(model: Model, arrays: Arrays) -> list[np.ndarray]:
    try:
        with quiet(), torch.no_grad():  # on copies: a model may change its input in place
            result = model.eager({name: torch.tensor(array) for name, array in arrays.items()})
    except Exception as error:
        raise QplanError(
            f"{model.place}: PyTorch itself fails on {shapes(arrays)}: {first_line(error)};"
            " narrow the inputs' ranges"
        ) from error
    return [
        dense(leaf).detach().numpy() for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)
    ]


def answerable(model: Model, arrays: Arrays) -> Case:
    """The arrays, or a variant of them that the model can answer, with its answers.

    A model may take roots of its input, or read True as padding and find nothing left.
    """
    positive = {name: np.asarray(np.abs(array)) for name, array in arrays.items()}
    inverted = {
        name: np.asarray(~array) if array.dtype == bool else array for name, array in positive.items()
    }
    failure = QplanError(
        f"{model.place}: PyTorch itself gives NaN for random inputs of {shapes(arrays)},"
        " so a bundle cannot be verified; check the weights"
    )
    for attempt in (arrays, positive, inverted):
        try:
            expected = eager(model, attempt)
        except QplanError as error:
            failure = error
        else:
            if not any(np.isnan(array).any() for array in expected):
                return attempt, expected
    raise failure


def shapes(arrays: Arrays) -> str:
    return ", ".join(f"{name}{list(array.shape)}" for name, array in arrays.items())
