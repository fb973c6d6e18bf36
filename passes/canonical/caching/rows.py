"""Computes a decoder's logits only for the tokens that the runner asks about."""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from qplan.passes.canonical.rewrite import Rewrite, is_view
from qplan.passes.ops import aten
from qplan.passes.program import Program, arguments, expression, is_call, is_constant, shape

_SOFTMAX = (aten.softmax.int, aten._softmax.default, aten.log_softmax.int, aten._log_softmax.default)


def restore_rows(program: Program) -> None:
    """A model that scores only its last token is made to score each, as if that one were the last."""
    if not program.autoregressive:
        return
    tail, source = [], program.outputs[0]
    while program.symbol("tokens") not in shape(source) and (operand := _row_operand(source, views=True)):
        tail.append(source)
        source = operand
    if _picks_last_token(program, source):
        _repeat(program, [node for node in tail if not is_view(node)], source.args[0])


def select_rows(program: Program) -> None:
    if not program.autoregressive:
        return
    tail: list[Node] = []
    source = program.outputs[0]
    while not (tail and is_call(tail[-1], aten.linear.default)) and (operand := _row_operand(source)):
        tail.append(source)
        source = operand
    new = Rewrite(program, tail[-1] if tail else program.graph.output_node())
    _repeat(program, tail, new.call(aten.index_select.default, source, 1, program.placeholder("rows")))


def _row_operand(node: Any, views: bool = False) -> Node | None:
    """Its one operand that is no constant, if it works on each row of that alone."""
    operands = [operand for operand in node.all_input_nodes if not is_constant(operand)]
    if len(operands) != 1 or not shape(operands[0]):
        return None
    (operand,) = operands
    if is_view(node):
        alone = views and shape(node)[-1:] == shape(operand)[-1:]
    elif is_call(node, *_SOFTMAX):
        alone = node.args[1] in (-1, len(shape(node)) - 1)
    elif is_call(node, aten.layer_norm.default, aten.rms_norm.default):
        alone = len(node.args[1]) == 1
    else:
        pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        alone = is_call(node, aten.linear.default) or (pointwise and shape(node) == shape(operand))
    return operand if alone else None


def _repeat(program: Program, tail: list[Node], rows: Any) -> None:
    """Makes the output by applying `tail`, which is listed backwards, to [1, rows, width]."""
    for node in reversed(tail):
        operand = _row_operand(node)
        args: Any = map_arg(node.args, lambda x: rows if x is operand else x)  # noqa: B023
        args = (rows, -1, *args[2:]) if is_call(node, *_SOFTMAX) else args
        rows = Rewrite(program, node).call(node.target, *args, **node.kwargs)
    program.graph.output_node().args = ((rows,),)


def _picks_last_token(program: Program, node: Any) -> bool:
    tokens = program.symbol("tokens")
    if not is_call(node, aten.slice.Tensor, aten.index.Tensor):
        return False
    whole, given = shape(node.args[0]), arguments(node)
    if whole[:-1] != (1, tokens) or shape(node) != (1, 1, whole[-1]):
        return False
    if is_call(node, aten.slice.Tensor):
        return expression(given["start"]) in (-1, tokens - 1)
    indices = given["indices"]
    return indices[0] is None and is_constant(indices[1]) and program.evaluate(indices[1]).tolist() == [-1]
