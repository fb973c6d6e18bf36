"""Decides what each member of a group computes of a run of layers, and where they exchange.

It works backwards. A seed wants of each member a part of its input, the rule of the operator that makes that
input wants parts of its own operands, and so on, up to the matmuls whose rows give those parts. A tensor
that any reader needs whole is computed whole by every member, so any graph comes out right.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from qplan.passes.layers import LayerNodes
from qplan.passes.ops import aten
from qplan.passes.program import Program, ancestors, is_call, shape, value
from qplan.passes.shard import rules, seeds
from qplan.passes.shard.seeds import ScaleGroup, Seed
from qplan.passes.shard.sharding import Renumbered, ShardedCall, Sharding, union

_SCALINGS = (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar)
_BOTTLENECK = 4  # times narrower than the model, from which a branch has too little work for an exchange


@dataclass
class Partitioning:
    """The same for every member. A node that it does not name is replicated."""

    calls: dict[Node, ShardedCall] = field(default_factory=dict)
    seeds: dict[Node, Seed] = field(default_factory=dict)
    norms: set[Node] = field(default_factory=set)  # along a divided axis, each with an all-reduce of its own
    collected: dict[Node, Sharding] = field(default_factory=dict)  # the logits, which go to the leader
    partial: set[Node] = field(default_factory=set)  # each member has a term of these
    reduced: set[Node] = field(default_factory=set)  # those of them that an all-reduce completes
    # The floats that decide whose expert or row is used. Members that round unalike must take the leader's.
    deciding: set[Node] = field(default_factory=set)


def partition(
    program: Program, layers: Sequence[LayerNodes], shares: Sequence[float], scale_group: ScaleGroup
) -> Partitioning:
    """`layers` are those of one stage."""
    nodes = [node for layer in layers for node in layer.nodes]
    # The residual stream stays whole, so that a layer is divided alike wherever its stage ends.
    whole = {
        *layers[-1].live_after,
        *(x for each in layers if not each.live_after[1:] for x in each.live_after),
    }
    logits = [x for x in program.outputs[: program.autoregressive] if x in nodes and len(x.users) == 1]
    columns = {x: own for x in logits if (own := seeds.by_rows(x, len(shape(x)) - 1, shares))}
    seed_at = functools.cache(lambda node: seeds.seed_at(node, shares, scale_group))
    barred: set[Node] = set()
    while True:
        found = Partitioning(collected={x: own for x, own in columns.items() if x not in barred})
        _propagate(found, nodes, dict.fromkeys(whole) | found.collected, barred, seed_at)
        if not (futile := _futile(found, nodes) or _bottlenecks(found, layers)):
            _place_sums(found, nodes, whole)
            found.deciding = _deciding(found).intersection(nodes) - found.reduced
            return found
        barred |= futile


def _propagate(
    found: Partitioning,
    nodes: Sequence[Node],
    wanted: dict[Node, Sharding | None],
    barred: set[Node],
    seed_at: Callable[[Node], Seed | None],
) -> None:
    before_seeds: set[Node] = set()
    for node in reversed(nodes):
        need, allowed = wanted.get(node), node not in barred
        call = rules.call_for(node, need) if need else None
        # Replicating such a norm would replicate its layer. One of queries costs only their projection.
        if not call and allowed and need and node in before_seeds and need.is_partition:
            call = seeds.norm_in_parts(node, need)
            found.norms.update([node] if call else [])
        if not call and allowed and (seed := seed_at(node)):
            call, found.seeds[node] = seed.call, seed
            before_seeds |= seed.reached
        if call:
            found.calls[node] = call
        for operand, part in call.reads() if call else dict.fromkeys(node.all_input_nodes).items():
            wanted[operand] = union(wanted.get(operand, part), part)


def _futile(found: Partitioning, nodes: Sequence[Node]) -> set[Node]:
    """The exchanges that would follow no divided work, such as a router's, whose input everyone has whole."""
    divided: set[Node] = set()
    futile = set()
    for node in nodes:
        call = found.calls.get(node)
        follows = call is not None and any(source in divided for source, _ in call.reads())
        if call and call.result and (follows or is_call(node, *rules.WORTH_DIVIDING)):
            divided.add(node)
        exchanges = node in found.norms or (node in found.seeds and is_call(node, aten.linear.default))
        if (exchanges and not follows) or (node in found.collected and node not in divided):
            futile.add(node)
    return futile


def _bottlenecks(found: Partitioning, layers: Sequence[LayerNodes]) -> set[Node]:
    """The matmuls that end a narrow branch with no state, and have no other sum to share an exchange with."""

    def is_narrow(node: Node) -> bool:
        heavy = {x.target for x in found.seeds[node].reached if is_call(x, *rules.WORTH_DIVIDING)}
        narrow = _BOTTLENECK * found.seeds[node].grain.length <= shape(node)[-1]
        return heavy == {aten.linear.default} and bool(narrow)

    by_layer = ([node for node in layer.nodes if node in found.seeds] for layer in layers)
    return {node for sums in by_layer if all(map(is_narrow, sums)) for node in sums}


def _deciding(found: Partitioning) -> set[Node]:
    """The last floats ahead of the ids by which members tell their own work from another's.

    If a near tie fell differently on two members, an expert would count twice or not at all.
    """

    def is_float(node: Node) -> bool:
        return isinstance(value(node), torch.Tensor) and value(node).is_floating_point()

    ids = [x.ids for call in found.calls.values() for x in call.args if isinstance(x, Renumbered)]
    return {x for node in ancestors(ids, stop=is_float) for x in node.all_input_nodes if is_float(x)}


def _place_sums(found: Partitioning, nodes: Sequence[Node], whole: set[Node]) -> None:
    """Puts each all-reduce off for as long as the terms can be worked on instead.

    So parallel branches share one, and the residual is added to the leader's term, in its matmul's kernel.
    """
    for node in nodes:
        terms = [
            x for x in node.all_input_nodes if x in found.partial and len(x.users) == 1 and x not in whole
        ]
        carries = bool(terms) and node not in found.calls and _distributes(node, terms)
        if carries or node in found.seeds:
            found.partial.add(node)
            found.reduced.add(node)
        if carries:
            found.reduced.difference_update(terms)


def _distributes(node: Node, terms: Sequence[Node]) -> bool:
    """Whether the sum of its results on each member's terms is its result on their sums."""
    if is_call(node, aten.reshape.default):
        return True
    if not is_call(node, aten.add.Tensor, *_SCALINGS) or node.kwargs or value(node).dtype != torch.float32:
        return False
    first, second, *more = node.args
    if is_call(node, aten.add.Tensor):
        alike = (isinstance(x, Node) and value(x).dtype == torch.float32 for x in (first, second))
        return not more and all(alike) and all(shape(x) == shape(node) for x in node.all_input_nodes)
    linear = first is terms[0] or is_call(node, aten.mul.Tensor)
    return linear and first is not second and not terms[1:] and shape(terms[0]) == shape(node)
