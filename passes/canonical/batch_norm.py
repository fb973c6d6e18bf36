"""Folds inference batch norm into the convolution or linear before it, or into a scale and a shift."""

import operator
from typing import Any

from qplan.errors import QplanError
from qplan.passes.canonical.rewrite import Rewrite, calls
from qplan.passes.ops import aten
from qplan.passes.program import Program, arguments, is_call, is_constant, shape

REWRITTEN = {aten._native_batch_norm_legit_no_training.default}


def fold_batch_norm(program: Program) -> None:
    for node in calls(program, *REWRITTEN):
        new = Rewrite(program, node)
        x, weight, bias, mean, variance, _, epsilon = arguments(node).values()
        scale = new.call(aten.rsqrt.default, new.call(aten.add.Tensor, variance, epsilon))
        scale = scale if weight is None else new.call(aten.mul.Tensor, scale, weight)
        shift = new.call(aten.neg.default, new.call(aten.mul.Tensor, mean, scale))
        shift = shift if bias is None else new.call(aten.add.Tensor, shift, bias)
        if _can_absorb(x) and is_constant(shift):
            source, matrix, own_bias, *geometry = arguments(x).values()
            matrix = new.call(
                aten.mul.Tensor, matrix, new.reshape(scale, _leading(scale, len(shape(matrix))))
            )
            if own_bias is not None:
                shift = new.call(aten.add.Tensor, shift, new.call(aten.mul.Tensor, own_bias, scale))
            y = new.call(x.target, source, matrix, shift, *geometry)
            y.meta["scope"] = x.meta["scope"]
        else:
            sizes = _leading(scale, len(shape(x)) - 1)
            y = new.call(aten.mul.Tensor, x, new.reshape(scale, sizes))
            y = new.call(aten.add.Tensor, y, new.reshape(shift, sizes))
        for user in list(node.users):
            if not is_call(user, operator.getitem) or user.args[1] != 0:
                raise QplanError(f"{program.where(node)}: its saved statistics are used; export in eval mode")
            user.replace_all_uses_with(y)


def _can_absorb(x: Any) -> bool:
    if is_call(x, aten.convolution.default):
        return len(x.users) == 1 and is_constant(x.args[1]) and not arguments(x)["transposed"]
    return is_call(x, aten.linear.default) and len(x.users) == 1 and len(shape(x)) == 2


def _leading(vector: Any, rank: int) -> list[Any]:
    """The shape that spreads a vector over the first of `rank` dimensions."""
    return [*shape(vector), *[1] * (rank - 1)]
