"""The rounding that engines may add to a lossy program, simulated to learn how far it moves the outputs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from qplan.data.target import Precision
from qplan.data.weights import CODES, GROUP
from qplan.passes import ops
from qplan.passes.interpret import Call, call
from qplan.passes.ops import aten
from qplan.passes.program import Program, is_call
from qplan.passes.quantise.matrices import is_product


def as_engines_round(program: Program, cache: Precision) -> Call:
    """Inputs of integer products go to 8 bits in groups, and keys and values to the cache's precision."""
    generator = torch.Generator().manual_seed(0)

    def stored(tensor: Tensor) -> Tensor:
        if cache == "fp32":
            return tensor
        return tensor.half().float() if cache == "fp16" else _to_8_bits(tensor, tensor.shape[-1])

    def compute(node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if is_call(node, ops.cached_attention):
            return ops.attend_within_sequences(*args, **kwargs, stored=stored)  # type: ignore[misc]
        if is_product(node) and node.args[0] not in program.activations:
            narrow = program.narrow.get(node.args[1])  # type: ignore[arg-type]
            if narrow and narrow.precision in CODES:
                channels = -1 if is_call(node, aten.linear.default) else 1
                args[0] = _to_8_bits(args[0].movedim(channels, -1), GROUP).movedim(-1, channels)
        result = call(node, args, kwargs)
        if grid := program.activations.get(node):
            # Engines round biases and sums in their own ways, so a value near a tie goes either way.
            return result + (torch.rand(result.shape, generator=generator) - 0.5) * (grid.scale / 2)
        return result

    return compute


def _to_8_bits(x: Tensor, group: int) -> Tensor:
    width = x.shape[-1]
    groups = F.pad(x, (0, -width % group)).unflatten(-1, (-1, group))
    step = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=torch.finfo(torch.float32).tiny)
    return ((groups / step).round() * step).flatten(-2)[..., :width]
