"""Runs a canonical program in PyTorch: for calibration, and as the reference of a lossy bundle."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from qplan.passes import ops
from qplan.passes.program import Program, expression, is_constant, shape

Inputs = Mapping[str, Tensor]
Call = Callable[[Node, list[Any], dict[str, Any]], Any]  # computes a node from its arguments


def call(node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
    return ops.IMPLEMENTATIONS.get(node.target, node.target)(*args, **kwargs)  # type: ignore[operator]


def interpret(program: Program, inputs: Inputs, compute: Call = call) -> list[Tensor]:
    """The outputs, with the weights narrowed where the program says. A value lives until its last use."""
    values: dict[Node, Any] = {
        node: inputs[str(node.target)] for node in program.graph.find_nodes(op="placeholder")
    }
    sizes = {
        dim: sympy.Integer(size)
        for node, tensor in values.items()
        for dim, size in zip(shape(node), tensor.shape, strict=True)
        if isinstance(dim, sympy.Symbol)
    }

    def fill(item: Any) -> Any:
        if isinstance(item, Node):
            return program.stored(item) if is_constant(item) else values[item]
        if isinstance(size := expression(item), sympy.Basic):
            kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(item)]
            return kind(size.xreplace(sizes))
        return size

    last_use = {operand: node for node in program.graph.nodes for operand in node.all_input_nodes}
    for node in program.graph.nodes:
        if node.op == "call_function" and not is_constant(node):
            args, kwargs = map_aggregate(node.args, fill), map_aggregate(node.kwargs, fill)
            values[node] = compute(node, list(args), dict(kwargs))  # type: ignore[arg-type]
            for operand in node.all_input_nodes:
                if last_use[operand] is node:
                    values.pop(operand, None)
    return [fill(node) for node in program.outputs]


def decoder_inputs(sequences: Sequence[Sequence[int]]) -> dict[str, Tensor]:
    """Whole sequences end to end, with logits for every token."""
    ids = torch.tensor([[token for sequence in sequences for token in sequence]])
    positions = torch.cat([torch.arange(len(sequence)) for sequence in sequences])[None]
    return {"ids": ids, "positions": positions, "rows": torch.arange(ids.shape[1])}
