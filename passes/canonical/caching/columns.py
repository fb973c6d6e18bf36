"""Traces attention's heads back to their projections' columns, where reordering them costs nothing."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from qplan.passes.canonical.rewrite import Rewrite
from qplan.passes.ops import aten
from qplan.passes.program import Program, ancestors, arguments, is_call, shape, value

_MOVES = aten.reshape.default, aten.permute.default, aten.slice.Tensor, aten.cat.default, aten.neg.default
_TOKENS = 3  # enough to see one token's values move to another


class Columns(NamedTuple):
    projection: Node
    numbers: torch.Tensor  # [heads, size], counting from 1, and negative where the value is negated


def columns_of(program: Program, node: Any) -> Columns | None:
    """For [1, heads, tokens, size], if each token's values only move from its own row of one `linear`."""
    if not isinstance(node, Node):
        return None
    moves = ancestors([node], stop=lambda each: not is_call(each, *_MOVES))
    sources = {each for move in moves for each in move.all_input_nodes}.difference(moves)
    if len(sources) != 1 or not is_call(projection := sources.pop(), aten.linear.default):
        return None
    *rows, width = shape(projection)
    tokens = program.symbol("tokens")
    if (
        rows not in ([tokens], [1, tokens])
        or shape(node)[::2] != (1, tokens)
        or any(map(_cuts_tokens, moves))
    ):
        return None
    numbered = torch.arange(1, _TOKENS * width + 1).reshape(*rows[:-1], _TOKENS, width)
    moved = program.evaluate(node, {projection: numbered})[0].transpose(0, 1)
    numbers = moved - moved.sign() * width * torch.arange(_TOKENS)[:, None, None]
    return Columns(projection, numbers[0]) if (numbers == numbers[0]).all() else None


def one_projection(program: Program, attention: Node, parts: Sequence[Columns]) -> Node | None:
    """[1, tokens, the parts side by side] as one `linear`, if that can take their projections' place."""
    projections = [*dict.fromkeys(part.projection for part in parts)]
    inputs, weights, biases = zip(*(each.args for each in projections), strict=True)
    widths = [int(shape(each)[-1]) for each in projections]
    order = torch.cat(
        [part.numbers.flatten() - 1 + sum(widths[: projections.index(part.projection)]) for part in parts]
    )
    if len({*inputs}) > 1 or any(biases) != all(biases) or any((part.numbers < 0).any() for part in parts):
        return None
    if not order.sort().values.equal(torch.arange(sum(widths))) or _escapes(projections, attention):
        return None
    new = Rewrite(program, attention)
    # Blocks that share weights must share the order too, or each would get a matrix of its own.
    name = f"order_{hashlib.sha256(order.numpy().tobytes()).hexdigest()[:16]}"
    known = (each for each in program.graph.find_nodes(op="get_attr") if str(each.target).startswith(name))
    rows = next(known, None) or new.constant(name, order)
    weight, bias = (
        new.call(aten.index_select.default, new.call(aten.cat.default, [*each]), 0, rows)
        if all(each)
        else None
        for each in (weights, biases)
    )
    joined = new.call(aten.linear.default, inputs[0], weight, bias)
    return new.reshape(joined, (1, *value(joined).shape[-2:]))


def _escapes(projections: Sequence[Node], attention: Node) -> bool:
    """Whether they reach the model's output by another way, and so would have to stay."""
    seen, pending = {attention}, [*projections]
    while pending:
        if (node := pending.pop()).op == "output":
            return True
        pending += node.users.keys() - seen
        seen |= node.users.keys()
    return False


def _cuts_tokens(node: Node) -> bool:
    """What that does at one length says nothing of another."""
    if not is_call(node, aten.slice.Tensor, aten.cat.default):
        return False
    dim = arguments(node)["dim"]
    return any(not isinstance(shape(each)[dim], int) for each in node.all_input_nodes)
