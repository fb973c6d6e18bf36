"""Turns a bias on attention's scores that follows from the distance between two tokens into a table.

A cache needs it so, to reach the tokens that it holds. An encoder gains too: the model finds a distance's
bucket by truncating a logarithm, and an engine whose last bit differs would pick the next one.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from qplan.data.inputs import axes_of
from qplan.errors import QplanError
from qplan.passes import ops
from qplan.passes.canonical.rewrite import Rewrite, calls
from qplan.passes.ops import aten
from qplan.passes.program import Program, ancestors, arguments, is_call, is_constant, shape, value
from qplan.passes.refusals import NO_CACHE

_BLOCK = 256  # tokens whose every pair is computed at once


def tabulate_biases(program: Program) -> None:
    if program.encoder_input is None:
        return
    tables: dict[Node, Node | None] = {}  # layers mostly share their bias
    for node in calls(program, ops.causal_attention, aten.scaled_dot_product_attention.default):
        causal = is_call(node, ops.causal_attention)
        name = "bias" if causal else "attn_mask"
        if (bias := arguments(node)[name]) is None:
            continue
        if is_call(bias, aten.full.default) and bias.args[1] == 0 and value(bias).is_floating_point():
            _set(node, name, None)
            continue
        if bias not in tables:
            tables[bias] = _tabulated(program, node, bias, causal)
        if causal and (tables[bias] is None or shape(node.args[0])[1] != shape(node.args[1])[1]):  # type: ignore[arg-type]
            raise QplanError(
                f"{program.where(node)} adds a bias to its scores that is not one number for each head of"
                f" keys and each distance; {NO_CACHE}"
            )
        _set(node, name, tables[bias] or bias)


def _set(node: Any, name: str, given: Node | None) -> None:
    if name in node.kwargs:
        node.update_kwarg(name, given)
    else:
        node.update_arg(list(arguments(node)).index(name), given)


def _tabulated(program: Program, node: Any, bias: Node, causal: bool) -> Node | None:
    """For causal attention the table, [heads, context]. Otherwise the same bias, looked up in one."""
    length = shape(bias)[-1]
    if shape(bias) != (1, shape(node.args[0])[1], length, length) or length not in program.axis_names:
        return None
    if not causal and length == program.symbol("tokens"):  # a mask, which `canonical.caching.causal` reads
        return None
    steps = ancestors([bias], stop=is_constant)
    ranges = [step for step in steps if is_call(step, aten.arange.default) and shape(step) == (length,)]
    if not ranges or any(step.op == "placeholder" for step in steps):
        return None
    longest = axes_of(program.inputs)[program.axis_names[length]].high

    def at(places: Tensor) -> Tensor:
        return program.evaluate(bias, {each: places.to(value(each).dtype) for each in ranges})[0]

    table = torch.zeros(shape(bias)[1], 2 * longest - 1)  # by the query's place less the key's
    for block in torch.arange(longest).split(_BLOCK):
        pairs = at(torch.cat([block.new_zeros(1), block]))
        table[:, longest - 1 - block], table[:, longest - 1 + block] = pairs[:, 0, 1:], pairs[:, 1:, 0]
    for places in _probes(longest):
        distances = places[:, None] - places
        if ((at(places) != table[:, longest - 1 + distances]) & ((distances >= 0) | (not causal))).any():
            return None
    new = Rewrite(program, node)
    if causal:
        return new.constant("distances", table[:, longest - 1 :].clone())
    size = value(bias).shape[-1]
    order = new.call(aten.arange.default, size)
    queries = new.reshape(new.call(aten.add.Tensor, order, longest - 1), (size, 1))
    indices = new.reshape(new.call(aten.sub.Tensor, queries, order), (size * size,))
    picked = new.call(aten.index_select.default, new.constant("distances", table), 1, indices)
    return new.reshape(picked, value(bias).shape)


def _probes(longest: int) -> Iterator[Tensor]:
    """Short and long runs of tokens, and some from all over the context."""
    for count in (1, 2, _BLOCK):
        yield torch.arange(min(count, longest))
    yield torch.randperm(longest, generator=torch.Generator().manual_seed(0))[:_BLOCK].sort().values
