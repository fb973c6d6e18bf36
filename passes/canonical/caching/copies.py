"""Gives the copies of a decoder's tokens an axis of their own, where a model stacks one for each expert.

Along one axis with the tokens, nothing would show that the copies treat each token alone.
"""

from typing import Any

from qplan.passes.canonical.rewrite import Rewrite, calls, either_order
from qplan.passes.ops import aten
from qplan.passes.program import Program, is_call, shape, value


def separate_copies(program: Program) -> None:
    """`(x.repeat(copies, 1) * weights).reshape(copies, tokens, width)` becomes a broadcast."""
    for node in calls(program, aten.reshape.default) if program.autoregressive else ():
        product: Any = node.args[0]
        for stacked, weights in either_order(product) if is_call(product, aten.mul.Tensor) else ():
            if not is_call(stacked, aten.repeat.default) or not is_call(weights, aten.reshape.default):
                continue
            x, (copies, *others) = stacked.args
            by_copy = others == [1] and shape(node) == (copies, *shape(x))
            if by_copy and len(shape(x)) == 2 and shape(weights) == (shape(stacked)[0], 1):
                new = Rewrite(program, node)
                new.replace(aten.mul.Tensor, x, new.reshape(weights, (*value(node).shape[:2], 1)))
