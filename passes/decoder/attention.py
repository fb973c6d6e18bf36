"""Makes a transformers model's attention one opaque operator, through that library's own interface."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from qplan.passes import ops
from qplan.passes.refusals import UncachedError

_IMPLEMENTATION = "qplan"
# Keyword arguments that reach an attention function without changing what it computes.
_INERT = {
    *("position_ids", "use_cache", "cache_position", "dropout", "is_causal"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
    "sliding_window",  # eager attention follows the mask alone, and it is the reference
}
_FEATURES = {"s_aux": "attention sinks", "position_bias": "a bias on its scores"}
_MASK_PROBES = 24


class _MaskUsedError(UncachedError, AttributeError):
    """The model computes with its mask. An AttributeError too, so that it may still ask what that is."""


@dataclass(frozen=True)
class CausalMask:
    """Stands in for the mask tensor, so a model that computes with its mask fails loudly."""

    window: int | None

    def __getattr__(self, name: str) -> Any:
        raise _MaskUsedError("computes with its attention mask, as if to add a bias to it")


@contextmanager
def opaque_attention(decoder: Any, max_context: int) -> Iterator[None]:
    """Traces attention as one operator, in a model that uses transformers' attention interface.

    Any other stays as it is, and `canonical.caching.causal` reads its graph.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    def mask(*, mask_function: Callable[..., Tensor], **_: object) -> CausalMask:
        return CausalMask(window_of(mask_function, max_context))

    AttentionInterface.register(_IMPLEMENTATION, attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, mask)
    original = decoder.config._attn_implementation
    if decoder._can_set_attn_implementation():
        decoder.config._attn_implementation = _IMPLEMENTATION
    try:
        yield
    finally:
        decoder.config._attn_implementation = original


def attend(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: object,
    bias: Tensor | None = None,
    **options: Any,
) -> Any:
    scale, softcap = options.pop("scaling", None), options.pop("softcap", None)
    refuse_unknown(options)
    if not isinstance(attention_mask, CausalMask):
        raise UncachedError("attends with a mask of its own")
    size, value_size = k.shape[-1], v.shape[-1]
    scale = size**-0.5 if scale is None else scale
    # A cache holds keys and values of one size. Zeros change neither a score nor a sum.
    widest = max(size, value_size)
    q, k, v = (x if x.shape[-1] == widest else F.pad(x, (0, widest - x.shape[-1])) for x in (q, k, v))
    y = ops.causal_attention(q, k, v, float(scale), attention_mask.window, softcap, bias)
    return y[..., :value_size], None


def refuse_unknown(options: dict[str, Any]) -> None:
    for name, given in options.items():
        if given is not None and name not in _INERT:
            raise UncachedError(f"attends with {_FEATURES.get(name, f'`{name}`')}")


def window_of(mask_function: Callable[..., Tensor], max_context: int) -> int | None:
    """Reads the window off the mask over the whole context: a real window outlasts any short check."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        keys = torch.arange(max_context)[None, :]
        queries = torch.linspace(0, max_context - 1, _MASK_PROBES).long()[:, None]
        zero = torch.zeros((), dtype=torch.long)
        seen = mask_function(zero, zero, queries, keys).expand(_MASK_PROBES, max_context)
        window = int(seen[-1].sum())
        if not torch.equal(seen, ops.visible(queries, keys, window)):
            raise UncachedError(
                "has an attention mask that is neither causal nor a sliding window",
                "if it attends in chunks, set workload.max_context to one chunk",
            )
    return window if window < max_context else None
