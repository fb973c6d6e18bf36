"""What the stages must match: eager PyTorch or, where they are quantised, the program with its weights."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from qplan.data.formats import FORMATS, Precision, bits_of
from qplan.data.plan import Plan
from qplan.data.precisions import sums_halves
from qplan.data.target import Device, Target
from qplan.errors import QplanError, TraceError
from qplan.passes import ops
from qplan.passes.eager import Case, shapes
from qplan.passes.effective_precision import effective_precisions
from qplan.passes.interpret import Call, as_inputs, call, interpret
from qplan.passes.layers import LayerNodes
from qplan.passes.lazy import dense
from qplan.passes.ops import aten
from qplan.passes.program import Program, ancestors, is_call, scope, value
from qplan.passes.quantise.engine_rounding import as_engines_round
from qplan.passes.tasks import Task
from qplan.runtime.check import TOLERANCE, error_of, largest
from qplan.runtime.engines.base import Arrays

# An engine rounds differently from the simulation, so its error is another draw of the same noise.
MARGIN = 4
_ENOUGH_DRAWS = 16
WIDEST_TOLERANCE = 0.5  # beyond this, a wrong kernel could pass
# A root mean square over this many values varies far less between draws than their largest does.
RMS_MARGIN, ENOUGH_FOR_RMS = 3, 1024
_LARGEST_HALF = 65504
# Matmuls, and the norms that read the residual stream. No mask, out of range on purpose, meets them.
_HALVED = (
    *(aten.linear.default, aten.convolution.default, aten.matmul.default, aten.bmm.default),
    *(aten.layer_norm.default, aten.rms_norm.default, ops.cached_attention, *ops.EXPERTS),
)


@dataclass(frozen=True)
class Tolerance:
    """Limits on an output's error, as shares of its largest magnitude."""

    largest: float = TOLERANCE
    rms: float | None = None


