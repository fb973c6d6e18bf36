"""Turns what OpenVINO's numbers cannot hold into errors. It computes float64 and integers in float32.

So a stage checks, as it runs, each integer that could pass 2²⁴. The runner checks the stage's inputs.
"""

import dataclasses
import math
from collections import defaultdict

import numpy as np
import onnx_ir as ir

from qplan.backends.common.expansion import Expansion
from qplan.data.stage import CHECK, CONV_STATE, StageGraph
from qplan.errors import QplanError

_EXACT = 2**24
_QUOTIENT = 1e18  # `floats` takes a remainder exactly up to here
_PLACE = 2**20  # stands for a size or a place along one: sums of those pass unchecked, and products do not
_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)
_PLACES = ("Sizes", "Range", "Shape", "ArgMax", "ArgMin")
_PLACE_INPUTS = ("in.ids", "in.positions", "in.rows")  # a decoder's; the runner keeps them in range
_SUMS = ("Add", "Sub", "Mul", "ReduceSum", "ReduceProd", "CumSum", "MatMul", "ScatterElements")
# The operands that hold values, where the others are indices or sizes.
_DATA = {
    **dict.fromkeys(("Add", "Sub", "Mul", "MatMul", "Max", "Min", "Concat"), slice(None)),
    **dict.fromkeys(("BitwiseAnd", "BitwiseOr", "BitwiseXor"), slice(None)),
    **dict.fromkeys(("Where", "Mod"), slice(1, None)),
    **dict.fromkeys(("ScatterElements", "Pad"), slice(None, None, 2)),
}


def with_checks(stage: StageGraph) -> StageGraph:
    """Adds an output that counts the faults of each operator that may have any. A usual decoder gets none."""
    _refuse_doubles(stage)
    e = Expansion(stage, {"Mod": _product_modulo})
    e.replace_nodes()
    bounds: dict[ir.Value, float] = {
        value: _PLACE for value in stage.graph.inputs if stage.max_context and value.name in _PLACE_INPUTS
    }
    faults: dict[str, list[ir.Value]] = defaultdict(list)
    for node in list(stage.graph):
        result, origin, e.anchor = node.outputs[0], node.meta.get("origin") or "an output", node
        if node.op_type == "Mod" and node.attributes.get_int("fmod"):
            faults[f"{origin} has a quotient past {_QUOTIENT:.0e}"].append(_large_quotients(e, node))
        if result.dtype not in _INTEGERS or not (result.uses() or result.is_graph_output()):
            continue
        if (bound := _bound(node, bounds)) > _EXACT:
            faults[f"{origin} meets an integer past {_EXACT}"].append(_faults(e, node))
        bounds[result] = min(bound, _EXACT)
    checks = dict(stage.checks)
    end = sum(not str(value.name).startswith(CONV_STATE) for value in stage.graph.outputs)  # states come last
    for cause, counts in faults.items():
        stage.graph.append(ir.node("Sum", counts))
        total = stage.graph[-1].outputs[0]
        total.name, total.dtype, total.shape = f"{CHECK}{len(checks)}", ir.DataType.FLOAT, ir.Shape([1])
        stage.graph.outputs.insert(end + len(checks) - len(stage.checks), total)
        checks[total.name] = (
            f"with this input, {cause}, which OpenVINO would round;"
            " compile with its layer on an onnx or tvm device"
        )
    return dataclasses.replace(stage, checks=checks)


def _refuse_doubles(stage: StageGraph) -> None:
    """A model asks for float64 where float32 would not do. What follows from sizes alone passes."""
    varying = set(stage.graph.inputs)
    for node in stage.graph:
        if node.op_type not in ("Shape", "Sizes") and not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
            if node.outputs[0].dtype == ir.DataType.DOUBLE and node.op_type not in ("Cast", "Identity"):
                raise QplanError(
                    f"{node.meta.get('origin', node.op_type)} computes in float64, which OpenVINO lacks;"
                    " use float32, or put its layer on an onnx or tvm device"
                )
    for output in (output for output in stage.graph.outputs if output.dtype == ir.DataType.DOUBLE):
        source = output.producer().inputs[0].producer()  # type: ignore[union-attr]
        if source is not None:  # a constant is computed by PyTorch
            raise QplanError(
                f"{source.meta['origin']} gives float64, which OpenVINO lacks;"
                " return float32, or put its layer on an onnx or tvm device"
            )


def _data(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs[_DATA.get(node.op_type, slice(1))] if value is not None]


