"""A mixture of experts in ONNX, for an engine that can multiply each run of rows by a matrix of its own.

The tokens' choices are sorted by expert, multiplied, and put back in their order.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qplan.backends.common import quantised_weights
from qplan.backends.common.expansion import Expansion, Rule, operands
from qplan.data.stage import EXPERTS, dims_of

# From rows[choices, K], how many of them are each expert's, the stacked weight and the number of experts.
GroupedMatmul = Callable[[Expansion, ir.Value, ir.Value, ir.Value, int], ir.Value]


class _Order(NamedTuple):
    experts: ir.Value  # by row
    choices: ir.Value  # by row
    rows: ir.Value  # by choice
    counts: ir.Value  # of rows, by expert
    held: ir.Value  # in the shape of the ids: 1 where the weights hold that expert, and otherwise 0


def rules(matmul: GroupedMatmul) -> dict[str, Rule]:
    """For one stage."""
    orders: dict[ir.Value, _Order] = {}
    gathered: dict[tuple[ir.Value, ir.Value], ir.Value] = {}

    def rule(e: Expansion, node: ir.Node) -> ir.Value:
        (x, weight, chosen, *rest), sums = operands(node, 5), node.op_type == "ExpertSum"
        experts, height, bias = node.attributes["experts"].as_int(), dims_of(node.outputs[0])[-1], rest[sums]
        order = orders[chosen] = orders.get(chosen) or _sort(e, chosen, experts)
        if (x, chosen) not in gathered:
            places = order.choices if sums else e.op("Div", order.choices, e.constant(dims_of(chosen)[-1]))
            gathered[x, chosen] = e.op("Gather", e.op("Reshape", x, e.constant([-1, dims_of(x)[-1]])), places)
        y = matmul(e, gathered[x, chosen], order.counts, weight, experts)
        if bias is not None:
            y = e.op(
                "Add", y, e.op("Gather", e.op("Reshape", bias, e.constant([experts, -1])), order.experts)
            )
        sizes = e.op("Concat", e.op("Shape", chosen), e.constant([height]), axis=0)
        y = e.op("Reshape", e.op("Gather", y, order.rows), sizes)
        if not sums:
            return e.op("Mul", y, e.op("Unsqueeze", order.held, e.constant([-1])))
        shares = e.op("Unsqueeze", e.op("Mul", rest[0], order.held), e.constant([-2]))
        return e.op("Squeeze", e.op("MatMul", shares, y), e.constant([-2]))

    return dict.fromkeys(EXPERTS, rule)


def _sort(e: Expansion, chosen: ir.Value, experts: int) -> _Order:
    def ascending(numbers: ir.Value) -> tuple[ir.Value, ...]:
        return tuple(e.node("TopK", [numbers, e.op("Shape", numbers)], {"largest": 0}, 2))

    within = e.op("Clip", chosen, e.constant(0), e.constant(experts - 1))
    ids, choices = ascending(e.op("Reshape", within, e.constant([-1])))
    hits = e.op("Equal", e.constant(np.arange(experts)[:, None]), ids)
    counts = e.op("ReduceSum", quantised_weights.as_float(e, hits), e.constant([1]), keepdims=0)
    held = quantised_weights.as_float(e, e.op("Equal", within, chosen))
    return _Order(ids, choices, ascending(choices)[1], e.op("Cast", counts, to=int(ir.DataType.INT64)), held)
