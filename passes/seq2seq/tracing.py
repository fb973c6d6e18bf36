"""Presents a transformers encoder-decoder for tracing, with one unpadded input and no cache."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from qplan.passes.decoder import attention
from qplan.passes.decoder.experts import opaque_experts
from qplan.passes.decoder.rope import fixed_rope
from qplan.passes.model import is_pretrained_model
from qplan.passes.refusals import UncachedError

_IMPLEMENTATION = "qplan_seq2seq"
_FARTHEST = 2**20  # a mask that shows tokens this far apart to each other hides nothing


class _Stateless(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, name: str) -> None:
        super().__init__()
        self.decoder, self._name = model, name

    def forward(self, ids: Tensor, positions: Tensor, rows: Tensor, source: Tensor) -> Tensor:
        """`positions` and `rows` are wired in later."""
        # With no mask, transformers would look for packed sequences.
        given = {self._name: source, "decoder_input_ids": ids, "decoder_attention_mask": torch.ones_like(ids)}
        given |= {} if source.is_floating_point() else {"attention_mask": torch.ones_like(source)}
        return self.decoder(**given, use_cache=False).logits


@contextmanager
def stateless(module: Any, input_name: str, max_context: int) -> Iterator[torch.nn.Module]:
    """The model as `f(ids, positions, rows, source)`, with its attention as qplan's operators.

    A part that does not use transformers' attention interface stays as it is.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    def mask(*, mask_function: Callable[..., Tensor], **_: object) -> attention.CausalMask | None:
        everything, ahead = _reach(mask_function)
        if everything:
            return None
        if ahead:
            raise UncachedError(
                "attends to later tokens, but not to all of them", "choose a model without a window there"
            )
        return attention.CausalMask(attention.window_of(mask_function, max_context))

    AttentionInterface.register(_IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, mask)
    parts = [
        (part, part.config._attn_implementation) for part in filter(is_pretrained_model, module.modules())
    ]
    for part, original in parts:  # each half may have its own copy of the config
        part.config._attn_implementation = (
            _IMPLEMENTATION if part._can_set_attn_implementation() else original
        )
    try:
        with opaque_experts(module), fixed_rope(module):
            yield _Stateless(module, input_name)
    finally:
        for part, original in parts:
            part.config._attn_implementation = original


def _reach(mask_function: Callable[..., Tensor]) -> tuple[bool, bool]:
    """Whether a token sees every other, and whether it sees any later one."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        places, zero = torch.tensor([0, 1, 2, _FARTHEST]), torch.zeros((), dtype=torch.long)
        seen = mask_function(zero, zero, places[:, None], places[None]).expand(len(places), len(places))
        return bool(seen.all()), bool(seen.triu(1).any())


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any) -> Any:
    bias = options.pop("position_bias", None)
    if isinstance(attention_mask, attention.CausalMask):
        return attention.attend(module, q, k, v, attention_mask, bias, **options)
    scale = options.pop("scaling", None)
    attention.refuse_unknown(options)
    if attention_mask is not None:
        if not attention_mask.is_floating_point():
            raise UncachedError("attends with a mask of its own")
        bias = attention_mask if bias is None else bias + attention_mask
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = (x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, bias, scale=scale).transpose(1, 2).contiguous(), None
