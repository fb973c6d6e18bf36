"""Tells a wrong result from an ill-conditioned one, on which any two orders of fp32 sums would differ."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from qplan.passes.interpret import as_inputs, call, interpret
from qplan.passes.lazy import LazyWeight
from qplan.passes.ops import aten
from qplan.passes.program import Program, is_call
from qplan.runtime.engines.base import Arrays

_DRAWS = 8
_JITTER = 2.0**-21  # four units in the last place: about what a long sum or an engine's `exp` loses
_UNDERFLOW = 4 * float(np.finfo(np.float32).tiny)  # engines flush denormal numbers, or stop short of them
# These round nothing. Sorts are not among them, since their order of ties is not defined.
_EXACT = {
    *(aten.reshape, aten.permute, aten.expand, aten.slice, aten.cat, aten.flip, aten.repeat, aten._to_copy),
    *(aten.full, aten.arange, aten.scalar_tensor, aten.constant_pad_nd),
    *(aten.embedding, aten.index_select, aten.gather, aten.index),
    *(aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, aten.where, aten.masked_fill),
    *(aten.neg, aten.abs, aten.sign, aten.relu, aten.clamp, aten.hardtanh, aten.maximum, aten.minimum),
    *(aten.floor, aten.ceil, aten.round, aten.trunc, aten.amax, aten.amin, aten.argmax, aten.argmin),
    *(aten.max, aten.min, aten.max_pool1d, aten.max_pool2d, aten.max_pool3d),
}


def redrawn(program: Program, arrays: Arrays) -> Iterator[Arrays]:
    """The graph's outputs, again and again, with the last bits of each inexact step drawn anew.

    What follows from sizes alone is left exact: a resize must pick PyTorch's pixels, however near the tie.
    """
    generator = torch.Generator().manual_seed(0)
    varying = set(program.graph.find_nodes(op="placeholder"))
    for node in program.graph.nodes:
        if not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)

    def jittered(x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point() or isinstance(x, LazyWeight):
            return x
        share, least = (torch.rand(x.shape, generator=generator) for _ in range(2))
        return x * (1 + _JITTER * (2 * share - 1)) + _UNDERFLOW * least

    def compute(node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        packet = getattr(node.target, "overloadpacket", None)
        if node not in varying or packet is None or packet in _EXACT or _scales_exactly(node):
            return call(node, args, kwargs)
        if torch.Tag.pointwise not in node.target.tags:  # type: ignore[union-attr]
            # A sum's error follows its terms, which may be far larger than it is.
            args = pytree.tree_map_only(torch.Tensor, jittered, args)
        return pytree.tree_map_only(torch.Tensor, jittered, call(node, args, kwargs))

    for _ in range(_DRAWS):
        with torch.no_grad():
            outputs = interpret(program, as_inputs(program, arrays), compute)
        yield {name: output.numpy() for name, output in zip(program.output_names, outputs, strict=True)}


def _scales_exactly(node: Node) -> bool:
    """Whether it multiplies by a power of two, which keeps ties."""
    factor: Any = node.args[1] if is_call(node, aten.mul.Tensor) else None
    factor = factor.args[1] if is_call(factor, aten.full.default) else factor
    return isinstance(factor, int | float) and abs(math.frexp(factor)[0]) == 0.5
