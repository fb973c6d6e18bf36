"""Makes an index that is out of range an error, as it is in PyTorch.

Left to the engines, it gives zeros, another element, or a write outside the tensor.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from qplan.passes.canonical.rewrite import Rewrite, calls
from qplan.passes.ops import aten
from qplan.passes.program import Program, ancestors, arguments, expression, is_call, origin, shape, value

_KEEP_VALUES = (aten.reshape.default, aten.permute.default, aten.expand.default, aten._to_copy.default)
# Their arguments are `self`, `dim` and `index`, in that order.
_ALONG = (
    *(aten.index_select.default, aten.gather.default, aten.scatter.src, aten.scatter.value),
    *(aten.scatter_add.default, aten.scatter_reduce.two, aten.index_add.default),
)
# Their second argument has an index, or None, for each dimension.
_BY_DIMENSION = (aten.index.Tensor, aten.index_put.default)
_RANKINGS = (aten.topk.default, aten.sort.default, aten.sort.stable, aten.max.dim, aten.min.dim)


def index_limits(program: Program) -> dict[str, int]:
    """For each input that indexes a table as it is, the rows of the smallest. The runner checks these."""
    limits: dict[str, int] = {}
    for source, rows in _tables(program):
        if source.op == "placeholder":
            limits[source.target] = min(rows, limits.get(source.target, rows))
    return limits


def computed_indices(program: Program) -> set[str]:
    """The inputs from which a table's index is computed."""
    sources = [source for source, _ in _tables(program) if source.op != "placeholder"]
    return {str(node.target) for node in ancestors(sources) if node.op == "placeholder"}


def check_indices(program: Program) -> None:
    """Each index that depends on the inputs' values, unless the runner checks it, or it cannot be stray."""
    for node in calls(program, aten.embedding.default, *_ALONG, *_BY_DIMENSION):
        new, source = Rewrite(program, node), node.args[0]
        sizes: Any = value(source).shape or (1,)  # type: ignore[arg-type]
        index: Any = node.args[2 if node.target in _ALONG else 1]
        if node.meta.get("in_range"):
            continue
        if node.target in _ALONG:
            node.update_arg(2, in_range(new, node, index, sizes[node.args[1]]))
        elif node.target in _BY_DIMENSION:
            node.update_arg(1, [*_each_in_range(new, node, index, sizes)])
        elif _unchanged(index).op != "placeholder" or not isinstance(sizes[0], int):
            node.update_arg(1, in_range(new, node, index, sizes[0]))


def in_range(new: Rewrite, user: Node, index: Node, size: Any, negative: bool = False) -> Node:
    """`index`, checked against a dimension of this size, and with 0 for each stray value.

    `negative`: it may count from the end.
    """
    if 0 in shape(index) or not _depends_on_values(index) or _is_within(index, size):
        return index
    last = expression(size - 1)
    span = f"{-size if negative else 0} to {last}" if isinstance(last, int) else "its dimension"
    stray = new.call(
        aten.logical_or.default,
        new.call(aten.lt.Scalar, index, -size if negative else 0),
        new.call(aten.ge.Scalar, index, size),
    )
    message = f"an index of {origin(user)} is outside {span}; PyTorch refuses this input too, so correct it"
    return new.failing_where(new.call(aten.masked_fill.Scalar, index, stray, 0), stray, message)


def _each_in_range(new: Rewrite, user: Node, indices: list[Any], sizes: Any) -> Iterator[Node | None]:
    dim = 0
    for index in indices:
        is_mask = index is not None and value(index).dtype in (torch.bool, torch.uint8)
        yield index if index is None or is_mask else in_range(new, user, index, sizes[dim], negative=True)
        dim += len(shape(index)) if is_mask else 1


def _depends_on_values(index: Node) -> bool:
    """What follows from sizes alone is verified, and so is what follows from a decoder's positions."""
    given = {node.target for node in ancestors([index]) if node.op == "placeholder"}
    inputs = {node.target for node in index.graph.find_nodes(op="placeholder")}
    derived = {"positions", "rows"}
    return bool(given - derived if inputs >= {"ids", *derived} else given)


def _is_within(index: Node, size: Any) -> bool:
    """Whether it is a place in a dimension of this size, such as the experts that a router has ranked."""
    source = _unchanged(index)
    if is_call(source, operator.getitem) and source.args[1] == 1 and is_call(source.args[0], *_RANKINGS):
        source = source.args[0]
    elif not is_call(source, aten.argmax.default, aten.argmin.default):
        return False
    dim, sizes = arguments(source)["dim"], shape(source.args[0])
    return dim is not None and bool(sizes) and sizes[dim] == expression(size)


def _unchanged(index: Any) -> Any:
    """The node that its values come from."""
    while is_call(index, *_KEEP_VALUES):
        index = index.args[0]
    return index


def _tables(program: Program) -> Iterator[tuple[Any, int]]:
    """For each embedding, the node that its ids come from unchanged, and its table's rows."""
    for node in calls(program, aten.embedding.default):
        table: Any = node.args[0]
        if isinstance(rows := shape(table)[0], int):
            yield _unchanged(node.args[1]), rows
