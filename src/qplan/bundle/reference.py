"""What the emitted stages are held to: eager PyTorch or, where they are lossy, the narrowed program."""

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils import _pytree as pytree

from qplan.data.plan import Plan
from qplan.data.precisions import held
from qplan.data.target import Precision, Target
from qplan.data.weights import BITS
from qplan.errors import MismatchError, QplanError, first_line
from qplan.passes.interpret import Call, as_inputs, call, interpret
from qplan.passes.model import Model
from qplan.passes.program import Program, ancestors, value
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

    @functools.cached_property
    def _decisions(self) -> set[str]:
        """The integer outputs that depend on a narrowed weight, such as an argmax."""
        return {
            name
            for name, node in zip(self.program.output_names, self.program.outputs, strict=True)
            if not value(node).is_floating_point() and self.program.narrow.keys() & ancestors([node])
        }

    def expect(self, arrays: Arrays, exact: list[np.ndarray]) -> tuple[dict[str, np.ndarray], float]:
        """The outputs due from the stages, and the tolerance. `exact` is eager PyTorch's answer."""
        named = dict(zip(self.program.output_names, exact, strict=True))
        if not self.lossy:
            return named, TOLERANCE
        error = _worst(
            _interpreted(dataclasses.replace(self.program, narrow={}, activations={}), arrays), named
        )
        if error > TOLERANCE:
            raise MismatchError(
                f"{self.model.place}: the traced graph differs from PyTorch for {shapes(arrays)} by"
                f" {error:.1e} of the largest value, over the limit of {TOLERANCE:.0e}, so no bundle was"
                " written; check that forward keeps no state between calls"
            )
        expected = _interpreted(self.program, arrays)
        if any(array.dtype.kind == "f" for array in expected.values()):
            # Rounding may tip a near tie, and a wrong class is no more wrong for being far off.
            expected = {name: array for name, array in expected.items() if name not in self._decisions}
        noise = _worst(
            _interpreted(self.program, arrays, as_engines_round(self.program, self.cache)), expected
        )
        return expected, min(TOLERANCE + _MARGIN * noise, _WIDEST_TOLERANCE)


def reference_for(model: Model, program: Program, plan: Plan, target: Target) -> Reference:
    caches = [held(target.devices[stage.device], target.workload).cache for stage in plan.stages]
    return Reference(model, program, min(caches, key=BITS.__getitem__))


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


def answerable(model: Model, arrays: Arrays) -> tuple[Arrays, list[np.ndarray]]:
    """A model may take roots of its input, or read True as padding and find nothing left."""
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


def _interpreted(program: Program, arrays: Arrays, compute: Call = call) -> dict[str, np.ndarray]:
    with torch.no_grad():
        outputs = interpret(program, as_inputs(program, arrays), compute)
    return {name: output.numpy() for name, output in zip(program.output_names, outputs, strict=True)}


def _worst(found: Arrays, expected: Arrays) -> float:
    return max(error_of(found[name], array) for name, array in expected.items())
