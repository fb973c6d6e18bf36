"""Tells the planner what a group divides of each layer, and what its members exchange."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import sympy
from torch.fx import Node

from qplan.data import rotation
from qplan.data.formats import GROUP
from qplan.data.grain import Grain
from qplan.data.precisions import EffectivePrecisions
from qplan.data.profile import Division, Layer, Scaled
from qplan.data.target import Workload
from qplan.passes import ops
from qplan.passes.layers import LayerNodes
from qplan.passes.program import Dim, Program, byte_size, is_call, is_constant, shape
from qplan.passes.quantise.matrices import find_matrices, storage_of
from qplan.passes.shard import scale_groups
from qplan.passes.shard.propagation import Partitioning, partition
from qplan.passes.shard.seeds import ScaleGroup
from qplan.passes.shard.sharding import Sharding

_Measure = Callable[[Node], Dim]
_HALVES = (0.5, 0.5)  # the same things are divided for any shares


def obstacle(program: Program) -> str | None:
    """Why no group can run this model."""
    if program.tower:
        return "it reads images, unless you add --text-only"
    if program.encoder_input:
        return "it has an encoder ahead of its decoder"
    return None if program.autoregressive else "it is not a decoder"


def with_divisions(
    costs: Sequence[Layer],
    program: Program,
    layers: Sequence[LayerNodes],
    scale_group: ScaleGroup,
    measures: tuple[_Measure, _Measure],
    scaled: Callable[[Iterable[Dim]], Scaled],
) -> list[Layer]:
    """`measures` give a node's FLOPs and its bytes, which `scaled` sums."""
    found = partition(program, layers, _HALVES, scale_group)
    grains = _grains(found)

    def division(grain: Grain, nodes: list[Node], whole: Layer) -> Division:
        calls = {node: found.calls[node] for node in nodes}
        flops, moved = (
            scaled(measure(node) * _unshared(call.result) for node, call in calls.items())
            for measure in measures
        )
        reads = (each for call in calls.values() for each in call.reads())
        weights = {
            x.name: int(whole.weights[x.name] * _unshared(own)) for x, own in reads if own and is_constant(x)
        }
        state, experts = (any(is_call(x, *kinds) for x in nodes) for kinds in (ops.STATEFUL, ops.EXPERTS))
        return Division(grain, flops, moved, weights, state, experts)

    def exchanged(node: Node) -> Dim:
        return byte_size(node) / shape(node)[-1] if node in found.norms else byte_size(node)

    def is_divided(node: Node) -> bool:
        return node in found.calls and found.calls[node].result is not None

    result = []
    for layer, whole in zip(layers, costs, strict=True):
        by_grain = defaultdict(list)
        for node in filter(grains.__contains__, layer.nodes):
            by_grain[grains[node]].append(node)
        sums = (node for node in layer.nodes if node in found.reduced or node in found.norms)
        result.append(
            replace(
                whole,
                divisions=tuple(division(grain, nodes, whole) for grain, nodes in by_grain.items()),
                exchanges=tuple(scaled([exchanged(node)]) for node in sums),
                agreements=tuple(scaled([byte_size(node)]) for node in layer.nodes if node in found.deciding),
                ends_divided=layer is not layers[-1] and any(map(is_divided, layer.live_after)),
                gathered=scaled(byte_size(node) for node in layer.nodes if node in found.collected),
            )
        )
    return result


def expected_scale_groups(
    program: Program, workload: Workload, precisions: EffectivePrecisions
) -> ScaleGroup:
    """As the quantiser has left them, or else as it is likely to."""
    if program.quantised or not workload.format.integer:
        return scale_groups(program)
    ways = {
        w: storage_of(w, readers, workload, precisions.rotates)
        for w, readers in find_matrices(program).items()
    }
    return {w: rotation.run_for(int(shape(w)[1])) if way.rotated else GROUP for w, way in ways.items()}.get


def _grains(found: Partitioning) -> dict[Node, Grain]:
    """Each divided node follows the seed that it feeds."""
    grains = {node: Grain(own.length, 1, 1) for node, own in found.collected.items()}
    grains |= {node: seed.grain for node, seed in found.seeds.items()}
    for node, call in found.calls.items():  # readers come first
        for source, _ in call.reads():
            if source in found.calls:
                grains.setdefault(source, grains[node])
    return grains


def _unshared(sharding: Sharding | None) -> sympy.Rational:
    """The fraction that not every member holds. All need a sole KV head, say."""
    return sympy.Rational(int((~sharding.held.all(0)).sum()), sharding.length) if sharding else sympy.S.One
