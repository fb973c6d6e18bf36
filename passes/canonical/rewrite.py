"""Adds nodes to a program, with the annotations that traced nodes have."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from qplan.passes.checks import checked
from qplan.passes.ops import aten
from qplan.passes.program import Program, add_call, annotate, is_call, scope, shape, value


class Rewrite:
    """Builds a replacement for `anchor`, just ahead of it and in its module's name."""

    def __init__(self, program: Program, anchor: Node) -> None:
        self._program, self._anchor = program, anchor
        self._fake = value(program.graph.find_nodes(op="placeholder")[0]).fake_mode

    def call(self, target: Any, *args: Any, result: Any = None, **kwargs: Any) -> Node:
        """`result` spares the shape inference, when the caller knows it."""
        if result is None:
            with self._fake, self._fake.shape_env.suppress_guards():
                result = target(*map_arg(args, value), **kwargs)
        with self._program.graph.inserting_before(self._anchor):
            return add_call(self._program.graph, target, args, kwargs, result, scope(self._anchor))

    def reshape(self, node: Node, sizes: Sequence[Any]) -> Node:
        with self._fake:
            result = value(node).new_empty(sizes)
        return self.call(aten.reshape.default, node, list(sizes), result=result)

    def constant(self, name: str, tensor: torch.Tensor) -> Node:
        name = f"{name}_{len(self._program.tensors)}"
        self._program.tensors[name] = tensor
        with self._program.graph.inserting_before(self._anchor):
            node = self._program.graph.create_node("get_attr", name)
        return annotate(node, self._fake.from_tensor(tensor, static_shapes=True), "")

    def failing_where(self, x: Node, faults: Node, message: str) -> Node:
        """Stands for `x`. The runner raises `message` after a pass in which any of `faults` was true."""
        return self.call(checked, x, faults, message, result=value(x))

    def finish(self, replacement: Node) -> None:
        self._anchor.replace_all_uses_with(replacement)

    def replace(self, target: Any, *args: Any, **kwargs: Any) -> None:
        """Finishes with one call whose result has the anchor's shape."""
        self.finish(self.call(target, *args, result=value(self._anchor), **kwargs))


def calls(program: Program, *targets: object) -> list[Node]:
    return [node for node in program.graph.nodes if node.op == "call_function" and node.target in targets]


def either_order(node: Node) -> list[tuple[Any, Any]]:
    """The operands of a commutative call, both ways round. An `alpha` makes it no match."""
    if len(node.args) != 2 or node.kwargs.get("alpha", 1) != 1:
        return []
    return [(node.args[0], node.args[1]), (node.args[1], node.args[0])]


def is_view(node: Any) -> bool:
    """Whether it has its operand's elements in the same order."""
    if not is_call(node, aten.permute.default):
        return is_call(node, aten.reshape.default)
    sizes = shape(node.args[0])
    moved = [dim % len(sizes) for dim in node.args[1] if sizes[dim] != 1]
    return moved == sorted(moved)
