"""Makes a transformers model's attention one opaque operator, through that library's own interface."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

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
_FEATURES = {
    "s_aux": "attention sinks",
    "indices": "a sparse choice of keys",
    "position_bias": "a bias on its scores",
}
_MASK_PROBES = 24
_MARKS = 8  # values that a chunk's marks add to a head, which kernels would pad to this anyway
_MARK, _HIDDEN = 128.0, 1024.0  # a key's mark, and what it takes off the score of a query in the next chunk


class _MaskUsedError(UncachedError, AttributeError):
    """The model computes with its mask. An AttributeError too, so that it may still ask what that is."""


@dataclass(frozen=True)
class CausalMask:
    """Stands in for the mask tensor, so a model that computes with its mask fails loudly."""

    window: int | None
    chunked: bool = False  # a token sees only its own chunk, of `window` tokens

    def __getitem__(self, index: Any) -> "CausalMask":
        """A slice of all of it is still the mask."""
        parts = index if isinstance(index, tuple) else (index,)
        if not all(part in (slice(None), slice(0, None), ...) for part in parts):
            raise _MaskUsedError("takes a part of its attention mask")
        return self

    def __getattr__(self, name: str) -> Any:
        raise _MaskUsedError("computes with its attention mask, as if to add a bias to it")


@contextmanager
def opaque_attention(decoder: Any, max_context: int) -> Iterator[None]:
    """Traces attention as one operator, in a model that uses transformers' attention interface.

    Any other stays as it is, and `canonical.caching.causal` reads its graph.
    """
    from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

    def mask(
        *, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: object
    ) -> CausalMask:
        if local_size and local_size < max_context and _is_chunked(mask_function, local_size, max_context):
            return CausalMask(local_size, chunked=True)
        return CausalMask(window_of(mask_function, max_context))

    AttentionInterface.register(_IMPLEMENTATION, attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, mask)
    original = decoder.config._attn_implementation
    if decoder._can_set_attn_implementation():
        decoder.config._attn_implementation = _IMPLEMENTATION
    # Chunks count from the end of the padding. There is none, which tracing could not tell.
    chunks, no_padding = masking_utils.chunked_overlay, torch.zeros(1, dtype=torch.long)
    try:
        with mock.patch.object(masking_utils, "chunked_overlay", lambda size, _: chunks(size, no_padding)):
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
    sinks = options.pop("s_aux", None)
    refuse_unknown(options)
    if not isinstance(attention_mask, CausalMask):
        raise UncachedError("attends with a mask of its own")
    if sinks is not None and softcap:
        raise UncachedError("attends with both sinks and a soft cap")
    if attention_mask.chunked and softcap:
        raise UncachedError("attends in chunks with a soft cap", "set workload.max_context to one chunk")
    scale = k.shape[-1] ** -0.5 if scale is None else scale
    if attention_mask.chunked:
        assert attention_mask.window
        q, k = _within_chunks(q, k, attention_mask.window, scale)
    size, value_size = k.shape[-1], v.shape[-1]
    # A cache holds keys and values of one size. Zeros change neither a score nor a sum.
    widest = max(size, value_size)
    q, k, v = (x if x.shape[-1] == widest else F.pad(x, (0, widest - x.shape[-1])) for x in (q, k, v))
    y = ops.causal_attention(q, k, v, float(scale), attention_mask.window, softcap, bias, sinks)
    return y[..., :value_size], None


def _within_chunks(q: Tensor, k: Tensor, chunk: int, scale: float) -> tuple[Tensor, Tensor]:
    """Widens queries and keys, so that a window as long as a chunk hides the part of the chunk before.

    A key marks whether its chunk is even or odd, and a query has a large negative number against the other
    mark. Their product is exactly zero within a chunk.
    """
    odd = (torch.arange(q.shape[2]) // chunk % 2)[:, None]
    places = torch.arange(_MARKS)
    marks = (places == 1 - odd) * (-_HIDDEN / scale / _MARK), (places == odd) * _MARK
    q, k = (
        torch.cat([x, mark.expand(*x.shape[:3], _MARKS)], 3) for x, mark in zip((q, k), marks, strict=True)
    )
    return q, k


def refuse_unknown(options: dict[str, Any]) -> None:
    for name, given in options.items():
        if given is not None and name not in _INERT:
            raise UncachedError(f"attends with {_FEATURES.get(name, f'`{name}`')}")


def window_of(mask_function: Callable[..., Tensor], max_context: int) -> int | None:
    """Reads the window off the mask over the whole context: a real window outlasts any short check."""
    with _probed(mask_function, max_context) as (queries, keys, seen):
        window = int(seen[-1].sum())
        if not torch.equal(seen, ops.visible(queries, keys, window)):
            raise UncachedError("has an attention mask that is not causal, a sliding window or in chunks")
    return window if window < max_context else None


def _is_chunked(mask_function: Callable[..., Tensor], size: int, max_context: int) -> bool:
    with _probed(mask_function, max_context) as (queries, keys, seen):
        return torch.equal(seen, (keys <= queries) & (keys // size == queries // size))


@contextmanager
def _probed(
    mask_function: Callable[..., Tensor], max_context: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Some queries' positions, every key's, and which of those each sees. Nothing inside is traced."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        keys = torch.arange(max_context)[None, :]
        queries = torch.linspace(0, max_context - 1, _MASK_PROBES).long()[:, None]
        zero = torch.zeros((), dtype=torch.long)
        yield queries, keys, mask_function(zero, zero, queries, keys).expand(_MASK_PROBES, max_context)