def _bound(node: ir.Node, bounds: dict[ir.Value, float]) -> float:
    """On the magnitude of its result, given that what it reads has passed its own check."""
    if node.op_type in _PLACES:
        return _PLACE
    known = [_bound_of(value, bounds) for value in _data(node)]
    if node.op_type in ("Add", "Sub", "Mul"):
        return math.prod(known) if node.op_type == "Mul" else sum(known)
    moves = node.op_type == "ScatterElements" and node.attributes.get_string("reduction") not in (
        "add",
        "mul",
    )
    return math.inf if node.op_type in _SUMS and not moves else max(known, default=0)


def _bound_of(value: ir.Value, bounds: dict[ir.Value, float]) -> float:
    if value.dtype is not None and value.dtype.is_floating_point():
        return math.inf
    if value.const_value is not None:
        return float(np.abs(value.const_value.numpy().astype(np.float64)).max(initial=0))
    source = value.producer()
    if value not in bounds and source is not None and value.dtype is None:  # inside one operator's lowering
        return _bound(source, bounds) if source.op_type in ("Squeeze", "Cast", *_PLACES) else _EXACT
    return 2**value.dtype.bitwidth if value.dtype and value.dtype.bitwidth < 32 else bounds.get(value, _EXACT)


def _faults(e: Expansion, node: ir.Node) -> ir.Value:
    """How many of its results are too large, from the same operator on floats."""
    data = _data(node) if node.op_type != "Mod" else list(node.inputs)
    floats = {value: e.op("Cast", value, to=int(ir.DataType.FLOAT)) for value in data if value is not None}
    if node.op_type in _SUMS[3:]:  # a partial sum may be too large, though the whole is not
        floats = {value: e.op("Abs", widened) for value, widened in floats.items()}
    if node.op_type == "Mod":  # by a large divisor, only a dividend of the other sign leaves a large rest
        x, y = (floats[value] for value in data if value is not None)
        shadow = e.op("Where", e.op("Less", e.op("Mul", x, y), e.constant(0, np.float32)), y, x)
    elif node.op_type in _SUMS or node.op_type in ("Where", "Max", "Min", "Gather", "GatherElements"):
        inputs = [floats.get(value, value) for value in node.inputs]  # type: ignore[arg-type]
        shadow = e.op(node.op_type, *inputs, **node.attributes)
    else:
        shadow = e.op("Concat", *(e.op("Reshape", x, e.constant([-1])) for x in floats.values()), axis=0)
    small = e.op("Less", e.op("Abs", shadow), e.constant(_EXACT, np.float32))
    return _count(e, e.op("Not", small))


def _large_quotients(e: Expansion, node: ir.Node) -> ir.Value:
    """An infinite dividend or a divisor of zero gives NaN, as it should."""
    x, y = (e.op("Abs", e.op("Cast", value, to=int(ir.DataType.FLOAT))) for value in node.inputs)
    zero, most, infinity = (e.constant(number, np.float32) for number in (0, _QUOTIENT, np.inf))
    defined = e.op("And", e.op("Less", x, infinity), e.op("Less", zero, y))
    return _count(e, e.op("And", defined, e.op("Less", e.op("Mul", y, most), x)))


def _count(e: Expansion, faults: ir.Value) -> ir.Value:
    ones = e.op("Cast", faults, to=int(ir.DataType.FLOAT))
    return e.op("ReduceSum", e.op("Reshape", ones, e.constant([-1])))


def _product_modulo(e: Expansion, node: ir.Node) -> ir.Value | None:
    """A hash such as `x * 1009 % 1021`, one digit of the factor at a time, so that no step is too large."""
    product, modulus = node.inputs[0].producer(), _number(node.inputs[1])  # type: ignore[union-attr]
    if product is None or product.op_type != "Mul" or node.outputs[0].dtype != ir.DataType.INT64:
        return None
    x, other = sorted(product.inputs, key=lambda value: _number(value) is not None)
    factor = _number(other)
    # With a larger factor the product could wrap around in PyTorch.
    if factor is None or modulus is None or not 0 < modulus <= _EXACT // 4 or abs(factor) >= 2**63 // _EXACT:
        return None
    base, factor = _EXACT // 2 // modulus, factor % modulus

    def modulo(value: ir.Value | None) -> ir.Value:
        return e.op("Mod", value, node.inputs[1])

    def times(digits: int) -> ir.Value:
        low = e.op("Mul", rest, e.constant(digits % base))
        high = digits // base and e.op("Mul", times(digits // base), e.constant(base))
        return modulo(e.op("Add", high, low) if high else low)

    rest = modulo(x)
    return times(factor)


def _number(value: ir.Value | None) -> int | None:
    known = value is not None and value.const_value is not None and value.const_value.shape.rank() == 0
    return int(value.const_value.numpy()) if known else None  # type: ignore[union-attr]
