"""A mixture of experts as OpenVINO's GroupedMatMul, of which its CPU plug-in reads only the chosen ones."""

from typing import Any

import onnx_ir as ir
import openvino.opset17 as ops

from qplan.backends.common import quantised_weights, sorted_experts
from qplan.backends.common.expansion import Expansion, Rule
from qplan.data.stage import DOMAIN, dims_of


def rules() -> dict[str, Rule]:
    return sorted_experts.rules(_matmul)


def _matmul(e: Expansion, x: ir.Value, counts: ir.Value, weight: ir.Value, experts: int) -> ir.Value:
    """Pads the input to whole groups: a weight that had to be trimmed would be widened on loading."""
    if quantised_weights.is_integer(e, weight):
        form = e.stage.quantised[weight]
        if extra := quantised_weights.padded_columns(form) - form.shape[1]:
            x = e.op("Pad", x, e.constant([0, 0, 0, extra]))
        stacked = quantised_weights.matrix(e, weight, experts=experts)
    else:
        stacked = e.op("Reshape", weight, e.constant([experts, -1, dims_of(weight)[1]]))
    return e.op(f"{DOMAIN}.GroupedMatMul", x, stacked, e.op("CumSum", counts, e.constant(0)))


def _convert(node: Any) -> Any:
    return ops.grouped_matmul(*(node.get_input(index) for index in range(3))).outputs()


CONVERSIONS = {"GroupedMatMul": _convert}
