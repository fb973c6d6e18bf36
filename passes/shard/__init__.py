"""Tensor parallelism: gives each member of a group its own program for a stage that they share.

The division is found in the graph. `seeds.py` has the sums that members can share, `rules.py` what each
operator must read for a part of its result, `propagation.py` what follows from those, and `member.py` the
rewrite. `costs.py` describes the outcome to the planner.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from qplan.passes.checks import checked
from qplan.passes.collectives import COLLECTIVES
from qplan.passes.layers import LayerNodes, recomputed
from qplan.passes.program import Program, is_call, is_constant
from qplan.passes.shard.member import MemberRewriter
from qplan.passes.shard.propagation import partition
from qplan.passes.shard.seeds import ScaleGroup


class Shard(NamedTuple):
    """A whole program, in which one stage's layers are one member's part of them."""

    program: Program
    layers: tuple[LayerNodes, ...]
    reads: tuple[Node, ...]  # the stage's inputs, which every member takes, whether it needs them or not


def shard(
    program: Program,
    layers: Sequence[LayerNodes],
    start: int,
    stop: int,
    shares: Sequence[float],
    rank: int,
    alike: bool = True,
) -> Shard:
    """The members' programs have the same exchanges in the same order, and together compute what it does.

    `alike`: all members get the same bits from the work that they repeat.
    """
    program, layers = _copied(program, layers)
    own = [node for layer in layers[start:stop] for node in layer.nodes]
    results = layers[stop - 1].live_after if stop == len(layers) else ()
    derived = recomputed([*(x for node in own for x in node.all_input_nodes), *results], layers)
    inside = {*own, *derived}
    outside = {*(x for node in inside for x in node.all_input_nodes), *results} - inside

    partitioning = partition(program, layers[start:stop], shares, scale_groups(program))
    rewriter = MemberRewriter(program, partitioning, rank, alike)
    home = {node: index for index, layer in enumerate(layers) for node in layer.nodes}
    for node in own:
        before = node.prev
        rewriter.rewrite(node)
        while (before := before.next) is not node:
            home[before] = home[node]
    for node, exchange in rewriter.completed.items():
        node.replace_all_uses_with(exchange)
        exchange.name = node.name  # by which the next stage takes it

    # The leader makes every check, even of an index that only others use.
    replaced = rewriter.completed
    for node in sorted(node for node in inside if is_call(node, checked)):
        if rank:
            replaced[node] = node.all_input_nodes[0]
            node.replace_all_uses_with(replaced[node])
        else:
            home.setdefault(node, start)
    kept = {node for node in home if is_call(node, *COLLECTIVES, *([] if rank else [checked]))}
    _drop_unread(program.graph, kept)

    alive = dict.fromkeys(program.graph.nodes)
    layers = tuple(
        dataclasses.replace(
            layer,
            nodes=tuple(node for node in alive if home.get(node) == index and not is_constant(node)),
            live_after=tuple(x for node in layer.live_after if (x := replaced.get(node, node)) in alive),
        )
        for index, layer in enumerate(layers)
    )
    quantised = {x: each for x, each in rewriter.quantised.items() if not all(map(is_constant, x.users))}
    reads = tuple(sorted(node for node in outside if not is_constant(node)))
    return Shard(dataclasses.replace(program, quantised=quantised), layers, reads)


def scale_groups(program: Program) -> ScaleGroup:
    """Of the weights as they are quantised."""

    def group(weight: Node) -> int | None:
        quantised = program.quantised.get(weight)
        return quantised.group if quantised and quantised.scales is not None else None

    return group


def _copied(program: Program, layers: Sequence[LayerNodes]) -> tuple[Program, tuple[LayerNodes, ...]]:
    graph, copies = Graph(), dict[Node, Node]()
    for node in program.graph.nodes:
        copy = copies[node] = graph.create_node(node.op, node.target, name=node.name)
        copy.args, copy.kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)  # as in `add_call`
        copy.meta = dict(node.meta)
    quantised = {copies[node]: each for node, each in program.quantised.items()}
    copied = dataclasses.replace(program, graph=graph, tensors=dict(program.tensors), quantised=quantised)
    return copied, tuple(
        dataclasses.replace(
            layer,
            nodes=tuple(copies[node] for node in layer.nodes),
            live_after=tuple(copies[node] for node in layer.live_after),
        )
        for layer in layers
    )


def _drop_unread(graph: Graph, kept: set[Node]) -> None:
    for node in reversed(graph.nodes):
        if not node.users and node.op not in ("placeholder", "output") and node not in kept:
            graph.erase_node(node)
