"""Gives a transformers mixture of experts shapes that do not depend on its routing.

All the experts make one wide feed-forward block, whose hidden values are multiplied by their expert's
routing weight: zero, unless the token was sent there.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from qplan.passes import ops
from qplan.passes.refusals import UncachedError

_IMPLEMENTATION = "qplan"


def has_experts(decoder: Any) -> bool:
    """Whether any module calls transformers' experts interface."""
    return any(hasattr(module, "has_post_expert_norm") for module in decoder.modules())


@contextmanager
def every_expert(decoder: Any) -> Iterator[None]:
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(_IMPLEMENTATION, _mix)
    original = decoder.config._experts_implementation
    decoder.config._experts_implementation = _IMPLEMENTATION
    try:
        yield
    finally:
        decoder.config._experts_implementation = original


def _mix(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if module.has_post_expert_norm:
        raise UncachedError("normalises each expert's output", "choose a model whose experts are plain")
    name = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = (
        matrix.mT if module.is_transposed else matrix for matrix in (getattr(module, name), module.down_proj)
    )
    experts = up.shape[0]
    bias = getattr(module, f"{name}_bias").flatten() if module.has_bias else None
    hidden = F.linear(hidden_states[None], up.flatten(0, 1), bias).unflatten(2, (experts, -1))
    hidden = module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)
    shares = ops.route(top_k_index, top_k_weights, experts)[None]
    mixed = F.linear((hidden * shares[..., None]).flatten(2), down.transpose(0, 1).flatten(1))
    return (mixed + shares @ module.down_proj_bias if module.has_bias else mixed).squeeze(0)
