"""Simulates the rounding that engines add to a quantised program, to learn how far it moves the outputs."""

import functools
import math
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from qplan.data.formats import GROUP, Precision
from qplan.data.weights import CACHE_QUANT_MAX, HALF_CHAIN, RUN
from qplan.passes import ops
from qplan.passes.interpret import Call, call
from qplan.passes.program import Program, is_call
from qplan.passes.quantise.matrices import is_matmul
from qplan.passes.quantised_weight import rotate

_JITTER = 0.05
# A chain of sums in fp16 errs as if each input were off by up to this share, at random.
HALF_SUM_NOISE = 0.75 * 2**-11 * math.sqrt(HALF_CHAIN / 2)


def as_engines_round(
    program: Program, cache: Precision, jitter: bool = False, half_sums: Collection[Node] = ()
) -> Call:
    """Inputs of integer matmuls go to 8 bits in groups, and those of 16-bit ones to 16 bits in runs.

    Keys and values go to the cache's precision. At 16 bits, some engines hold halves and some hold integers.
    With `jitter`, each group's step is a little wider, at random, so that equal inputs round differently.
    The 16-bit matmuls among `half_sums` are summed in fp16.
    """
    generator = torch.Generator().manual_seed(0)
    rounded = functools.partial(_rounded, jitter=generator if jitter else None)

    def stored(node: Node, tensor: Tensor) -> Tensor:
        if cache == "fp32":
            return tensor
        if node.meta.get("outliers"):
            return tensor.half().float()
        if cache == "fp16" or node.meta.get("wide"):
            return rounded(tensor.half().float(), tensor.shape[-1], CACHE_QUANT_MAX["int16"])
        return rounded(tensor, tensor.shape[-1], CACHE_QUANT_MAX["int8"])

    def compute(node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if is_call(node, ops.cached_attention):
            return ops.attend_within_sequences(*args, **kwargs, stored=functools.partial(stored, node))  # type: ignore[misc]
        if is_call(node, *ops.EXPERTS) or (is_matmul(node) and node.args[0] not in program.activations):
            quantised = program.quantised.get(node.args[1])  # type: ignore[arg-type]
            if quantised and quantised.rotated:
                args[0] = rotate(rounded(rotate(args[0]), quantised.group, 127), back=True)
            elif quantised and quantised.format.integer:
                channels = -1 if is_call(node, *ops.LINEAR) else 1
                args[0] = rounded(args[0].movedim(channels, -1), GROUP, 127).movedim(-1, channels)
            elif quantised and is_call(node, *ops.LINEAR) and not quantised.has_outliers:
                args[0] = rounded(args[0], RUN, 32767, order=2)
                if node in half_sums:
                    args[0] = args[0] * (
                        1 + (2 * torch.rand(args[0].shape, generator=generator) - 1) * HALF_SUM_NOISE
                    )
        result = call(node, args, kwargs)
        if params := program.activations.get(node):
            # Engines round biases and sums in their own ways, so a value near a tie goes either way.
            return result + (torch.rand(result.shape, generator=generator) - 0.5) * (params.scale / 2)
        return result

    return compute


def _rounded(
    x: Tensor, group: int, limit: int, order: float = math.inf, jitter: torch.Generator | None = None
) -> Tensor:
    """To integers, so that this norm of each group is `limit`."""
    width = x.shape[-1]
    groups = F.pad(x, (0, -width % group)).unflatten(-1, (-1, group))
    step = (torch.linalg.vector_norm(groups, order, -1, keepdim=True) / limit).clamp(
        min=torch.finfo(torch.float32).tiny
    )
    if jitter:
        step *= 1 + _JITTER * torch.rand(step.shape, generator=jitter)
    return ((groups / step).round() * step).flatten(-2)[..., :width]
