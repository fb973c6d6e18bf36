"""Rewrites a program into the one that one member of a group runs."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from qplan.passes.canonical.rewrite import Rewrite
from qplan.passes.collectives import all_reduce, collect
from qplan.passes.ops import aten
from qplan.passes.program import Program, is_call, shape, value
from qplan.passes.shard.propagation import Partitioning
from qplan.passes.shard.sharding import ByRank, Portion, Renumbered, ShardedCall, Sharding
from qplan.passes.shard.weights import part_of


class MemberRewriter:
    """Takes a stage's nodes in order. What it replaces stays in the graph, for the caller to drop."""

    def __init__(self, program: Program, partitioning: Partitioning, rank: int, alike: bool) -> None:
        self._program, self._plan, self._rank = program, partitioning, rank
        self._agreed = set() if alike else partitioning.deciding
        self.quantised = dict(program.quantised)
        self.completed: dict[Node, Node] = {}  # the exchange that gives each of these its whole value
        self._own: dict[Node, Node | None] = {}  # its part or term of a node, if it has one
        self._made: dict[Hashable, Node] = {}  # so that tied weights stay tied

    def rewrite(self, node: Node) -> None:
        plan, new = self._plan, Rewrite(self._program, node)
        if node in plan.norms:
            self._own[node] = self._norm(new, node, plan.calls[node])
        elif node in plan.calls:
            self._own[node] = self._call(new, node, plan.calls[node])
        elif node in plan.partial:
            self._own[node] = self._term(new, node)
        if node in plan.reduced:
            self.completed[node] = self._sum(new, self._own[node], [*value(node).shape])
        if node in self._agreed:
            self.completed[node] = self._leaders(new, node)
        if columns := plan.collected.get(node):
            widths = [int(count) for count in columns.held.sum(1)]
            self.completed[node] = new.call(
                collect, self._part(new, Portion(node, columns)), widths, self._rank
            )

    def _call(self, new: Rewrite, node: Node, call: ShardedCall) -> Node | None:
        divided = call.result or next(part for _, part in call.reads() if part)
        if not divided.count(self._rank):
            return None
        args, kwargs = self._filled(new, (call.args, dict(call.kwargs)))
        if call.target is aten.embedding.default:
            return _lookup(new, *args)
        if call.target is aten.cat.default:
            parts = [part for part in args[0] if part is not None]
            return new.call(call.target, parts, args[1]) if parts[1:] else parts[0]
        sizes = call.result.sizes(node, self._rank) if call.result else value(node).shape
        made = new.call(call.target, *args, result=value(node).new_empty(sizes), **kwargs)
        made.meta = node.meta | made.meta  # what the quantiser has noted of a cache
        return made

    def _norm(self, new: Rewrite, node: Node, call: ShardedCall) -> Node | None:
        x, (width,), weight, epsilon = self._filled(new, call.args)
        squares = x and new.call(aten.sum.dim_IntList, new.call(aten.mul.Tensor, x, x), [-1], True)
        total = self._sum(new, squares, [*value(node).shape[:-1], 1])
        if x is None:
            return None
        epsilon = torch.finfo(torch.float32).eps if epsilon is None else epsilon
        variance = new.call(aten.add.Tensor, new.call(aten.div.Tensor, total, float(width)), epsilon)
        scaled = new.call(aten.mul.Tensor, x, new.call(aten.rsqrt.default, variance))
        return scaled if weight is None else new.call(aten.mul.Tensor, scaled, weight)

    def _term(self, new: Rewrite, node: Node) -> Node | None:
        """Of an operator on partial sums. A whole addend must count once, so it is the leader's."""
        adds = is_call(node, aten.add.Tensor)

        def operand(x: Node) -> Any:
            if x in self._plan.partial and x not in self._plan.reduced:
                return self._own[x]
            return None if adds and self._rank else x

        args: Any = map_arg(node.args, operand)
        if any(each is None for each in args):
            return next(filter(None, args), None) if adds else None
        return new.call(node.target, *args, result=value(node))

    def _sum(self, new: Rewrite, term: Node | None, sizes: list[Any]) -> Node:
        return new.call(all_reduce, term or _zeros(new, sizes))

    def _leaders(self, new: Rewrite, node: Node) -> Node:
        """The leader's bits of a replicated node, as a sum to which the others add zeros."""
        own = None if self._rank else new.call(node.target, *node.args, result=value(node), **node.kwargs)
        return self._sum(new, own, [*value(node).shape])

    def _filled(self, new: Rewrite, arguments: Any) -> Any:
        def fill(item: Any) -> Any:
            if isinstance(item, ByRank):
                return item.of(self._rank)
            if isinstance(item, Renumbered):
                return self._renumbered(new, item.ids, int(item.sharding.places(self._rank)[0]))
            return self._part(new, item) if isinstance(item, Portion) else item

        return map_aggregate(arguments, fill)

    def _renumbered(self, new: Rewrite, ids: Node, first: int) -> Node:
        if first and (ids, first) not in self._made:
            self._made[ids, first] = new.call(aten.sub.Tensor, ids, first)
        return self._made.get((ids, first), ids)

    def _part(self, new: Rewrite, portion: Portion) -> Any:
        """From the member's own part of the source, which covers it, or from the whole. None if empty."""
        source, wanted = portion.source, portion.sharding
        if not len(places := wanted.places(self._rank)):
            return None
        held = call.result if (call := self._plan.calls.get(source)) else None
        has = held.places(self._rank) if held else np.arange(wanted.length)
        x = self._own[source] if held else source
        assert x is not None
        if wanted.chosen or len(places) == len(has):
            return x
        if (key := (x, wanted.dim, places.tobytes())) not in self._made:
            made = self._made[key] = self._select(new, x, portion, np.searchsorted(has, places), len(has))
            if x in self.quantised:
                self.quantised[made] = part_of(self.quantised[x], wanted.dim, places)
        return self._made[key]

    def _select(self, new: Rewrite, x: Node, portion: Portion, places: np.ndarray, length: int) -> Node:
        wanted: Sharding = portion.sharding
        dim, sizes = wanted.dim, [*value(x).shape]
        if repeats := shape(x)[dim] != length:
            x, dim = new.reshape(x, [*sizes[:dim], sizes[dim] // length, length, *sizes[dim + 1 :]]), dim + 1
        if places[-1] - places[0] == len(places) - 1:
            x = new.call(aten.slice.Tensor, x, dim, int(places[0]), int(places[-1]) + 1)
        else:
            x = new.call(aten.index_select.default, x, dim, new.constant("places", torch.from_numpy(places)))
        return new.reshape(x, wanted.sizes(portion.source, self._rank)) if repeats else x


def _lookup(new: Rewrite, table: Node, ids: Node) -> Node:
    """An id outside the table is another member's, and gives zeros."""
    inside = new.call(aten.clamp.default, ids, 0, int(shape(table)[0]) - 1)
    elsewhere = new.reshape(new.call(aten.ne.Tensor, ids, inside), [*value(ids).shape, 1])
    return new.call(aten.masked_fill.Scalar, new.call(aten.embedding.default, table, inside), elsewhere, 0.0)


def _zeros(new: Rewrite, sizes: list[Any]) -> Node:
    return new.call(aten.full.default, sizes, 0.0, dtype=torch.float32)
