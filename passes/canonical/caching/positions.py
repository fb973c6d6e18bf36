"""Makes a decoder that counts its tokens from zero read their positions instead."""

from typing import Any

from torch.fx import Node

from qplan.passes.canonical.rewrite import Rewrite, calls, is_view
from qplan.passes.ops import aten
from qplan.passes.program import Program, arguments, is_call, is_constant, shape, value

_RANGES = (aten.arange.default, aten.arange.start, aten.arange.start_step)


def recognise_positions(program: Program) -> None:
    """A range of the tokens' length, as many rows of a table, or a running sum of ones."""
    if not program.autoregressive:
        return
    tokens = program.symbol("tokens")
    for node in calls(program, *_RANGES, aten.slice.Tensor, aten.cumsum.default):
        new, given = Rewrite(program, node), arguments(node)
        start, step, dim = given.get("start") or 0, given.get("step", 1), given.get("dim", 0)
        if shape(node)[dim] != tokens or not all(isinstance(n, int | float) for n in (start, step)):
            continue
        if is_call(node, *_RANGES):
            new.finish(_counted(program, new, start, step, value(node).dtype))
        elif is_call(node, aten.slice.Tensor) and is_constant(given["self"]) and start >= 0:
            new.replace(aten.index_select.default, given["self"], dim, _counted(program, new, start, step))
        elif is_call(node, aten.cumsum.default) and is_ones(given["self"]):
            sizes = [
                size if axis == tokens else 1
                for size, axis in zip(value(node).shape, shape(node), strict=True)
            ]
            counts = new.reshape(_counted(program, new, 1, 1, value(node).dtype), sizes)
            new.replace(aten.expand.default, counts, list(value(node).shape))


def _counted(program: Program, new: Rewrite, start: float, step: float, dtype: Any = None) -> Node:
    positions = program.placeholder("positions")
    result = new.reshape(positions, value(positions).shape[1:])
    result = new.call(aten._to_copy.default, result, dtype=dtype or value(positions).dtype)
    result = result if step == 1 else new.call(aten.mul.Tensor, result, step)
    return new.call(aten.add.Tensor, result, start) if start else result


def is_ones(node: Any) -> bool:
    while is_view(node) or is_call(node, aten._to_copy.default, aten.expand.default, aten.slice.Tensor):
        node = node.args[0]
    return is_call(node, aten.full.default) and isinstance(node.args[1], int | float) and node.args[1] == 1
