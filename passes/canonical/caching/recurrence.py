"""Gives each linear attention its state, and clears away what its block does for padding or layout."""

from typing import Any

from qplan.passes import ops
from qplan.passes.canonical.caching.positions import is_ones
from qplan.passes.canonical.rewrite import Rewrite, calls, either_order
from qplan.passes.ops import aten
from qplan.passes.program import Program, arguments, is_call, is_constant, scope, shape, value

REWRITTEN = {ops.linear_attention}
_SWAP = [0, 2, 1]


def recognise_recurrence(program: Program) -> None:
    keys: list[str] = []
    for node in calls(program, ops.linear_attention):
        key = f"{scope(node)}.recurrence"
        keys.append(f"{key}#{len(keys)}" if key in keys else key)
        *operands, _, _ = arguments(node).values()
        node.args, node.kwargs = (*operands, program.placeholder("positions"), keys[-1]), {}
    for node in calls(program, aten.mul.Tensor) if keys else ():
        for x, mask in either_order(node):  # no token of a pass is padding
            if is_ones(mask) and (shape(x), value(x).dtype) == (shape(node), value(node).dtype):
                node.replace_all_uses_with(x)


def keep_tokens_first(program: Program) -> None:
    """Mamba slices and projects [1, channels, tokens], and so would transpose there and back."""
    for node in calls(program, aten.permute.default) if calls(program, ops.linear_attention) else ():
        inner: Any = node.args[0]
        if not _is_swap(node):
            continue
        if is_call(inner, aten.slice.Tensor) and _is_swap(inner.args[0]):
            whole, dim, *bounds = arguments(inner).values()
            Rewrite(program, node).replace(aten.slice.Tensor, whole.args[0], _SWAP[dim], *bounds)
        elif is_call(inner, aten.matmul.default) and _is_swap(inner.args[1]):
            weight, x = inner.args
            if is_constant(weight) and len(shape(weight)) == 2:
                Rewrite(program, node).replace(aten.linear.default, x.args[0], weight, None)


def _is_swap(node: Any) -> bool:
    return is_call(node, aten.permute.default) and list(node.args[1]) == _SWAP
