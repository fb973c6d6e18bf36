"""Proves that a decoder's tokens meet only in the operators that keep state, which makes a cache right.

An operator passes only if it is known to treat each token alone. A short check against PyTorch could not
stand in for this: a shift by 200 tokens, or a scale that depends on the length, would slip through.
"""

import math
import operator
from typing import Any

import torch
from torch.fx import Node

from qplan.errors import QplanError
from qplan.passes import ops
from qplan.passes.canonical.rewrite import calls
from qplan.passes.ops import STATEFUL, aten
from qplan.passes.program import (
    Dim,
    Program,
    ancestors,
    arguments,
    expression,
    is_call,
    shape,
    size_arguments,
    value,
)
from qplan.passes.refusals import NO_CACHE

# These could reach along the tokens' axis only by changing its size, or with a dynamic size as an argument.
_BY_SHAPE = {
    *(
        aten.permute.default,
        aten.expand.default,
        aten.repeat.default,
        aten.full.default,
        aten._to_copy.default,
    ),
    *(aten.linear.default, aten.layer_norm.default, aten.rms_norm.default),
    *(aten.masked_fill.Scalar, aten.__and__.Tensor, aten.__or__.Tensor, aten.floor_divide.default),
    *(operator.getitem, *STATEFUL, *ops.EXPERTS),
}
# These work along the dimensions that they name.
_ALONG = {
    *(aten.slice, aten.cat, aten.index_select, aten.flip, aten.roll, aten.cumsum, aten.topk, aten.sort),
    *(aten.softmax, aten._softmax, aten.log_softmax, aten._log_softmax, aten.linalg_vector_norm),
    *(
        aten.sum,
        aten.mean,
        aten.var,
        aten.std,
        aten.amax,
        aten.amin,
        aten.max,
        aten.min,
        aten.argmax,
        aten.any,
    ),
    *(aten.gather, aten.scatter, aten.scatter_add, aten.slice_scatter, aten.select_scatter, aten.glu),
}


def refuse_other_state(program: Program) -> None:
    if not program.autoregressive:
        return
    tokens = program.symbol("tokens")
    for node in ancestors(program.outputs):
        if node.op == "call_function" and not _treats_tokens_alone(node, tokens):
            convolves = is_call(node, aten.convolution.default)
            what = (
                "convolves over tokens, and not causally"
                if convolves
                else "mixes or counts tokens outside attention"
            )
            raise QplanError(f"{program.where(node)} {what}; {NO_CACHE}")
    if not calls(program, *STATEFUL):
        raise QplanError(f"{program.place}: it has no causal attention; {NO_CACHE}")


def _treats_tokens_alone(node: Any, tokens: Any) -> bool:
    """Its operands have passed, so each has at most one axis that grows with the tokens."""
    fed = {x: _axes(x, tokens)[0] for x in node.all_input_nodes if _axes(x, tokens)}
    axes, sizes = _axes(node, tokens), _shape(node)
    counts_tokens = any(size.has(tokens) for size in size_arguments(node))
    if not fed and not axes:
        return not counts_tokens
    if len(axes) != 1 or not (sizes[axes[0]] / tokens).is_Integer:
        return False
    (axis,) = axes
    if is_call(node, aten.reshape.default):
        return math.prod(sizes[:axis]) == math.prod(shape(node.args[0])[: fed[node.args[0]]])
    if is_call(node, aten.full.default):
        return isinstance(node.args[1], int | float)
    if any(_shape(x)[own] != sizes[axis] for x, own in fed.items()):
        return False
    if counts_tokens and not is_call(node, aten.expand.default):
        return False
    if node.target in _BY_SHAPE or torch.Tag.pointwise in getattr(node.target, "tags", ()):
        return True
    return _spares_their_axis(node, fed, axis)


def _spares_their_axis(node: Any, fed: dict[Node, int], axis: int) -> bool:
    given = arguments(node)
    source = node.args[0][0] if is_call(node, aten.cat.default) else node.args[0]
    if is_call(node, aten.matmul.default, aten.bmm.default):
        return fed.get(source) != len(shape(source)) - 1
    if is_call(node, aten.embedding.default):
        return source not in fed
    if is_call(node, aten.index.Tensor):
        return source not in fed or [*given["indices"], *[None] * len(shape(source))][fed[source]] is None
    if is_call(node, aten.constant_pad_nd.default):
        return not any(given["pad"][2 * (len(shape(node)) - 1 - axis) :][:2])
    if is_call(node, aten.convolution.default):
        return [*fed] == [source] and (axis == 0 or shape(given["weight"])[axis] == 1)
    if getattr(node.target, "overloadpacket", None) not in _ALONG:
        return False
    named = given.get("dim", given.get("dims"))
    dims = {dim % len(shape(source)) for dim in ([named] if isinstance(named, int) else named or ())}
    if source not in fed:  # a lookup in a table: its other dimensions must not run with the tokens
        return is_call(node, aten.index_select.default, aten.gather.default) and dims == {axis}
    return bool(dims) and not dims & set(fed.values())


def _shape(node: Node) -> tuple[Dim, ...]:
    result = value(node)
    return tuple(map(expression, (result[0] if isinstance(result, tuple | list) else result).shape))


def _axes(node: Node, tokens: Any) -> list[int]:
    return [axis for axis, size in enumerate(_shape(node)) if not isinstance(size, int) and size.has(tokens)]
