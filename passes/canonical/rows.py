"""Computes a decoder's logits only for the tokens that the runner asks about."""

from typing import Any

import torch

from qplan.errors import QplanError
from qplan.passes import ops
from qplan.passes.canonical.rewrite import Rewrite, calls
from qplan.passes.ops import aten
from qplan.passes.program import Program, is_call, is_constant, shape, size_arguments

_TAKE_A_SHAPE = (aten.reshape.default, aten.expand.default, aten.full.default)


def select_rows(program: Program) -> None:
    if not program.decoder:
        return
    _refuse_other_state(program)
    tail: list[Any] = []
    source = program.outputs[0]
    while not (tail and is_call(tail[-1], aten.linear.default)):
        operands = [operand for operand in source.all_input_nodes if not is_constant(operand)]
        pointwise = torch.Tag.pointwise in getattr(source.target, "tags", ())
        if len(operands) != 1 or not (pointwise or is_call(source, aten.linear.default)):
            break
        tail.append(source)
        source = operands[0]

    output = program.graph.output_node()
    new = Rewrite(program, tail[-1] if tail else output)
    selected = new.call(aten.index_select.default, source, 1, program.placeholder("rows"))
    for node in reversed(tail):
        args: Any = [selected if arg is source else arg for arg in node.args]
        selected, source = Rewrite(program, node).call(node.target, *args, **node.kwargs), node
    output.args = ((selected,),)


def _refuse_other_state(program: Program) -> None:
    """A cache is only right if tokens meet nowhere but in attention."""
    cure = "qplan caches attention and no other state, so it cannot generate with this model"
    if not calls(program, ops.cached_attention):
        raise QplanError(f"{program.place}: it does not use transformers' attention interface; {cure}")
    tokens = program.symbol("tokens")
    for node in program.graph.nodes:
        if node.op != "call_function" or not isinstance(node.meta["val"], torch.Tensor):
            continue
        dynamic = [dim for dim in shape(node) if not isinstance(dim, int)]
        fed_tokens = any(
            tokens in shape(x) for x in node.all_input_nodes if isinstance(x.meta["val"], torch.Tensor)
        )
        counts_tokens = size_arguments(node) and not is_call(node, *_TAKE_A_SHAPE)
        in_proportion = len(dynamic) == 1 and (dynamic[0] / tokens).is_Integer
        if counts_tokens or ((dynamic or fed_tokens) and not in_proportion):
            raise QplanError(
                f"{program.where(node)} mixes, counts or routes tokens outside attention; {cure}"
            )
