"""Builds the onnx-ir nodes of one stage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch.fx import Node
from torch.utils._sympy.functions import FloorDiv

from qplan.data.precisions import EffectivePrecisions
from qplan.data.stage import CHECK, DOMAIN, Cache
from qplan.data.weights import QuantisedWeight
from qplan.passes.exact_weights import as_exact, exact_formats
from qplan.passes.program import Dim, Program, expression, is_constant, shape, value
from qplan.passes.spelling import Spelling
from qplan.passes.states import input_name
from qplan.runtime.format.state import StoredState

Lowered = ir.Value | list[ir.Value]
Rule = Callable[["Builder", Node], Lowered | None]  # None: this call is left to torch.onnx
_LARGEST_TABLE = 2**20  # combinations of sizes


class Builder:
    def __init__(self, program: Program, inputs: Sequence[Node], precisions: EffectivePrecisions) -> None:
        self.precisions = precisions
        self.program, self._spelling = program, Spelling(program)
        self.nodes: list[ir.Node] = []
        self.initializers: list[ir.Value] = []
        self.caches: list[Cache] = []
        self.kv_states: list[StoredState] = []
        self.conv_states: list[StoredState] = []
        self.recurrent_states: list[StoredState] = []
        self.state_outputs: list[ir.Value] = []
        self.checks: dict[ir.Value, str] = {}
        self.quantised: dict[ir.Value, QuantisedWeight] = {}
        self._exact = exact_formats(program) if precisions.exact else {}
        self.inputs = [self._typed(ir.Value(name=input_name(node)), node) for node in inputs]
        self._values: dict[Node, Any] = {}
        for node, given in zip(inputs, self.inputs, strict=True):
            # A tensor crosses a cut as floats. Rounding it again is exact, and shows the engine its scale.
            self.bind(node, given)

    def bind(self, node: Node, lowered: Lowered) -> None:
        self._values[node] = self._typed(lowered, node) if isinstance(lowered, ir.Value) else lowered
        if rounding := self.program.activations.get(node):
            scale, zero = (
                self.constant(np.array(rounding.scale, np.float32)),
                self.constant(np.array(rounding.zero, np.uint8)),
            )
            quantised = self.typed(
                self.op("QuantizeLinear", self._values[node], scale, zero), shape(node), torch.uint8
            )
            self._values[node] = self._typed(self.op("DequantizeLinear", quantised, scale, zero), node)

    def output(self, node: Node, name: str) -> ir.Value:
        result = self._typed(self.op("Identity", self.get(node)), node)
        result.name = name
        return result

    def check(self, faults: ir.Value, message: str) -> None:
        """Has the runner raise `message` after a pass in which any of `faults` was true."""
        total = self.op("ReduceSum", self.cast(faults, torch.float32), keepdims=0)
        count = self.reshape(self.typed(total, (), torch.float32), (1,), torch.float32)
        result = self.typed(self.op("Identity", count), (1,), torch.float32)
        result.name = f"{CHECK}{len(self.checks)}"
        self.checks[result] = message

    def get(self, item: Any, dtype: torch.dtype | None = None) -> Any:
        """A node, a number or a dynamic size as a value, cast to `dtype`. None stays None."""
        if item is None:
            return None
        if not isinstance(item, Node):
            if isinstance(item, torch.SymFloat) and (number := self._tabulated(expression(item), dtype)):
                return number
            if isinstance(expression(item), sympy.Basic):
                return self.cast(self.op("Squeeze", self.sizes([item]), self.ints([0])), dtype or torch.int64)
            return self.constant(torch.tensor(expression(item), dtype=dtype).numpy())
        if item not in self._values:
            assert is_constant(item), item
            self._values[item] = self._weight(item)
        found = self._values[item]
        return found if dtype is None or dtype == value(item).dtype else self.cast(found, dtype)

    def op(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """`op_type` is a plain ONNX operator, or `qplan.` and one of ours."""
        domain, _, op_type = op_type.rpartition(".")
        given = list(inputs)
        while given and given[-1] is None:
            given.pop()
        return self.add(ir.node(op_type, given, attributes, domain=domain)).outputs[0]

    def add(self, node: ir.Node) -> ir.Node:
        node.name = f"{node.op_type}_{len(self.nodes)}"
        for index, output in enumerate(node.outputs):
            output.name = f"{node.name}.{index}"
        self.nodes.append(node)
        return node

    def cast(self, source: ir.Value, dtype: torch.dtype) -> ir.Value:
        return self.op("Cast", source, to=int(from_torch_dtype(dtype)))

    def constant(self, array: np.ndarray) -> ir.Value:
        return self._initializer(f"const_{len(self.initializers)}", ir.Tensor(array))

    def ints(self, numbers: Sequence[int]) -> ir.Value:
        return self.constant(np.array(numbers, np.int64))

    def sizes(self, sizes: Sequence[Any]) -> ir.Value:
        dims = [self.dim(expression(size)) for size in sizes]
        if all(isinstance(dim, int) for dim in dims):
            return self.ints(dims)  # type: ignore[arg-type]
        return self.op(f"{DOMAIN}.Sizes", dims=[str(dim) for dim in dims])

    def reshape(self, source: ir.Value, sizes: Sequence[Dim], dtype: torch.dtype) -> ir.Value:
        # One dynamic size can be left to the engine, which then has no shape to compute.
        inferred = sum(not isinstance(size, int) for size in sizes) == 1
        target = self.sizes([-1 if inferred and not isinstance(size, int) else size for size in sizes])
        return self.typed(self.op("Reshape", source, target), sizes, dtype)

    def dim(self, size: Dim) -> int | str:
        return self._spelling.of(size)

    def typed(self, result: ir.Value, sizes: Sequence[Dim], dtype: torch.dtype) -> ir.Value:
        result.dtype, result.shape = from_torch_dtype(dtype), ir.Shape([self.dim(size) for size in sizes])
        return result

    def _tabulated(self, number: Any, dtype: torch.dtype | None) -> ir.Value | None:
        """A float made from sizes, looked up in a table of what Python computes, so no engine rounds it."""
        sizes, dtype = self.program.sizes, dtype or torch.float32
        if not getattr(number, "free_symbols", None) or sizes.count(number) > _LARGEST_TABLE:
            return None
        grid, place = sizes.grid([number], merged=False), 0
        for symbol in grid.sizes:
            axis = sizes.axes[symbol]
            place = place * len(axis.sizes) + FloorDiv(symbol - axis.low, axis.step)
        table = torch.tensor(np.broadcast_to(grid.of(number), grid.shape).flatten()).to(dtype)
        picked = self.op("Gather", self.constant(table.numpy()), self.sizes([place]), axis=0)
        return self.reshape(self.typed(picked, (1,), dtype), (), dtype)

    def _typed(self, result: ir.Value, node: Node) -> ir.Value:
        return self.typed(result, shape(node), value(node).dtype)

    def _weight(self, node: Node) -> ir.Value:
        """Computed only while a back end reads it, so the rearranged weights never all exist at once."""
        quantised = self.program.quantised.get(node)
        if node in self._exact:
            quantised = as_exact(self.program, node, self._exact[node])

        def compute() -> ir.Tensor:
            return ir.Tensor(self.program.stored(node).contiguous().numpy())

        dtype = from_torch_dtype(value(node).dtype)
        weight = self._initializer(f"w.{node.name}", ir.LazyTensor(compute, dtype, ir.Shape(shape(node))))
        if quantised:
            self.quantised[weight] = quantised
        return weight

    def _initializer(self, name: str, tensor: Any) -> ir.Value:
        tensor.name = name
        self.initializers.append(
            ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor)
        )
        return self.initializers[-1]