@dataclass(frozen=True)
class Reference:
    model: Task
    program: Program
    cache: Precision
    halved: Mapping[Node, Device] = field(default_factory=dict)  # the nodes of devices that compute in fp16
    half_sums: frozenset[Node] = frozenset()  # and of those whose 16-bit matmuls are summed in fp16

    @property
    def quantised(self) -> bool:
        """Whether weights, cache or arithmetic are below fp32, so that rounding sets the tolerances."""
        return bool(self.program.quantised or self.halved) or (
            self.program.autoregressive and FORMATS[self.cache].lossy
        )

    @property
    def name(self) -> str:
        return "PyTorch with the stored weights" if self.program.quantised else "PyTorch"

    @property
    def _decisions(self) -> set[str]:
        """The integer outputs that depend on a quantised weight, such as an argmax."""
        return {
            name
            for name, node in zip(self.program.output_names, self.program.outputs, strict=True)
            if not value(node).is_floating_point() and self.program.quantised.keys() & ancestors([node])
        }

    def check_graph(self, cases: Sequence[Case]) -> None:
        """Raises unless the traced graph, with the model's own weights, gives PyTorch's answers."""
        program = dataclasses.replace(self.program, quantised={}, activations={})
        for arrays, answers in cases:
            for (name, found), answer in zip(interpreted(program, arrays).items(), answers, strict=True):
                if (error := error_of(found, answer)) > TOLERANCE:
                    how, cure = difference(found, answer, error, TOLERANCE)
                    raise TraceError(
                        f"{self.model.place}: the traced graph differs from PyTorch in `{name}` for"
                        f" {shapes(arrays)} {how}, so no bundle was written; {cure}"
                    )

    def expect(self, cases: Sequence[Case]) -> tuple[list[Arrays], dict[str, Tolerance]]:
        """The outputs due from the stages, and their tolerances.

        A quantised output's tolerance is of its largest value in all cases: in one, it may be near zero.
        """
        program = self.program
        exact: list[Arrays] = [dict(zip(program.output_names, answer, strict=True)) for _, answer in cases]
        if not self.quantised:
            return exact, dict.fromkeys(program.output_names, Tolerance())
        self.check_graph(cases)
        expected = [self.stored(arrays) for arrays, _ in cases]
        rounded = [self.rounded(arrays) for arrays, _ in cases]
        # Rounding may tip a near tie, and the float outputs show a wrong kernel better.
        skipped = self._decisions if any(array.dtype.kind == "f" for array in exact[0].values()) else set()
        noise = {
            name: error_of(pooled(rounded, name), pooled(expected, name))
            for name in program.output_names
            if name not in skipped
        }
        # An output of a few values gives too few draws of its own noise.
        tolerances = {
            name: TOLERANCE
            + MARGIN * (own if pooled(expected, name).size >= _ENOUGH_DRAWS else 2 * max(noise.values()))
            for name, own in noise.items()
        }
        return expected, {
            name: Tolerance(
                min(tolerance, WIDEST_TOLERANCE),
                self._rms_limit(pooled(rounded, name), pooled(expected, name)),
            )
            for name, tolerance in tolerances.items()
        }

    def stored(self, arrays: Arrays, watch: Callable[[Call], Call] = lambda each: each) -> Arrays:
        """The outputs with the weights as the bundle holds them, and no other rounding."""
        return interpreted(self.program, arrays, watch(call))

    def rounded(self, arrays: Arrays, watch: Callable[[Call], Call] = lambda each: each) -> Arrays:
        """Likewise, with the rounding that engines add."""
        return interpreted(self.program, arrays, watch(self._as_devices_round()))

    def redrawn(self, arrays: Arrays) -> np.ndarray:
        """The logits of each of a decoder's sequences at its last token, each under another rounding."""
        inputs, length = as_inputs(self.program, arrays), arrays["ids"].shape[1]
        inputs["rows"] = inputs["rows"][length - 1 :: length]
        with torch.no_grad():
            return interpret(self.program, inputs, self._as_devices_round(jitter=True))[0][0].numpy()

    def _as_devices_round(self, jitter: bool = False) -> Call:
        """Simulates the engines' rounding, and a device's fp16, which a CPU in its place would not show."""
        engines = as_engines_round(self.program, self.cache, jitter, self.half_sums)

        def half(node: Node, x: Any) -> Any:
            if not isinstance(x, torch.Tensor) or not x.is_floating_point():
                return x
            x = dense(x)
            if (peak := largest(x.numpy())) > _LARGEST_HALF:
                raise QplanError(
                    f"{self.halved[node].place}: it computes in fp16, which ends at 65,504, and values reach"
                    f" {peak:.3g} in {scope(node) or 'the top module'}; put that layer on a CPU with --split,"
                    " or on a GPU with --weights fp32"
                )
            return x.half().float()

        def compute(node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
            if node not in self.halved or not is_call(node, *_HALVED):
                return engines(node, args, kwargs)
            return half(node, engines(node, [half(node, x) for x in args], kwargs))

        return compute

    def _rms_limit(self, rounded: np.ndarray, expected: np.ndarray) -> float | None:
        """The limit on the root mean square. None with int8 activations, whose noise is only guessed."""
        if expected.dtype.kind != "f" or expected.size < ENOUGH_FOR_RMS or self.program.activations:
            return None
        return TOLERANCE + RMS_MARGIN * rms_error(rounded, expected)


def rms_error(found: np.ndarray, expected: np.ndarray) -> float:
    """The root mean square over the largest expected magnitude. `error_of` judges what is not finite."""
    errors = np.subtract(found, expected, out=np.zeros_like(expected), where=np.isfinite(expected))
    errors /= largest(expected)
    return float(np.sqrt(np.square(errors, out=errors).mean(dtype=np.float64)))


def difference(found: np.ndarray, expected: np.ndarray, error: float, tolerance: float) -> tuple[str, str]:
    """How they differ, and what in a model can cause that."""
    if (found.shape, found.dtype) == (expected.shape, expected.dtype):
        return (
            f"by {error:.1e} of the largest value, over the limit of {tolerance:.1e}",
            "check that forward keeps no state between calls",
        )
    return (
        f"as {found.dtype}{list(found.shape)} against {expected.dtype}{list(expected.shape)}",
        "check that forward does not squeeze a dynamic axis",
    )


def pooled(cases: Sequence[Arrays], name: str) -> np.ndarray:
    parts = [case[name].reshape(-1) for case in cases]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)  # a decoder's logits are large


def reference_for(
    model: Task, program: Program, layers: Sequence[LayerNodes], plan: Plan, target: Target
) -> Reference:
    """The reference at the precisions that the plan's devices really use."""
    precisions = {
        stage: effective_precisions(program, stage.device_in(target), target.workload)
        for stage in plan.stages
    }
    halved = {
        node: stage.device_in(target)
        for stage in plan.stages
        if precisions[stage].arithmetic == "fp16"
        for layer in layers[stage.start : stage.stop]
        for node in layer.nodes
    }
    half_sums = frozenset(
        node
        for stage in plan.stages
        if any(map(sums_halves, stage.devices_in(target)))
        for layer in layers[stage.start : stage.stop]
        for node in layer.nodes
    )
    cache = min((each.cache for each in precisions.values()), key=bits_of)
    return Reference(model, program, cache, halved, half_sums)


def interpreted(program: Program, arrays: Arrays, compute: Call = call) -> Arrays:
    with torch.no_grad():
        outputs = interpret(program, as_inputs(program, arrays), compute)
    return {name: output.numpy() for name, output in zip(program.output_names, outputs, strict=True)}
