"""Finds the integer inputs that index an embedding table, and so the values that they may take."""

from typing import Any

from qplan.passes.ops import aten
from qplan.passes.program import Program, is_call, shape

_KEEP_VALUES = (aten.reshape.default, aten.permute.default, aten.expand.default, aten._to_copy.default)


def index_limits(program: Program) -> dict[str, int]:
    """By input name: the rows of the smallest table that it indexes."""
    limits: dict[str, int] = {}
    for node in program.graph.find_nodes(op="call_function", target=aten.embedding.default):
        table: Any
        table, source = node.args[:2]
        while is_call(source, *_KEEP_VALUES):
            source = source.args[0]
        if source.op == "placeholder" and isinstance(rows := shape(table)[0], int):
            limits[source.target] = min(rows, limits.get(source.target, rows))
    return limits
