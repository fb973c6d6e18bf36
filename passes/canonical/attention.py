"""Brings attention to the layout that fused kernels take: tokens first, with the heads side by side."""

import math
from typing import Any

import torch
from torch.fx import Node

from qplan.passes import ops
from qplan.passes.canonical.caching.columns import columns_of, one_projection
from qplan.passes.canonical.caching.rope import (
    Turn,
    in_rope_order,
    match_partial_rope,
    match_reordered_rope,
    match_rope,
    match_rope_by_token,
    tabulate,
)
from qplan.passes.canonical.expansions.terms import Site, Term, is_static
from qplan.passes.canonical.rewrite import Rewrite, calls
from qplan.passes.ops import aten
from qplan.passes.program import Program, arguments, is_call, is_constant, scope, shape, value
from qplan.runtime.format.token_inputs import AHEAD

REWRITTEN = {ops.causal_attention, aten.scaled_dot_product_attention.default}
# Finite, so that a fully masked row stays free of NaN, yet small enough to survive adding a score.
_MASKED = -1e37

_Tables = dict[tuple[Turn, int], list[Node] | None]  # cosines and sines, which the blocks share


def recognise_attention(program: Program) -> None:
    tables: _Tables = {}
    keys: list[str] = []
    for node in calls(program, ops.causal_attention):
        keys.append(f"{scope(node)}#{len(keys)}" if scope(node) in keys else scope(node))
        _rewrite_causal(program, node, keys[-1], tables)
    for node in calls(program, aten.scaled_dot_product_attention.default):
        if isinstance(shape(node)[-1], int) and isinstance(shape(arguments(node)["query"])[-1], int):
            _rewrite_plain(program, _by_heads(Site(program, node)))


def _rewrite_causal(program: Program, node: Node, key: str, tables: _Tables) -> None:
    new = Rewrite(program, node)
    q, k, v, *options = arguments(node).values()
    once = [_unrepeated(new, part) for part in (k, v)]
    if all(once) and shape(once[0]) == shape(once[1]):
        k, v = once
    qkv, angles = _before_rope(program, node, q, k, v, tables)
    positions, (cos, sin) = program.placeholder("positions"), angles or (None, None)
    options += program.graph.find_nodes(op="placeholder", target=AHEAD)
    y = new.call(ops.cached_attention, qkv, positions, cos, sin, key, shape(q)[1], shape(k)[1], *options)
    new.finish(new.reshape(y, value(node).shape))


def _before_rope(
    program: Program, node: Node, q: Node, k: Node, v: Node, tables: _Tables
) -> tuple[Node, list[Node] | None]:
    """q, k and v side by side, and the tables of the rope that is then still to be applied."""
    new, size = Rewrite(program, node), int(shape(q)[-1])

    def tabulated(turn: Turn) -> list[Node] | None:
        if (turn, size) not in tables:
            found = tabulate(program, turn, size)
            tables[turn, size] = [new.constant("rope", each) for each in found] if found else None
        return tables[turn, size]

    angles = None
    plain_q, plain_k = (match_rope(part) or match_rope_by_token(new, part) for part in (q, k))
    if plain_q and plain_k:
        if plain_q[1] == plain_k[1] and (angles := tabulated(plain_q[1])):
            q, k = plain_q[0], plain_k[0]
    elif (moved_q := match_reordered_rope(program, q)) and (moved_k := match_reordered_rope(program, k)):
        values = columns_of(program, v)
        found = tabulated(moved_q[1]) if moved_q[1] == moved_k[1] else None
        if values and found and (qkv := one_projection(program, node, [moved_q[0], moved_k[0], values])):
            return qkv, found
    # An operator between the projection and the rope, such as a norm, leaves only the results to reorder.
    if (
        (part_q := match_partial_rope(q))
        and (part_k := match_partial_rope(k))
        and part_q[1] == part_k[1]
        and (angles := tabulated(part_q[1]))
    ):
        q, k = in_rope_order(new, *part_q), in_rope_order(new, *part_k)
    qkv = _side_by_side(new, [_tokens_first(new, part) for part in (q, k, v)])
    if is_call(qkv, aten.cat.default):  # as when one projection gives each head's q, k and v in turn
        parts = [each for part in (q, k, v) if (each := columns_of(program, part))]
        qkv = (len(parts) == 3 and one_projection(program, node, parts)) or qkv
    return qkv, angles


def _unrepeated(new: Rewrite, node: Any) -> Any:
    """[1, kv_heads, tokens, size], if the model repeats each head for its group. The cache needs it once."""
    turned = is_call(node, aten.permute.default) and node.args[1] == [0, 2, 1, 3]
    merged, axis = (node.args[0], 2) if turned else (node, 1)
    if not is_call(merged, aten.reshape.default) or not is_call(merged.args[0], aten.expand.default):
        return None
    repeated, once = merged.args[0], merged.args[0].args[0]
    before, after = shape(merged)[:axis], shape(merged)[axis + 1 :]
    heads, group = (*shape(repeated), 0, 0, 0, 0)[axis : axis + 2]
    if (shape(once), shape(repeated)) != tuple((*before, heads, count, *after) for count in (1, group)):
        return None
    source = once.args[0] if is_call(once, aten.reshape.default) else once
    if shape(source) != (*before, heads, *after):
        source = new.reshape(once, [size for dim, size in enumerate(value(once).shape) if dim != axis + 1])
    return new.call(aten.permute.default, source, [0, 2, 1, 3]) if turned else source


