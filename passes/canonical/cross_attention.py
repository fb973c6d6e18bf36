"""Spells cross-attention out, so that its keys and values are laid out once, by the encoder.

A fused kernel takes them with the heads side by side, and would rearrange them for every token.
"""

from qplan.passes.canonical.rewrite import Rewrite, calls
from qplan.passes.ops import aten
from qplan.passes.program import Program, arguments, shape


def spell_out_cross_attention(program: Program) -> None:
    if program.encoder_input is None:
        return
    tokens = program.symbol("tokens")
    for node in calls(program, aten.scaled_dot_product_attention.default):
        q, k, v, bias, _, causal, scale, grouped = arguments(node).values()
        if tokens in shape(k) or tokens not in shape(q) or len(shape(q)) != 4 or causal or grouped or bias:
            continue
        new = Rewrite(program, node)
        scale = shape(q)[-1] ** -0.5 if scale is None else scale
        q = q if scale == 1 else new.call(aten.mul.Tensor, q, scale)
        scores = new.call(aten.matmul.default, q, new.call(aten.permute.default, k, [0, 1, 3, 2]))
        new.replace(aten.matmul.default, new.call(aten.softmax.int, scores, -1), v)
