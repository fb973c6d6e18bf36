"""Rules for recurrent state on ONNX Runtime's CPU provider, whose kernels update it in place."""

import onnx_ir as ir

from qplan.backends.common.expansion import Expansion, Rule, operands
from qplan.backends.common.recurrent_state import with_state
from qplan.data.stage import dims_of


def _linear_attention(e: Expansion, node: ir.Node) -> ir.Value:
    _, q, k, v, decay, beta = operands(node, 6)
    heads, size, _ = e.stage.recurrent[node.attributes["state"].as_int()].shape
    return with_state(
        e,
        node,
        "com.microsoft.LinearAttention",
        [q, k, v],
        [decay] if beta is None else [decay, beta],
        q_num_heads=int(dims_of(q)[2]) // size,
        kv_num_heads=heads,
        scale=1.0,
        update_rule="gated" if beta is None else "gated_delta",
    )


def _causal_conv(e: Expansion, node: ir.Node) -> ir.Value:
    _, x, weight, bias = operands(node, 4)
    by_channel = e.op("Unsqueeze", e.op("Transpose", weight), e.constant([1]))
    activation = "silu" if node.attributes["silu"].as_int() else "none"
    op_type = "com.microsoft.CausalConvWithState"
    return with_state(e, node, op_type, [x, by_channel, bias], [], activation=activation, channels_last=1)


RULES: dict[str, Rule] = {"LinearAttention": _linear_attention, "CausalConv": _causal_conv}
