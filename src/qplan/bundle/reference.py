"""What the emitted stages are held to: eager PyTorch or, where they are lossy, the narrowed program."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils import _pytree as pytree

from qplan.data.target import Precision
from qplan.errors import MismatchError, QplanError, first_line
from qplan.passes.interpret import Call, call, decoder_inputs, interpret
from qplan.passes.model import Model
from qplan.passes.program import Program
from qplan.passes.quantise.engine_rounding import as_engines_round
from qplan.passes.quiet import quiet
from qplan.runtime.check import TOLERANCE, error_of
from qplan.runtime.engines.base import Arrays

# An engine rounds differently from the simulation, so its error is another draw of the same noise.
_MARGIN = 4
_WIDEST_TOLERANCE = 0.5  # beyond this, a wrong kernel could pass


@dataclass(frozen=True)
class Reference:
    model: Model
    program: Program
    cache: Precision

    @property
    def lossy(self) -> bool:
        return bool(self.program.narrow) or (self.program.decoder and self.cache != "fp32")

    @property
    def name(self) -> str:
        return "PyTorch with the stored weights" if self.program.narrow else "PyTorch"

    def expect(self, arrays: Arrays, exact: list[np.ndarray]) -> tuple[list[np.ndarray], float]:
        """The outputs due from the stages, and the tolerance. `exact` is eager PyTorch's answer."""
        if not self.lossy:
            return exact, TOLERANCE
        error = _worst(_interpreted(dataclasses.replace(self.program, narrow={}), arrays), exact)
        if error > TOLERANCE:
            raise MismatchError(
                f"{self.model.place}: the traced graph differs from PyTorch for {shapes(arrays)} by"
                f" {error:.1e} of the largest value, over the limit of {TOLERANCE:.0e}, so no bundle was"
                " written; check that forward keeps no state between calls"
            )
        expected = _interpreted(self.program, arrays)
        noise = _worst(
            _interpreted(self.program, arrays, as_engines_round(self.program, self.cache)), expected
        )
        return expected, min(TOLERANCE + _MARGIN * noise, _WIDEST_TOLERANCE)


def eager(model: Model, arrays: Arrays) -> list[np.ndarray]:
    try:
        with quiet(), torch.no_grad():  # on copies: a model may change its input in place
            result = model.eager({name: torch.tensor(array) for name, array in arrays.items()})
    except Exception as error:
        raise QplanError(
            f"{model.place}: PyTorch itself fails on {shapes(arrays)}: {first_line(error)};"
            " narrow the inputs' ranges"
        ) from error
    return [leaf.detach().numpy() for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def shapes(arrays: Arrays) -> str:
    return ", ".join(f"{name}{list(array.shape)}" for name, array in arrays.items())


def _interpreted(program: Program, arrays: Arrays, compute: Call = call) -> list[np.ndarray]:
    if program.decoder:
        inputs = decoder_inputs(arrays["ids"].tolist())
    else:
        inputs = {name: torch.tensor(array) for name, array in arrays.items()}
    with torch.no_grad():
        return [output.numpy() for output in interpret(program, inputs, compute)]


def _worst(found: list[np.ndarray], expected: list[np.ndarray]) -> float:
    return max(error_of(*pair) for pair in zip(found, expected, strict=True))
