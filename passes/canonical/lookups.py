"""Keeps an id that lies outside its embedding table from giving a plausible answer.

PyTorch raises for one, but OpenVINO gives zeros and TVM another row.
"""

from collections.abc import Iterator
from typing import Any

import torch

from qplan.passes.canonical.rewrite import Rewrite, calls
from qplan.passes.ops import aten
from qplan.passes.program import Program, ancestors, is_call, shape, value

_KEEP_VALUES = (aten.reshape.default, aten.permute.default, aten.expand.default, aten._to_copy.default)


def index_limits(program: Program) -> dict[str, int]:
    """For each input that indexes a table as it is, the rows of the smallest. The runner checks these."""
    limits: dict[str, int] = {}
    for _, source, rows in _lookups(program):
        if source.op == "placeholder":
            limits[source.target] = min(rows, limits.get(source.target, rows))
    return limits


def computed_indices(program: Program) -> set[str]:
    """The inputs from which an index is computed."""
    sources = [source for _, source, _ in _lookups(program) if source.op != "placeholder"]
    return {str(node.target) for node in ancestors(sources) if node.op == "placeholder"}


def poison_stray_lookups(program: Program) -> None:
    """The runner cannot check a computed index, so the graph answers a stray one with NaN."""
    if program.decoder:  # its ids and positions are checked, and nothing else goes in
        return
    for node, source, rows in list(_lookups(program)):
        if source.op != "placeholder" and any(item.op == "placeholder" for item in ancestors([source])):
            new, ids = Rewrite(program, node), node.args[1]
            inside = new.call(
                aten.logical_and.default,
                new.call(aten.ge.Scalar, ids, 0),
                new.call(aten.lt.Scalar, ids, rows),
            )
            found = new.call(node.target, *node.args, **node.kwargs)
            nan = new.call(aten.full.default, [], torch.nan, dtype=value(node).dtype)
            new.replace(aten.where.self, new.reshape(inside, (*value(ids).shape, 1)), found, nan)


def _lookups(program: Program) -> Iterator[tuple[Any, Any, int]]:
    """Each embedding, the node that its ids come from unchanged, and its table's rows."""
    for node in calls(program, aten.embedding.default):
        table: Any
        source: Any
        table, source = node.args[:2]
        while is_call(source, *_KEEP_VALUES):
            source = source.args[0]
        if isinstance(rows := shape(table)[0], int):
            yield node, source, rows
