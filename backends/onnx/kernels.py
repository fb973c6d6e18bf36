"""Refuses an operator for which ONNX Runtime's CPU provider has no kernel of the type."""

import functools
from collections import defaultdict

import onnx_ir as ir
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from qplan.backends.onnx import CPU
from qplan.data.stage import OPSET
from qplan.errors import QplanError

_ALWAYS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)  # it computes float16 in float32 where it must


def check(graph: ir.Graph) -> None:
    """Otherwise the stage would fail to load, with no word of the layer that is the cause."""
    for node in graph:
        operand = node.inputs[node.op_type == "Where"] if node.inputs else None
        dtype = operand.dtype if operand is not None else None
        if dtype is None or dtype in _ALWAYS or not (types := _types().get(node.op_type)):
            continue
        if f"tensor({dtype.name.lower()})" not in types:
            raise QplanError(
                f"ONNX Runtime has no {node.op_type} of {dtype.numpy().name}, from {node.meta.get('origin')};"
                " compute that step in float32"
            )


@functools.cache
def _types() -> dict[str, set[str]]:
    """By operator, the types that any of its operands may have."""
    types: dict[str, set[str]] = defaultdict(set)
    for kernel in get_all_opkernel_def():
        first, last = kernel.version_range
        if kernel.provider == CPU and not kernel.domain and first <= OPSET <= last:
            types[kernel.op_name].update(*kernel.type_constraints.values())
    return dict(types)
