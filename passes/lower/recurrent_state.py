"""The rules for the operators that update a recurrent state in place. `qplan.data.stage` describes them."""

import onnx_ir as ir
from torch.fx import Node

from qplan.passes import ops
from qplan.passes.lower.builder import Builder, Rule
from qplan.passes.program import arguments
from qplan.passes.states import recurrent_state


def _linear_attention(b: Builder, node: Node) -> ir.Value:
    q, k, v, decay, beta, _, _, positions, _ = arguments(node).values()
    tensors = map(b.get, (positions, q, k, v, decay, beta))
    return b.op("qplan.LinearAttention", *tensors, state=_new_state(b, node))


def _causal_conv(b: Builder, node: Node) -> ir.Value:
    x, weight, bias, silu, positions, _ = arguments(node).values()
    tensors = map(b.get, (positions, x, weight, bias))
    return b.op("qplan.CausalConv", *tensors, silu=int(silu), state=_new_state(b, node))


def _new_state(b: Builder, node: Node) -> int:
    b.recurrent_states.append(recurrent_state(node))
    return len(b.recurrent_states) - 1


RULES: dict[object, Rule] = {ops.linear_attention: _linear_attention, ops.causal_conv: _causal_conv}
