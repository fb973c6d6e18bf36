"""Makes every product with a constant matrix a `linear`, applied to its input's original shape."""

from typing import Any

from qplan.passes.canonical.rewrite import Rewrite, calls
from qplan.passes.ops import aten
from qplan.passes.program import Program, arguments, is_call, is_constant, shape, value

REWRITTEN = {aten.addmm.default, aten.linear.default}


def recognise_linear(program: Program) -> None:
    """Afterwards a `linear` always has a constant matrix, and a constant vector or no bias."""
    for node in calls(program, aten.linear.default, aten.addmm.default, aten.mm.default, aten.matmul.default):
        new, given = Rewrite(program, node), arguments(node)
        bias: Any = None
        if node.target is aten.linear.default:
            x, weight, bias = given.values()
            matrix = new.call(aten.permute.default, weight, [1, 0]) if len(shape(weight)) == 2 else weight
        elif node.target is aten.addmm.default:
            bias, x, matrix, beta, alpha = given.values()
            bias = bias if beta == 1 else new.call(aten.mul.Tensor, bias, beta) if beta else None
            x = x if alpha == 1 else new.call(aten.mul.Tensor, x, alpha)
        else:
            x, matrix = given.values()

        if is_constant(matrix) and len(shape(matrix)) == 2 and value(x).is_floating_point():
            fused = bias if is_constant(bias) and shape(bias) == shape(matrix)[1:] else None
            y = new.call(aten.linear.default, x, new.call(aten.permute.default, matrix, [1, 0]), fused)
            bias = None if fused else bias
        else:
            y = new.call(aten.matmul.default, x, matrix)
        new.finish(y if bias is None else new.call(aten.add.Tensor, y, bias))


def unflatten_linear(program: Program) -> None:
    """Models flatten the batch for addmm. Undoing that lets the two reshapes around it cancel."""
    for node in calls(program, aten.linear.default):
        x: Any = node.args[0]
        if is_call(x, aten.reshape.default) and shape(x.args[0])[-1:] == shape(x)[-1:]:
            new = Rewrite(program, node)
            new.finish(new.reshape(new.call(node.target, x.args[0], *node.args[1:]), value(node).shape))
