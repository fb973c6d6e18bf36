"""Runs a canonical program in PyTorch: for calibration, and as the reference of a quantised bundle."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from qplan.passes import lazy, ops
from qplan.passes.program import Program, expression, is_constant, shape
from qplan.runtime.format.token_inputs import TOKEN_INPUTS, text_input

Inputs = Mapping[str, Tensor]
Call = Callable[[Node, list[Any], dict[str, Any]], Any]  # computes a node from its arguments
_NUMBER = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_IMPLEMENTATIONS = {**ops.IMPLEMENTATIONS, ops.aten.linear.default: lazy.linear}
_READ_IN_PARTS: dict[object, int] = {
    **dict.fromkeys(ops.LINEAR, 1),
    ops.aten.embedding.default: 0,
}


def call(node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
    return _IMPLEMENTATIONS.get(node.target, node.target)(*args, **kwargs)  # type: ignore[operator]


def interpret(program: Program, inputs: Inputs, compute: Call = call) -> list[Tensor]:
    """The outputs, with weights and activations quantised where the program says."""
    outputs = program.outputs
    found = {node: results[0] for node, results in walk(program, [inputs], compute) if node in outputs}
    return [found[node] if node in found else program.stored(node) for node in outputs]


def walk(program: Program, cases: Sequence[Inputs], compute: Call = call) -> Iterator[tuple[Node, list[Any]]]:
    """Each input and operator in turn, with its value in every case. A value lives until its last use."""
    placeholders = program.graph.find_nodes(op="placeholder")
    sizes = [
        {
            dim: sympy.Integer(size)
            for node in placeholders
            for dim, size in zip(shape(node), case[str(node.target)].shape, strict=True)
            if isinstance(dim, sympy.Symbol)
        }
        for case in cases
    ]
    values: dict[Node, list[Any]] = {}

    def fill(index: int, item: Any) -> Any:
        if isinstance(item, Node):
            return values[item][index]
        size = expression(item)
        return _NUMBER[type(item)](size.xreplace(sizes[index])) if isinstance(size, sympy.Basic) else size

    steps = [node for node in program.graph.nodes if node.op != "output" and not is_constant(node)]
    last_use = {x: node for node in steps for x in node.all_input_nodes}
    for node in steps:
        if node.op == "placeholder":
            results = [case[str(node.target)] for case in cases]
        else:
            values |= {
                x: [operand(program, x, node)] * len(cases) for x in node.all_input_nodes if is_constant(x)
            }
            filled: list[Any] = [
                map_aggregate((node.args, node.kwargs), functools.partial(fill, index))
                for index in range(len(cases))
            ]
            results = [compute(node, list(args), dict(kwargs)) for args, kwargs in filled]
            del filled
        if params := program.activations.get(node):
            results = [
                torch.fake_quantize_per_tensor_affine(x, params.scale, params.zero, 0, 255) for x in results
            ]
        values[node] = results
        for x in node.all_input_nodes:
            if last_use[x] is node or is_constant(x):
                del values[x]
        yield node, results


def operand(program: Program, constant: Node, reader: Node) -> Any:
    """A constant as a bundle holds it. It stays lazy for the operators that can read it in parts."""
    found = program.lazily_stored(constant)
    in_parts = reader.target in _READ_IN_PARTS and reader.args[_READ_IN_PARTS[reader.target]] is constant
    return found if in_parts else lazy.dense(found)


def decoder_inputs(sequences: Sequence[Sequence[int]]) -> dict[str, Tensor]:
    """Whole sequences end to end, with logits for every token."""
    ids = torch.tensor([[token for sequence in sequences for token in sequence]])
    positions = torch.cat([torch.arange(len(sequence)) for sequence in sequences])[None]
    return {"ids": ids, "positions": positions, "rows": torch.arange(ids.shape[1])}


def as_inputs(program: Program, arrays: Mapping[str, Any]) -> dict[str, Tensor]:
    """The program's inputs, from a case of its task. A decoder's `ids` has a row for each sequence."""
    if program.autoregressive:
        others = {name: torch.tensor(array) for name, array in arrays.items() if name != "ids"}
        inputs = decoder_inputs(arrays["ids"].tolist())
        return inputs | others | _token_inputs(program, arrays, inputs["positions"].numpy())
    return {name: torch.tensor(array) for name, array in arrays.items()}


def _token_inputs(program: Program, arrays: Mapping[str, Any], positions: np.ndarray) -> dict[str, Tensor]:
    """Those beside the ids. A case of plain text has none. One sequence's serve each of a batch."""
    count, length = arrays["ids"].shape
    return {
        x.name: torch.tensor(
            np.concatenate(np.resize(own := arrays[x.name][:, :length], (count, *own.shape[1:])))[None]
            if x.name in arrays
            else text_input(x.name, positions, x.shape)
        )
        for x in program.inputs
        if x.name in TOKEN_INPUTS
    }
