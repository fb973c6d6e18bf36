"""The Relax function under construction: its values, its weights and its kernels."""

import operator
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from tvm import relax, te, tirx

from qplan.backends.common import sizes, weights
from qplan.backends.tvm.isa import Isa
from qplan.backends.tvm.kernels.builder import Kernel
from qplan.backends.tvm.kernels.memory import cache_buffers
from qplan.data.stage import StageGraph, dims_of, dtype_of

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": tirx.floordiv,
    "Mod": tirx.floormod,
    "Min": tirx.min,
    "Max": tirx.max,
}
# By key, a small weight or a large one's file. A library and its twins share these, so each is packed once.
Stored = dict[Hashable, Any]


class Function:
    def __init__(self, stage: StageGraph, isa: Isa, folder: Path, stored: Stored) -> None:
        self.stage, self.isa, self._folder, self._stored = stage, isa, folder, stored
        self.blocks = relax.BlockBuilder()
        names = {dim for value in stage.graph.inputs for dim in dims_of(value) if str(dim).isidentifier()}
        self._axes = {str(name): tirx.Var(str(name), "int64") for name in names}
        # An input's own type gives these their values.
        given = (dim for value in stage.graph.inputs for dim in dims_of(value) if _is_compound(dim))
        self._compound = {dim: tirx.Var(f"size{at}", "int64") for at, dim in enumerate(dict.fromkeys(given))}
        self.values: dict[ir.Value, Any] = {
            value: relax.Var(f"input{index}", self.type_of(value))
            for index, value in enumerate(stage.graph.inputs)
        }
        self.parameters = list(self.values.values())
        self.weight_files: list[dict[str, object]] = []
        self.channels_last: dict[ir.Value, Any] = {}  # the same tensors, in the layout that convolutions use
        self._weights: dict[Hashable, Any] = {}
        self._kernels: dict[Hashable, Any] = {}
        self.caches: list[tuple[Any, ...]] = []
        self.states: list[Any] = []
        if stage.caches or stage.recurrent:
            self.slots = self._parameter((1, self._axes["tokens"]), "int64")
            count = tirx.Var("slots", "int64")
            for cache in stage.caches:
                buffers = cache_buffers(cache, stage, isa)
                self.caches.append(tuple(self._parameter((count, *shape), dtype) for dtype, shape in buffers))
            self.states = [self._parameter((count, *spec.shape), "float32") for spec in stage.recurrent]

    def size(self, dim: int | str) -> Any:
        return sizes.evaluate(
            dim, self._axes, lambda n: tirx.const(n, "int64"), lambda op, a, b: _ARITHMETIC[op](a, b)
        )

    def shape_of(self, value: ir.Value) -> list[Any]:
        return [self._compound[dim] if dim in self._compound else self.size(dim) for dim in dims_of(value)]

    def name_sizes(self) -> None:
        """Makes a variable of each size such as `height // 14`, on whose products TVM's simplifier fails.

        They come ahead of the dataflow block, since fusion reorders that.
        """
        values = [value for node in self.stage.graph for value in node.outputs if value.shape is not None]
        dims = dict.fromkeys(dim for value in values for dim in dims_of(value) if _is_compound(dim))
        if new := [dim for dim in dims if dim not in self._compound]:
            known = self.emit(relax.ShapeExpr([self.size(dim) for dim in new]))
            for dim in new:
                self._compound[dim] = tirx.Var(f"size{len(self._compound)}", "int64")
            # By way of unknown sizes, or TVM would put the expressions back.
            hidden = self.blocks.match_cast(known, relax.ShapeType(ndim=len(new)))
            self.blocks.match_cast(hidden, relax.ShapeType([self._compound[dim] for dim in new]))

    def restated(self, result: Any, value: ir.Value) -> Any:
        """The result, with the type that the trace found."""
        if any(map(_is_compound, dims_of(value))):
            unknown = relax.TensorType(ndim=len(dims_of(value)), dtype=dtype_of(value))
            result = self.blocks.match_cast(result, unknown)
        return self.blocks.match_cast(result, self.type_of(value))

    def type_of(self, value: ir.Value) -> Any:
        return relax.TensorType(self.shape_of(value), dtype_of(value))

    def get(self, value: ir.Value) -> Any:
        if value not in self.values:
            assert value.const_value is not None
            self.values[value] = self.weight((value, "plain"), value.const_value.numpy)
        return self.values[value]

    def weight(self, key: Hashable, make: Callable[[], np.ndarray], inline: bool = True) -> Any:
        """A constant, stored once for each key. A small one is `inline`, so TVM may fold its readers."""
        if key not in self._stored:
            array = make()
            if inline and array.nbytes <= weights.INLINE_BYTES:
                self._stored[key] = array.copy()
            else:
                file = weights.store(array, self._folder)
                self._stored[key] = {"file": file, "dtype": array.dtype.name, "shape": list(array.shape)}
        if key not in self._weights:
            if isinstance(stored := self._stored[key], dict):
                self.weight_files.append(stored)
                self._weights[key] = self._parameter(stored["shape"], stored["dtype"])
            else:
                self._weights[key] = relax.const(stored, stored.dtype.name)
        return self._weights[key]

    def output(self, value: ir.Value) -> Any:
        """TVM cannot load an empty constant, so a kernel makes it, from a parameter that prevents folding."""
        if 0 not in dims_of(value):
            return self.get(value)
        shape, dtype = self.shape_of(value), dtype_of(value)
        anchor = self.weight("anchor", lambda: np.zeros(weights.INLINE_BYTES + 1, np.uint8))
        return self.blocks.emit_te(
            lambda x: te.compute(shape, lambda *_: x(0).astype(dtype)), anchor, primfunc_name_hint="empty"
        )

    def emit(self, expression: Any) -> Any:
        return self.blocks.emit(expression)

    def call(self, write: Callable[..., None], shape: Sequence[Any], *arguments: Any) -> Any:
        """Calls the kernel that `write(kernel, *arguments, result)` writes, given a buffer for each tensor.

        Tensors may sit in tuples. Calls with the same static sizes and other arguments share one kernel, so a
        repeated block compiles once.
        """
        result, tensors = relax.TensorType(list(shape), "float32"), []

        def collect(tensor: Any) -> Hashable:
            tensors.append(tensor)
            return static_type(tensor.ty)

        def fill(kernel: Kernel, *buffers: Any) -> None:
            given = iter(buffers)
            write(kernel, *_map_tensors(arguments, lambda _: next(given)), next(given))

        key = (write, _map_tensors(arguments, collect), static_type(result))
        if key not in self._kernels:
            types = [static_type(item) for item in (*(tensor.ty for tensor in tensors), result)]
            self._kernels[key] = self.blocks.add_func(Kernel.build(self.isa, types, fill), write.__name__)
        return self.emit(relax.call_tir(self._kernels[key], tensors, result))

    def _parameter(self, shape: Sequence[Any], dtype: str) -> Any:
        self.parameters.append(
            relax.Var(f"input{len(self.parameters)}", relax.TensorType(list(shape), dtype))
        )
        return self.parameters[-1]


def _is_compound(dim: int | str) -> bool:
    return any(mark in str(dim) for mark in ("//", "%", "min(", "max("))


def static_type(tensor: Any) -> tuple[str, tuple[int | None, ...]]:
    return str(tensor.dtype), tuple(
        dim.value if isinstance(dim, tirx.IntImm) else None for dim in tensor.shape
    )


def _map_tensors(item: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(item, tuple):
        parts = [_map_tensors(part, change) for part in item]
        return item._make(parts) if hasattr(item, "_make") else tuple(parts)
    return change(item) if isinstance(getattr(item, "ty", None), relax.TensorType) else item
