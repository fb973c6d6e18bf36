"""Finds the legal cuts, and so the layers between them.

A cut falls between two heavy operators, where the fewest tensors are live: between residual branches, and
so at about every half of a transformer block.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile

import torch
from torch.fx import Node

from qplan.errors import QplanError
from qplan.passes import ops
from qplan.passes.ops import aten
from qplan.passes.program import (
    Program,
    ancestors,
    byte_size,
    is_call,
    is_constant,
    scope,
    shape,
    size_arguments,
    size_at,
    value,
)
from qplan.passes.refusals import NO_CACHE

_HEAVY = (
    *(
        aten.linear.default,
        aten.convolution.default,
        aten.embedding.default,
        aten.matmul.default,
        aten.bmm.default,
    ),
    *(
        aten.scaled_dot_product_attention.default,
        ops.recurrent,
        ops.attention,
        ops.cached_attention,
        ops.linear_attention,
        ops.expert_sum,  # it stands for the whole mixture, within which no cut falls
    ),
)
_NORMS = (aten.layer_norm.default, aten.rms_norm.default)
_MEMORY = "cross_attention.keys_and_values"
_MOST_HEAVY = 6  # a longer run is cut even though a skip connection spans it


@dataclass(frozen=True)
class LayerNodes:
    name: str
    nodes: tuple[Node, ...]  # its own: no constants, and nothing that is recomputed
    live_after: tuple[Node, ...]  # what the cut behind it carries; the outputs, behind the last layer
    encodes: bool = False  # it is in the phase `encode`, and runs once for a request


@dataclass(frozen=True)
class _Cut:
    position: int  # the index of the first node behind it
    live: tuple[Node, ...]
    heavy_before: int
    between_modules: bool


def find_layers(program: Program) -> tuple[LayerNodes, ...]:
    nodes = _carried_nodes(program)
    if program.encoder_input is None:
        return _cut_up(program, nodes, program.outputs)
    encoder, memory, decoder = _by_phase(program, nodes)

    def read_by(readers: list[Node], made: list[Node]) -> tuple[Node, ...]:
        return tuple(node for node in made if not node.users.keys().isdisjoint(readers))

    first = _cut_up(replace(program, max_context=0), encoder, read_by(memory + decoder, encoder))
    first += (LayerNodes(_MEMORY, tuple(memory), read_by(decoder, encoder + memory)),) if memory else ()
    return *(replace(layer, encodes=True) for layer in first), *_cut_up(program, decoder, program.outputs)


def _by_phase(program: Program, nodes: list[Node]) -> tuple[list[Node], list[Node], list[Node]]:
    """The encoder; what the decoder derives from its results alone, which also runs once; and the rest."""
    tokens = program.symbol("tokens")
    tokenwise = {program.placeholder(name) for name in ("ids", "positions", "rows")}
    for node in program.graph.nodes:
        if not tokenwise.isdisjoint(node.all_input_nodes) or any(
            size.has(tokens) for size in size_arguments(node)
        ):
            tokenwise.add(node)
    first = next(index for index, node in enumerate(nodes) if node in tokenwise)
    if all(node.op == "placeholder" for node in nodes[:first]):
        raise QplanError(f"{program.place}: no encoder runs ahead of its decoder; {NO_CACHE}")
    later = nodes[first:]
    return nodes[:first], [n for n in later if n not in tokenwise], [n for n in later if n in tokenwise]


def _cut_up(program: Program, nodes: list[Node], results: Iterable[Node]) -> tuple[LayerNodes, ...]:
    heavy = [index for index, node in enumerate(nodes) if is_call(node, *_HEAVY)]
    candidates = list(_best_cut_in_each_gap(program, nodes, heavy))
    chosen = {cut.position: cut for cut in _narrowest(candidates, 0, len(heavy))}
    chosen |= {cut.position: cut for cut in candidates if cut.between_modules}
    layers: list[LayerNodes] = []
    for start, stop in pairwise([0, *sorted(chosen), len(nodes)]):
        own = tuple(node for node in nodes[start:stop] if node.op != "placeholder")
        name = _name(own)
        if any(layer.name == name for layer in layers):
            name = f"{name}#{len(layers)}"
        layers.append(LayerNodes(name, own, chosen[stop].live if stop in chosen else tuple(results)))
    return tuple(layers)


def recomputed(roots: Iterable[Node], layers: Iterable[LayerNodes]) -> list[Node]:
    """The cheap nodes that `roots` are made from: a stage derives them from the model's inputs itself."""
    owned = {node for layer in layers for node in layer.nodes}
    return ancestors(roots, stop=lambda node: node in owned or node.op == "placeholder" or is_constant(node))


