"""Presents a decoder as `f(ids, positions, rows)`, with no cache, for tracing."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from qplan.data.inputs import Axis, Input
from qplan.passes.decoder.attention import opaque_attention
from qplan.passes.decoder.experts import opaque_experts
from qplan.passes.decoder.rope import fixed_rope
from qplan.passes.decoder.scans import opaque_scans
from qplan.passes.model import is_pretrained_model

PREFIX = "decoder."  # of the model's module paths, inside its stateless wrapper


class _Stateless(torch.nn.Module):
    def __init__(self, decoder: torch.nn.Module, logits: Callable[[Any, Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.decoder, self._logits = decoder, logits

    def forward(self, ids: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
        """`rows` picks the tokens that get logits. It is wired in later, just ahead of the head."""
        return self._logits(self.decoder, ids, positions)


def inputs_of(max_context: int) -> tuple[Input, ...]:
    tokens, rows = Axis("tokens", 1, max_context, 1), Axis("rows", 1, max_context, 1)
    return (
        Input("ids", "int64", (1, tokens)),
        Input("positions", "int64", (1, tokens)),
        Input("rows", "int64", (rows,)),
    )


@contextmanager
def stateless(module: torch.nn.Module, max_context: int) -> Iterator[torch.nn.Module]:
    """The model as `f(ids, positions, rows)`. Its own settings are as they were afterwards."""
    if not is_pretrained_model(module):
        yield _Stateless(module, lambda decoder, ids, _: logits_in(decoder(ids)))
        return
    with (
        opaque_attention(module, max_context),
        opaque_experts(module),
        fixed_rope(module),
        opaque_scans(module),
    ):
        yield _Stateless(module, _pretrained_logits)


def logits_in(result: Any) -> Any:
    """What a hand-written model returned, as [1, rows, vocabulary]. None if it holds no logits."""
    if isinstance(result, Mapping):
        result = result.get("logits", next(iter(result.values()), None))
    result = getattr(result, "logits", result)
    if isinstance(result, tuple | list) and result:
        result = result[0]
    if not isinstance(result, Tensor) or not result.is_floating_point() or not result.ndim:
        return None
    return result.reshape(1, -1, result.shape[-1])


def _pretrained_logits(decoder: Any, ids: Tensor, positions: Tensor) -> Tensor:
    takes_positions = "position_ids" in inspect.signature(decoder.forward).parameters
    given = {"position_ids": positions} if takes_positions else {}
    # With no mask, transformers would look for packed sequences in `positions`.
    return decoder(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **given).logits
