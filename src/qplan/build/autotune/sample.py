"""Picks the layers that a trial runs, and names a graph by its shapes. It reads no weight."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from qplan.data.profile import Cost, Layer, Step
from qplan.passes.layers import LayerNodes
from qplan.passes.program import Program, expression, size_at, value

_LONGEST_BLOCK = 16  # layers: several transformer blocks, where their windows differ
_NEGLIGIBLE = 0.02  # of the model's FLOPs, and of its bytes
_STOOD_FOR = 0.25  # of both, the most that a large layer can have and yet be left out
_CACHE_MULTIPLE = 3.0  # the weights of one trial step, over the last-level cache, which keeps part of them
_MOST_CACHE_BYTES = 128 * 2**20  # a larger one is a server's, of which a process gets only a part
_LEAST_SAVING = 0.25  # of the repeated layers; for less, the whole model is tried as it is


@dataclass(frozen=True)
class Piece:
    """Layers `start` up to, not including, `stop`. They stand for `scale` times as many."""

    start: int
    stop: int
    scale: float = 1.0
    time_scales: Mapping[str, float] = field(default_factory=dict)  # by phase, where that is known better

    def scale_in(self, phase: str) -> float:
        return self.time_scales.get(phase, self.scale)


def pieces(
    signatures: Sequence[str], layers: Sequence[Layer], cache_bytes: int, edge: int = 0
) -> list[Piece]:
    """A few of the repeated blocks, and the layers around them. A model that fits the cache is tried whole.

    The blocks' weights alone exceed the cache, or an engine would read them faster than it can the model's.
    An encoder, which ends at `edge`, is sampled apart from its decoder.
    """
    if edge:
        first, second = (
            pieces(signatures[s], layers[s], cache_bytes) for s in (slice(edge), slice(edge, None))
        )
        return [*first, *(Piece(edge + each.start, edge + each.stop, each.scale) for each in second)]
    start, stop, period = _repeats(signatures)
    cache_bytes, whole = min(cache_bytes, _MOST_CACHE_BYTES), _cost(layers)

    def is_tried(part: Sequence[Layer]) -> bool:
        """The head of a large model is one more matmul, which would take most of the trial's memory."""
        cost, large = _cost(part), _weight_bytes(part) > _CACHE_MULTIPLE * cache_bytes
        least = _STOOD_FOR if large else _NEGLIGIBLE
        return cost.flops > least * whole.flops or cost.bytes > least * whole.bytes

    before, after = ([Piece(a, b)] * is_tried(layers[a:b]) for a, b in ((0, start), (stop, len(layers))))
    least_bytes = max(cache_bytes, _CACHE_MULTIPLE * cache_bytes - _weight_bytes(layers[stop:]) * len(after))
    ends = range(start + period, stop, period)
    end = next((end for end in ends if _weight_bytes(layers[start:end]) >= least_bytes), stop)
    if stop - end <= _LEAST_SAVING * (stop - start):
        return [Piece(0, len(layers))]
    return [*before, Piece(start, end, (stop - start) / (end - start)), *after]


def weighed(tried: Sequence[Piece], seconds: Mapping[str, Sequence[float]], edge: int = 0) -> list[Piece]:
    """Has the blocks stand for every untried layer, by the layers' modelled `seconds` in each phase.

    A count of blocks would not do: some keep more bits than others, and the first ones most often.
    """

    def scale(blocks: Piece, own: Sequence[float]) -> float:
        side = range(edge) if blocks.start < edge else range(edge, len(own))
        left_out = sum(own[i] for i in side if not any(each.start <= i < each.stop for each in tried))
        return 1 + left_out / total if (total := sum(own[blocks.start : blocks.stop])) else blocks.scale

    return [
        replace(each, time_scales={phase: scale(each, own) for phase, own in seconds.items()})
        if each.scale > 1
        else each
        for each in tried
    ]


def repeated(tried: Sequence[Piece], edge: int, count: int) -> list[Piece]:
    """Has the pieces before `edge` stand for that many passes of a prefill, as over an image's tiles."""
    return [
        replace(each, time_scales={"prefill": count * each.scale_in("prefill")})
        if each.start < edge
        else each
        for each in tried
    ]


def signatures(program: Program, layers: Iterable[LayerNodes]) -> list[str]:
    """Equal for layers that do the same work."""
    return [_digest(program.parts[0] if layer.encodes else program, layer.nodes) for layer in layers]


def graph_digest(program: Program, layers: Iterable[LayerNodes]) -> str:
    parts = [*map(str, program.inputs), *signatures(program, layers)]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


def _digest(program: Program, nodes: Iterable[Node]) -> str:
    sizes = program.typical_sizes

    def form(item: Any) -> Any:
        if isinstance(item, Node):
            return map_aggregate(value(item), form)
        if isinstance(item, torch.Tensor):
            return f"{item.dtype}{[form(size) for size in item.shape]}"
        if isinstance(item, torch.SymInt):
            return size_at(expression(item), sizes)
        return item if isinstance(item, int) else None  # names and factors do not change the work

    calls = [
        (getattr(node.target, "__name__", ""), map_aggregate((node, node.args, node.kwargs), form))
        for node in nodes
    ]
    return hashlib.sha256(repr(calls).encode()).hexdigest()


def _repeats(signatures: Sequence[str]) -> tuple[int, int, int]:
    """The start, stop and period of the run in which most layers repeat earlier ones."""
    most, found = 0, (0, len(signatures), len(signatures))
    for period in range(1, _LONGEST_BLOCK + 1):
        length = 0
        for index in range(period, len(signatures)):
            length = length + 1 if signatures[index] == signatures[index - period] else 0
            if length > most and length >= period:
                most, found = length, (index + 1 - length - period, index + 1, period)
    return found


def _weight_bytes(layers: Iterable[Layer]) -> float:
    return math.fsum({key: size for layer in layers for key, size in layer.weights.items()}.values())


def _cost(layers: Iterable[Layer]) -> Cost:
    return sum((layer.cost(Step(encodes=True)) for layer in layers), Cost())
