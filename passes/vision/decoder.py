"""Presents a vision-language model's decoder for tracing, with a row of image features beside each token.

The model runs as it does for text, and hooks put the features where its own forward would.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from qplan.data.inputs import Input
from qplan.passes import decoder
from qplan.passes.vision.refusal import refusal
from qplan.runtime.format.image_tokens import input_shapes
from qplan.runtime.format.token_inputs import AHEAD, ROPE_POSITIONS
from qplan.runtime.format.vision import VisionEntry

PREFIX = f"text.{decoder.PREFIX}"
_TYPE_IDS = ("token_type_ids", "mm_token_type_ids")  # by which a model is told its image tokens
_PROBE = "qplan_mask_probe"


def inputs_of(vision: VisionEntry, max_context: int) -> tuple[Input, ...]:
    text = decoder.inputs_of(max_context)
    further = (
        Input(name, "int64" if name in (ROPE_POSITIONS, AHEAD) else "float32", (*text[0].shape, *shape[2:]))
        for name, shape in input_shapes(vision).items()
    )
    return *text, *further


@contextlib.contextmanager
def stateless(model: Any, vision: VisionEntry, max_context: int) -> Iterator[torch.nn.Module]:
    with decoder.stateless(model, max_context) as text:
        yield _WithImages(text, _RopeTable(_rotary(model), max_context) if vision.multimodal_rope else None)


class _WithImages(torch.nn.Module):
    def __init__(self, text: Any, rope: "_RopeTable | None") -> None:
        super().__init__()
        self.text, self.rope = text, rope

    def forward(
        self,
        ids: Tensor,
        positions: Tensor,
        rows: Tensor,
        image_features: Tensor,
        is_text: Tensor,
        rope_positions: Tensor | None = None,
        ahead: Tensor | None = None,
    ) -> Tensor:
        """`ahead` is wired in later, as each attention gets its cache."""
        model = self.text.decoder
        table = model.get_input_embeddings()
        own, *deeper = image_features.split(table.embedding_dim, 2)
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(table.register_forward_hook(lambda _, __, x: x * is_text + own))
            for block, part in zip(model.get_decoder().layers if deeper else (), deeper, strict=False):
                hooks.enter_context(block.register_forward_hook(lambda _, __, x, part=part: x + part))
            if rope := self.rope:
                hooks.enter_context(
                    mock.patch.object(_rotary(model), "forward", lambda *_: rope(rope_positions))
                )
            return self.text(ids, positions, rows)


class _RopeTable(torch.nn.Module):
    """Multimodal rope, in which each frequency follows a token's time, its height or its width.

    Its angles are looked up, since a device's fp16 could not compute them.
    """

    def __init__(self, rotary: Any, max_context: int) -> None:
        super().__init__()
        with torch.no_grad():
            cos, sin = rotary(torch.zeros(1), torch.arange(max_context).expand(3, 1, -1))
            turned = rotary(torch.zeros(1), torch.eye(3, dtype=torch.long)[:, None])[1][0] != 0
        self.table = torch.nn.Buffer(torch.cat([cos[0], sin[0]], 1))
        self.follows = torch.nn.Buffer(turned.float().repeat(1, 2))

    def forward(self, positions: Tensor) -> tuple[Tensor, ...]:
        first, second, third = (
            self.table.index_select(0, positions[0, :, i]) * self.follows[i] for i in range(3)
        )
        return (first + second + third)[None].chunk(2, 2)


def has_multimodal_rope(model: Any) -> bool:
    return hasattr(model.base_model, "get_rope_index")


def _rotary(model: Any) -> Any:
    return model.get_decoder().rotary_emb


def type_ids(model: Any, is_image: Tensor) -> dict[str, Tensor]:
    """The arguments by which the model is told which tokens are an image's, if it takes any."""
    taken = inspect.signature(model.forward).parameters
    return {name: is_image.long() for name in _TYPE_IDS if name in taken}


class _ProbedError(Exception):
    """Ends a forward once its masks are made, before it reads a weight."""


def is_bidirectional(model: Any, place: str) -> bool:
    """Whether an image's tokens attend to each other. It is read off the masks of a short prompt."""
    from transformers import AttentionMaskInterface

    is_image = torch.tensor([0, 0, 1, 1, 1, 0, 1, 1, 0]).bool()
    if not (types := type_ids(model, is_image[None])):
        return False
    order, zero, found = torch.arange(len(is_image)), torch.zeros((), dtype=torch.long), []

    def mask(*, mask_function: Callable[..., Tensor], **_: object) -> None:
        found.append(mask_function(zero, zero, order[:, None], order[None]).triu(1))

    def stop(*_: object) -> None:
        raise _ProbedError

    AttentionMaskInterface.register(_PROBE, mask)
    embeddings, text = (
        torch.zeros(1, len(order), model.get_input_embeddings().embedding_dim),
        model.get_decoder(),
    )
    with (
        mock.patch.object(text.config, "_attn_implementation_internal", _PROBE),
        text.layers[0].register_forward_pre_hook(stop),
        contextlib.suppress(_ProbedError),
    ):
        model(inputs_embeds=embeddings, attention_mask=torch.ones(1, len(order)), use_cache=False, **types)
    image = (~is_image).cumsum(0)
    within = (is_image[:, None] & is_image & (image[:, None] == image)).triu(1)
    if not any(each.any() for each in found):
        return False
    if all(each.equal(within) for each in found):
        return True
    raise refusal(
        place, f"{type(text).__name__} attends to later tokens, and not just to an image's own in every block"
    )
