"""The rule for reading earlier tokens' rows. `qplan.data.stage` describes the tensors that it adds."""

import onnx_ir as ir
import torch
from torch.fx import Node

from qplan.data.stage import CONV_STATE
from qplan.passes import ops
from qplan.passes.lower.builder import Builder, Rule
from qplan.passes.program import arguments, shape, value
from qplan.passes.states import state_of


def _conv_state(b: Builder, node: Node) -> ir.Value:
    x, _, _, lags = arguments(node).values()
    _, tokens, count, _ = shape(node)
    name = f"{CONV_STATE}{len(b.conv_states)}"
    b.conv_states.append(state_of(node, b.precisions, b.program.max_context))
    past = b.typed(ir.Value(name=f"{name}.past"), shape(node), torch.float32)
    inside = b.typed(ir.Value(name=f"{name}.inside"), (1, tokens, count, 1), torch.int64)
    b.inputs += [past, inside]
    b.state_outputs.append(b.output(x, f"{name}.new"))

    def index(op_type: str, *operands: ir.Value) -> ir.Value:
        return b.typed(b.op(op_type, *operands), (tokens, count), torch.int64)

    zero, one, length = (b.get(number, torch.int64) for number in (0, 1, value(x).shape[1]))
    order = b.typed(b.op("Range", zero, length, one), (tokens,), torch.int64)
    places = index("Max", index("Sub", b.reshape(order, (tokens, 1), torch.int64), b.ints(lags)), zero)
    rows = b.typed(b.op("Gather", b.get(x), places, axis=1), shape(node), torch.float32)
    # A choice and not a product, so that one sequence's NaN cannot reach its neighbour in the pass.
    chosen = b.typed(b.op("Greater", inside, zero), (1, tokens, count, 1), torch.bool)
    return b.op("Where", chosen, rows, past)


RULES: dict[object, Rule] = {ops.conv_state: _conv_state}
