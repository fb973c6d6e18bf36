"""Runs torch.export at one example size, and notes for which other sizes the result holds."""

import contextlib
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch._guards import TracingContext, tracing
from torch.export import Dim, ExportedProgram

from qplan.data.inputs import Axis, Input
from qplan.passes.dynamic import identity, numbers
from qplan.passes.dynamic.conditions import Condition, Conditions
from qplan.passes.dynamic.operators import DynamicOperators, Shapes
from qplan.passes.quick_linear import QuickLinears
from qplan.passes.recurrent import WholeRecurrences
from qplan.passes.refusals import FixedSizeError, SizeUse, TraceWatch, models_frame
from qplan.passes.sizes import Point, Sizes

_FEW_VALUES = 4  # a number that the model takes from its sizes may have so many; each is traced


class _ConvertedError(Exception):
    """The model may have called `int` or `float` on a size, so the trace begins again with those shadowed."""


class Exporter:
    """`finish` completes an exported program, and may depend on sizes too."""

    def __init__(
        self,
        module: torch.nn.Module,
        inputs: tuple[Input, ...],
        sizes: Sizes,
        watch: TraceWatch,
        finish: Callable[[ExportedProgram], ExportedProgram],
    ) -> None:
        self._module, self._inputs, self._sizes = module, inputs, sizes
        self._watch, self._finish = watch, finish
        self._namespaces = numbers.namespaces_of(module) if sizes.axes else []
        self._converting: list[numbers.Namespace] = []
        self._interruption: Exception | None = None
        self._spelt: FixedSizeError | None = None  # for the first text made of a size with many values

    def export(
        self, point: Point, fixed: bool = False
    ) -> tuple[ExportedProgram | Exception, list[Condition]]:
        """The program or the failure, and the conditions met on the way. A size of 1 is traced as a constant.

        `fixed`: so is every size. Raises `FixedSizeError` if the model makes a constant of one.
        """
        dynamic = {axis.name for s, axis in self._sizes.axes.items() if point[s] > 1 and not fixed}
        while True:
            conditions, self._interruption = Conditions(self._sizes, self._watch.place, self._fixing), None
            self._watch.running.clear()
            self._spelt = None
            result: ExportedProgram | Exception
            try:
                result = self._finish(self._export(point, dynamic, conditions))
                self._interruption = self._interruption or self._spelt  # no error's message used the text
            except Exception as error:
                result = error
            conditions.recording = False
            if isinstance(self._interruption, FixedSizeError):  # even if the model has caught it
                raise self._interruption
            if self._interruption is None:
                return result, conditions.met

    def _export(self, point: Point, dynamic: set[str], conditions: Conditions) -> ExportedProgram:
        sizes = {axis.name: point[symbol] for symbol, axis in self._sizes.axes.items()}
        dims = {a.name: Dim(a.name, min=a.low, max=a.high) for a in self._sizes.axes.values()}
        examples = {
            x.name: torch.empty(x.shape_at(sizes), dtype=getattr(torch, x.dtype)) for x in self._inputs
        }
        shapes = {
            x.name: {
                i: dims[d.name] for i, d in enumerate(x.shape) if isinstance(d, Axis) and d.name in dynamic
            }
            for x in self._inputs
        }
        with contextlib.ExitStack() as stack:
            if dynamic:  # torch.export takes its shape inference from the context, if there is one
                with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
                    fake = Shapes(shape_env=conditions, allow_non_fake_inputs=True, export=True)
                stack.enter_context(tracing(TracingContext(fake)))
                stack.enter_context(DynamicOperators())
                stack.enter_context(numbers.shadowing(self._namespaces, numbers.QUESTIONS))
                stack.enter_context(numbers.shadowing(self._converting, numbers.CONVERSIONS))
                stack.enter_context(numbers.symbolic_roots())
                stack.enter_context(identity.as_plain_numbers(self._namespaces, self._plain))
            for mode in (torch.no_grad(), WholeRecurrences(), QuickLinears()):
                stack.enter_context(mode)
            if isinstance(self._module, torch.nn.Sequential) and len(examples) == 1:
                return torch.export.export(
                    self._module, (*examples.values(),), dynamic_shapes=(*shapes.values(),)
                )
            return torch.export.export(self._module, (), examples, dynamic_shapes=shapes if dynamic else None)

    def _fixing(self, size: Any, stack: FrameType) -> None:
        """Ends the trace at once, since a loop over a long axis would take long."""
        frame = models_frame(stack)
        if (
            frame
            and numbers.CONVERSIONS.keys() & frame.f_code.co_names
            and not any(namespace is frame.f_globals for namespace in self._converting)
        ):
            self._converting.append(frame.f_globals)
            self._interruption = _ConvertedError()
        else:
            self._interruption = self._interruption or self._refusal(size, stack, "number")
        if self._interruption:
            raise self._interruption

    def _plain(self, size: Any, stack: FrameType, method: str) -> Any:
        """The number whose text or hash the model asks for. If a size has few values, each is traced."""
        node, hashed = size.node, method == "__hash__"
        if not node.expr.free_symbols & self._sizes.axes.keys():
            return node.hint
        if not (refusal := self._refusal(node.expr, stack, "key" if hashed else "text")):
            return node.pytype(node.evaluate())
        if hashed:
            self._interruption = refusal
            raise refusal
        self._spelt = self._spelt or refusal
        return node.hint

    def _refusal(self, size: Any, stack: FrameType, use: SizeUse) -> FixedSizeError | None:
        """None if the size has so few values that each can be traced."""
        if len(np.unique(self._sizes.grid([size]).of(size))) <= _FEW_VALUES:
            return None
        names = [axis.name for symbol, axis in self._sizes.axes.items() if symbol in size.free_symbols]
        return FixedSizeError(self._watch.place(stack), self._watch.module, names, use)
