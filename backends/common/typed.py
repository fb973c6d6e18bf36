"""Adds operators to a stage with the types and shapes that every back end expects of a stage's values."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qplan.backends.common.expansion import Expansion
from qplan.data.stage import DOMAIN

Dims = Sequence[int | str]


class Typed:
    """The names of its values begin with `name`."""

    def __init__(self, e: Expansion, name: str) -> None:
        self._e, self._names = e, (f"{name}.{number}" for number in itertools.count())

    def op(
        self,
        op_type: str,
        dims: Dims,
        *inputs: ir.Value | None,
        dtype: ir.DataType = ir.DataType.FLOAT,
        **more: Any,
    ) -> ir.Value:
        value = self._e.op(op_type, *inputs, **more)
        value.name, value.dtype, value.shape = next(self._names), dtype, ir.Shape(dims)
        return value

    def ints(self, numbers: Sequence[Any]) -> ir.Value:
        return self._e.initializer(next(self._names), ir.Tensor(np.array(numbers, np.int64)))

    def reshape(self, value: ir.Value, dims: Dims) -> ir.Value:
        if all(isinstance(dim, int) for dim in dims):
            sizes = self.ints(dims)
        else:
            sizes = self._e.op(f"{DOMAIN}.Sizes", dims=[*map(str, dims)])
            sizes.name, sizes.dtype, sizes.shape = next(self._names), ir.DataType.INT64, ir.Shape([len(dims)])
        return self.op("Reshape", dims, value, sizes, dtype=value.dtype or ir.DataType.FLOAT)
