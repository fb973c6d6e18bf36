"""Presents a transformers decoder as `f(ids, positions)`, with attention as one opaque operator."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from qplan.errors import QplanError
from qplan.passes import ops

_IMPLEMENTATION = "qplan"
# Keyword arguments that reach an attention function without changing what it computes.
_INERT = {
    "position_ids",
    "use_cache",
    "cache_position",
    "output_attentions",
    "output_router_logits",
    "dropout",
}
_MASK_PROBES = 24


@dataclass(frozen=True)
class _CausalMask:
    """Stands in for the mask tensor, so a model that computes with its mask fails loudly."""

    window: int | None


class Stateless(torch.nn.Module):
    def __init__(self, decoder: torch.nn.Module) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, ids: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
        """`rows` picks the tokens that get logits. It is wired in later, just ahead of the head."""
        # With no mask, transformers would look for packed sequences in `positions`.
        mask = torch.ones_like(ids)
        return self.decoder(
            input_ids=ids, position_ids=positions, attention_mask=mask, use_cache=False
        ).logits


@contextmanager
def opaque_attention(decoder: Any, place: str, max_context: int) -> Iterator[None]:
    from transformers import AttentionInterface, AttentionMaskInterface

    def mask(*, mask_function: Callable[..., Tensor], **_: object) -> _CausalMask:
        return _CausalMask(_window_of(mask_function, place, max_context))

    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: object, **options: Any) -> Any:
        scale, softcap = options.pop("scaling", None), options.pop("softcap", None)
        options.pop("sliding_window", None)  # eager attention follows the mask alone, and it is the reference
        unknown = [name for name, given in options.items() if given is not None and name not in _INERT]
        if not isinstance(attention_mask, _CausalMask):
            unknown.append("a mask of its own")
        if k.shape[-1] != v.shape[-1]:
            unknown.append("keys and values of different sizes")
        if unknown:
            raise QplanError(
                f"{place}: {type(module).__name__} attends with {', '.join(unknown)},"
                " which qplan cannot cache;"
                " choose a model with plain causal or sliding-window attention"
            )
        assert isinstance(attention_mask, _CausalMask)
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        return ops.causal_attention(q, k, v, float(scale), attention_mask.window, softcap), None

    AttentionInterface.register(_IMPLEMENTATION, attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, mask)
    original = decoder.config._attn_implementation
    decoder.config._attn_implementation = _IMPLEMENTATION
    try:
        yield
    finally:
        decoder.config._attn_implementation = original


def _window_of(mask_function: Callable[..., Tensor], place: str, max_context: int) -> int | None:
    """Reads the window off the mask over the whole context: a real window outlasts any short check."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        keys = torch.arange(max_context)[None, :]
        queries = torch.linspace(0, max_context - 1, _MASK_PROBES).long()[:, None]
        zero = torch.zeros((), dtype=torch.long)
        seen = mask_function(zero, zero, queries, keys).expand(_MASK_PROBES, max_context)
        window = int(seen[-1].sum())
        if not torch.equal(seen, (keys <= queries) & (keys > queries - window)):
            raise QplanError(
                f"{place}: its attention mask is neither causal nor a sliding window,"
                " so qplan cannot cache it;"
                " if the model attends in chunks, set workload.max_context to one chunk"
            )
    return window if window < max_context else None