def _by_heads(site: Site) -> Node:
    """The call on [batch, heads, tokens, size], from other ranks, broadcast batches or grouped heads."""
    node, leading = site.node, list(site.result.shape[:-2])
    *parts, mask, dropout, causal, scale, grouped = arguments(node).values()
    heads = leading[-1] if leading[1:] and is_static(leading[-1]) else 1
    if len(leading) == 2 and is_static(leading[1]) and all(shape(x)[:-2] == shape(node)[:-2] for x in parts):
        return node
    batch = math.prod(leading) // heads

    def flattened(part: Node, repeats: bool) -> Term:
        x = Term(site, part)
        if repeats:
            x = x.unsqueeze(-3).expand(*x.resized(-3, x.shape[-3], leading[-1] // x.shape[-3]))
            x = x.reshape(*x.shape[:-4], leading[-1], *x.shape[-2:])
        rows = [1, 1, *x.shape][-2:]
        return x.expand(*leading, *rows).reshape(batch, heads, *rows)

    q, k, v = (flattened(part, grouped and index > 0) for index, part in enumerate(parts))
    mask = flattened(mask, False) if mask is not None and len(shape(mask)) > 2 else mask
    y = site.term(
        node.target, q.resized(-1, v.shape[-1]), q.dtype, q, k, v, mask, dropout, causal, scale=scale
    )
    site.finish(y.reshape(*site.result.shape).node)
    return y.node


def _rewrite_plain(program: Program, node: Node) -> None:
    q, k, v, mask, _, causal, scale, _ = arguments(node).values()
    new = Rewrite(program, node)
    batch, heads, queries, size = value(q).shape
    keys = value(k).shape[2]
    if causal:
        rows, columns = (new.call(aten.arange.default, count) for count in (queries, keys))
        mask = new.call(aten.ge.Tensor, new.reshape(rows, (queries, 1)), columns)
    if is_constant(mask) and value(mask).dtype == torch.bool and program.evaluate(mask).all():
        mask = None
    bias = attended = None
    if mask is not None:
        leading = (1, 1, 1, 1, *value(mask).shape)[-4:]
        mask = new.call(aten.expand.default, new.reshape(mask, leading), [*leading[:2], queries, keys])
        if value(mask).dtype == torch.bool:
            zeros = new.call(aten.full.default, [], 0.0, dtype=torch.float32)
            bias = new.call(
                aten.where.self, mask, zeros, new.call(aten.full.default, [], _MASKED, dtype=torch.float32)
            )
        else:
            bias = new.call(aten.clamp.default, mask, _MASKED)
            mask = new.call(aten.gt.Scalar, mask, float("-inf"))
        seen = new.call(aten._to_copy.default, mask, dtype=torch.float32)
        attended = new.call(aten.permute.default, new.call(aten.amax.default, seen, [3], True), [0, 2, 1, 3])
    parts = [_tokens_first(new, part) for part in (q, k, v)]
    y = new.call(ops.attention, *parts, bias, heads, size**-0.5 if scale is None else scale)
    y = new.reshape(y, (batch, queries, heads, value(v).shape[3]))
    if attended is not None and not causal:  # PyTorch gives zeros for a query that may see no key
        y = new.call(aten.mul.Tensor, y, attended)
    new.finish(new.call(aten.permute.default, y, [0, 2, 1, 3]))


def _tokens_first(new: Rewrite, node: Node) -> Any:
    """[batch, heads, tokens, size] to [batch, tokens, heads * size], undoing the model's split if it can."""
    batch, heads, tokens, size = value(node).shape
    if is_call(node, aten.permute.default) and node.args[1] == [0, 2, 1, 3]:
        split: Any = node.args[0]
    else:
        split = new.call(aten.permute.default, node, [0, 2, 1, 3])
    merged = new.reshape(split, (batch, tokens, heads * size))
    return (
        split.args[0]
        if is_call(split, aten.reshape.default) and shape(split.args[0]) == shape(merged)
        else merged
    )


def _side_by_side(new: Rewrite, parts: list[Any]) -> Any:
    """Concatenates q, k and v; where they come from one input, as a single projection."""
    if all(is_call(part, aten.slice.Tensor) and part.args[0] is parts[0].args[0] for part in parts):
        whole, widths = parts[0].args[0], [shape(part)[-1] for part in parts]
        starts = [arguments(part)["start"] or 0 for part in parts]
        contiguous = all(arguments(part)["step"] == 1 for part in parts)
        if contiguous and [*starts, shape(whole)[-1]] == [sum(widths[:count]) for count in range(4)]:
            return whole
    if all(is_call(part, aten.linear.default) and part.args[0] is parts[0].args[0] for part in parts):
        weights, biases = ([part.args[index] for part in parts] for index in (1, 2))
        if all(biases) or not any(biases):
            bias = new.call(aten.cat.default, biases) if all(biases) else None
            return new.call(aten.linear.default, parts[0].args[0], new.call(aten.cat.default, weights), bias)
    return new.call(aten.cat.default, parts, 2)
