"""Makes every matmul with a constant matrix a `linear`, applied to its input's original shape."""

from typing import Any

from qplan.errors import QplanError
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
            if _is_fusable(x, weight) and (bias is None or _fits(bias, shape(weight)[0])):
                node.args, node.kwargs = (x, weight, bias), {}
                continue
            matrix = new.call(aten.permute.default, weight, [1, 0]) if len(shape(weight)) == 2 else weight
        elif node.target is aten.addmm.default:
            bias, x, matrix, beta, alpha = given.values()
            bias = bias if beta == 1 else new.call(aten.mul.Tensor, bias, beta) if beta else None
            x = x if alpha == 1 else new.call(aten.mul.Tensor, x, alpha)
        else:
            x, matrix = given.values()

        if value(x).dtype != value(matrix).dtype:  # tracing lets it pass
            raise QplanError(
                f"{program.where(node)} multiplies {value(x).dtype} by {value(matrix).dtype},"
                " which PyTorch cannot; check the inputs' types"
            )
        if _is_fusable(x, matrix):
            fused = bias if _fits(bias, shape(matrix)[1]) else None
            weight = new.call(aten.permute.default, matrix, [1, 0])
            y = new.call(aten.linear.default, x, weight, fused, result=value(node))
            bias = None if fused else bias
        else:
            y = new.call(aten.matmul.default, x, matrix)
        if bias is not None:  # a bias that is a row does not make a vector a matrix
            y = new.reshape(new.call(aten.add.Tensor, y, bias), value(node).shape)
        new.finish(y)


def _is_fusable(x: Any, matrix: Any) -> bool:
    floats = value(x).is_floating_point() and value(x).dtype == value(matrix).dtype
    return floats and is_constant(matrix) and len(shape(matrix)) == 2


def _fits(bias: Any, width: Any) -> bool:
    return is_constant(bias) and shape(bias) == (width,)


def unflatten_linear(program: Program) -> None:
    """Models flatten the batch for addmm. Undoing that lets the two reshapes around it cancel."""
    for node in calls(program, aten.linear.default):
        x: Any = node.args[0]
        if is_call(x, aten.reshape.default) and shape(x.args[0])[-1:] == shape(x)[-1:]:
            new = Rewrite(program, node)
            new.finish(new.reshape(new.call(node.target, x.args[0], *node.args[1:]), value(node).shape))
