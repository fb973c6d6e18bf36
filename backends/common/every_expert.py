"""Spells a mixture of experts out for a device that cannot skip any: all of them make one wide matmul.

A matrix of ones and zeros then picks each token's results, or spreads its rows over the experts.
"""

import dataclasses

import numpy as np
import onnx_ir as ir

from qplan.backends.common import quantised_weights
from qplan.backends.common.expansion import Expansion, operands
from qplan.backends.common.typed import Typed
from qplan.data.stage import DOMAIN, EXPERTS, StageGraph, dims_of
from qplan.data.weights import Deferred, QuantisedWeight


def spell_out(stage: StageGraph) -> StageGraph:
    if not any(node.op_type in EXPERTS for node in stage.graph):
        return stage
    quantised = dict(stage.quantised)
    stage = dataclasses.replace(stage, quantised=quantised)
    rules = {"ExpertLinear": _linear, "ExpertSum": lambda e, node: _sum(e, node, quantised)}
    Expansion(stage, rules).replace_nodes()
    for name, weight in list(stage.graph.initializers.items()):
        if not weight.uses():
            del stage.graph.initializers[name]
            quantised.pop(weight, None)
    return stage


def _linear(e: Expansion, node: ir.Node) -> ir.Value:
    (x, weight, _, bias), t = operands(node, 4), Typed(e, str(node.outputs[0].name))
    (*outer, _, height), experts = dims_of(node.outputs[0]), node.attributes["experts"].as_int()
    every = t.op(f"{DOMAIN}.Linear", [*outer, dims_of(weight)[0]], x, weight, *filter(None, [bias]))
    by_expert = t.reshape(every, [*outer, experts, height])
    return t.op("MatMul", dims_of(node.outputs[0]), _one_hot(t, node), by_expert)


def _sum(e: Expansion, node: ir.Node, quantised: dict[ir.Value, QuantisedWeight]) -> ir.Value:
    (x, weight, _, shares, bias), t = operands(node, 5), Typed(e, str(node.outputs[0].name))
    (*outer, count, width), experts = dims_of(x), node.attributes["experts"].as_int()
    result, axis = dims_of(node.outputs[0]), len(outer)
    spread = t.op("Mul", [*outer, count, experts], _one_hot(t, node), t.reshape(shares, [*outer, count, 1]))
    turned = t.op("Transpose", [*outer, experts, count], spread, perm=[*range(axis), axis + 1, axis])
    rows = t.op("MatMul", [*outer, experts, width], turned, x)
    wide = _side_by_side(e, weight, experts, quantised)
    if extra := int(dims_of(wide)[1]) // experts - int(width):
        rows = t.op(
            "Pad", [*outer, experts, int(width) + extra], rows, t.ints([0] * (2 * axis + 3) + [extra])
        )
    y = t.op(f"{DOMAIN}.Linear", result, t.reshape(rows, [*outer, dims_of(wide)[1]]), wide)
    if bias is None:
        return y
    totals = t.op("ReduceSum", [*outer, experts], spread, t.ints([axis]), keepdims=0)
    return t.op("Add", result, y, t.op("MatMul", result, totals, t.reshape(bias, [experts, result[-1]])))


def _one_hot(t: Typed, node: ir.Node) -> ir.Value:
    """[..., k, experts]"""
    chosen, experts = node.inputs[2], node.attributes["experts"].as_int()
    assert chosen is not None
    dims, ids = [*dims_of(chosen), experts], t.ints(range(experts))
    hit = t.op("Equal", dims, t.reshape(chosen, [*dims[:-1], 1]), ids, dtype=ir.DataType.BOOL)
    return t.op("Cast", dims, hit, to=int(ir.DataType.FLOAT))


def _side_by_side(
    e: Expansion, weight: ir.Value, experts: int, quantised: dict[ir.Value, QuantisedWeight]
) -> ir.Value:
    """[experts * N, K] as [N, experts * K]. Each expert's integers are padded to whole groups."""
    (rows, width), form, floats = map(int, dims_of(weight)), quantised.get(weight), weight.const_value
    assert floats is not None
    extra = -width % form.group if form and form.scales is not None else 0
    shape = [rows // experts, experts * (width + extra)]

    def joined(matrix: np.ndarray, padding: int) -> np.ndarray:
        by_expert = np.pad(matrix, ((0, 0), (0, padding))).reshape(experts, shape[0], -1)
        return by_expert.swapaxes(0, 1).reshape(shape[0], -1)

    tensor = quantised_weights.lazily(lambda: joined(floats.numpy(), extra), ir.DataType.FLOAT, shape)
    wide = e.initializer(f"{weight.name}.wide", tensor)
    if form:
        values = Deferred(tuple(shape), lambda: joined(form.quants, extra))
        scales = None if form.scales is None else joined(form.scales, 0)
        quantised[wide] = dataclasses.replace(form, values=values, scales=scales)
    return wide
