"""Gives a transformers mixture of experts shapes that do not depend on its routing.

Its loop over the experts becomes qplan's two operators for them, with its own gate in between.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from qplan.passes import ops
from qplan.passes.refusals import UncachedError

_IMPLEMENTATION = "qplan"


@contextmanager
def opaque_experts(decoder: Any) -> Iterator[None]:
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

    def stacked(name: str) -> tuple[Tensor, Tensor | None]:
        weight = getattr(module, name).mT if module.is_transposed else getattr(module, name)
        return weight.flatten(0, 1), getattr(module, f"{name}_bias").flatten() if module.has_bias else None

    routing = top_k_index[None].long(), module.down_proj.shape[0]
    up = stacked("gate_up_proj" if module.has_gate else "up_proj")
    hidden = ops.expert_linear(hidden_states[None], *up, *routing)
    hidden = module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)
    return ops.expert_sum(hidden, *stacked("down_proj"), *routing, top_k_weights[None]).squeeze(0)
