"""Recognises `x * rsqrt(mean(x ** 2) + epsilon) * weight`."""

from typing import Any

from qplan.passes.canonical.rewrite import Rewrite, calls, either_order
from qplan.passes.ops import aten
from qplan.passes.program import Program, arguments, is_call, is_constant, shape


def recognise_rms_norm(program: Program) -> None:
    for node in calls(program, aten.mul.Tensor):
        for x, other in either_order(node):
            if (epsilon := _epsilon(other, x)) is not None:
                Rewrite(program, node).replace(aten.rms_norm.default, x, [shape(x)[-1]], None, epsilon)
            elif is_call(x, aten.rms_norm.default) and is_constant(other):
                source, sizes, weight, epsilon = arguments(x).values()
                if weight is None and shape(other) == tuple(sizes):
                    Rewrite(program, node).replace(aten.rms_norm.default, source, sizes, other, epsilon)


def _epsilon(node: Any, x: Any) -> float | None:
    """The epsilon, if `node` is the reciprocal root mean square of `x` along its last dimension."""
    inverse_root = is_call(node, aten.pow.Tensor_Scalar) and node.args[1] == -0.5
    if not (inverse_root or is_call(node, aten.rsqrt.default)) or not is_call(node.args[0], aten.add.Tensor):
        return None
    for mean, epsilon in either_order(node.args[0]):
        if is_call(mean, aten.mean.dim) and isinstance(epsilon, float):
            square, dims, keepdim, _ = arguments(mean).values()
            squared = is_call(square, aten.pow.Tensor_Scalar) and square.args == (x, 2)
            if squared and keepdim and dims in ([-1], [len(shape(x)) - 1]) and isinstance(shape(x)[-1], int):
                return epsilon
    return None