def _carried_nodes(program: Program) -> list[Node]:
    """Every node but the constants and what is cheap to derive from ids, masks and sizes."""
    carried: dict[Node, None] = {}
    for node in program.graph.nodes:
        if node.op == "placeholder":
            keep = value(node).dtype in (torch.float32, torch.uint8)
        elif node.op == "output" or is_constant(node):
            keep = False
        else:
            keep = is_call(node, *_HEAVY) or any(operand in carried for operand in node.all_input_nodes)
        if keep:
            carried[node] = None
    return list(carried)


def _best_cut_in_each_gap(program: Program, nodes: list[Node], heavy: list[int]) -> Iterable[_Cut]:
    index = {node: position for position, node in enumerate(nodes)}
    last_use = {node: max((index.get(user, len(nodes)) for user in node.users), default=0) for node in nodes}
    live_at: list[tuple[Node, ...]] = [()]
    for position, node in enumerate(nodes):
        live_at.append(tuple(item for item in (*live_at[-1], node) if last_use[item] > position))
    sizes = program.typical_sizes

    def preference(position: int) -> tuple[int, ...]:
        shared_modules = _common_modules(map(scope, nodes[position - 1 : position + 1]))
        size = sum(size_at(byte_size(node), sizes) for node in live_at[position])
        return (
            len(live_at[position]),
            size,
            len(shared_modules),
            not is_call(nodes[position], *_NORMS),
            -position,
        )

    for count, (before, after) in enumerate(pairwise(heavy), start=1):
        if is_call(nodes[before], aten.embedding.default) and is_call(nodes[after], aten.embedding.default):
            continue
        legal = [
            p for p in range(before + 1, after + 1) if all(_can_cross(program, node) for node in live_at[p])
        ]
        if legal:
            position = min(legal, key=preference)
            first, second = (scope(nodes[side]).split(".")[0] for side in (before, after))
            yield _Cut(position, live_at[position], count, first != second)


def _can_cross(program: Program, node: Node) -> bool:
    if not isinstance(value(node), torch.Tensor):
        return False
    # The runner parts a batch into its sequences along this axis.
    dynamic = [size for size in shape(node) if not isinstance(size, int)]
    return not program.autoregressive or dynamic == [program.symbol("tokens")]


def _narrowest(cuts: list[_Cut], first: int, last: int) -> list[_Cut]:
    """The cuts that carry the fewest tensors, and likewise within each run that is still too long."""
    if not cuts:
        return []
    fewest = min(len(cut.live) for cut in cuts)
    chosen = [cut for cut in cuts if len(cut.live) == fewest]
    for start, stop in pairwise([first, *(cut.heavy_before for cut in chosen), last]):
        if stop - start > _MOST_HEAVY:
            chosen += _narrowest([cut for cut in cuts if start < cut.heavy_before < stop], start, stop)
    return chosen


def _name(nodes: tuple[Node, ...]) -> str:
    """The innermost module that holds all of the layer's heavy operators."""
    scopes = [scope(node) for node in nodes if is_call(node, *_HEAVY)] or [""]
    return ".".join(_common_modules(scopes)) or scopes[0] or "model"


def _common_modules(scopes: Iterable[str]) -> list[str]:
    levels = zip(*(path.split(".") for path in scopes), strict=False)
    return [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]
