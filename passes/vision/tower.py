"""Presents a model's vision tower, with its projector, as a network from one tile to its tokens' features."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from qplan.data.inputs import Axis, Input
from qplan.passes.vision.processor import Tiling
from qplan.runtime.format.vision import PatchedImage
from qplan.runtime.inputs.tiles import FRACTIONS, PIXELS, PLACES, tile_size

PREFIX = "whole."  # of the model's module paths, inside a tower


def features_in(output: Any) -> Tensor:
    """What transformers gives for some tiles, as a row for each token.

    A row begins with the token's embedding. Any further parts are added to the first blocks' results.
    """
    parts = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    joined = (part if isinstance(part, Tensor) else torch.cat(list(part)) for part in parts)
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in joined], 1)


def inputs_of(tiling: Tiling, most_tokens: int = 1, usual_tokens: int = 1) -> tuple[Input, ...]:
    """The numbers of tokens matter only where tiles differ in size."""
    if not isinstance(tiling, PatchedImage):
        return (Input(PIXELS, "float32", (1, 3, *tile_size(tiling))),)
    patches = Axis("cells", 1, most_tokens, usual_tokens) if most_tokens > 1 else 1, tiling.merge**2
    return (
        Input(PLACES, "int64", (*patches, 2)),
        Input(FRACTIONS, "float32", (*patches, 2)),
        Input(PIXELS, "float32", (*patches, 3 * tiling.frames * tiling.patch**2)),
    )


def tower_of(model: Any, tiling: Tiling) -> torch.nn.Module:
    """Each kind is a guess from signatures. Verification holds it to the model's own forward."""
    if isinstance(tiling, PatchedImage):
        return _PatchTower(model)
    padded = "pixel_attention_mask" in inspect.signature(model.base_model.get_image_features).parameters
    return _UnpaddedTower(model) if padded else _Tower(model)


class _Tower(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.whole = model.base_model

    def forward(self, pixels: Tensor) -> Tensor:
        with _fused_attention(self.whole):
            return features_in(self.whole.get_image_features(pixel_values=pixels, return_dict=True))


class _UnpaddedTower(_Tower):
    """For a model that sorts a batch's padding out by its values. One tile has none, so it skips that."""

    def forward(self, pixels: Tensor) -> Tensor:
        encoder, decoder = self.whole.get_encoder("image"), self.whole.get_decoder()
        with _fused_attention(self.whole):
            x = encoder(pixel_values=pixels).last_hidden_state
        for projector in self.whole.children():
            x = x if projector in (encoder, decoder) else projector(x)
        return x.reshape(-1, x.shape[-1])


class _PatchTower(_Tower):
    """For one that loops over its images' grids. It takes what follows from a grid as inputs instead."""

    def forward(self, places: Tensor, fractions: Tensor, pixels: Tensor) -> Tensor:  # type: ignore[override]
        encoder, patches = self.whole.get_encoder("image"), pixels.flatten(0, 1)
        places, count = places.flatten(0, 1), patches.shape[0]
        known: dict[str, Any] = {"position_ids": places, "cu_seqlens": _OneImage(count)}
        if side := getattr(encoder, "num_grid_per_side", None):
            known |= _bilinear(fractions.flatten(0, 1), side)
        with ExitStack() as stack:
            stack.enter_context(_fused_attention(self.whole))
            stack.enter_context(mock.patch.object(F, "conv3d", _conv_of_one_patch))
            if getattr(encoder, "window_size", None):
                known |= stack.enter_context(_masked_windows(encoder, places))
            return features_in(encoder(patches, grid_thw=_NoGrid(), return_dict=True, **known))


class _OneImage:
    """Stands in for the bounds of a batch's images, from which attention takes the list of their lengths."""

    def __init__(self, patches: int) -> None:
        self._patches = patches

    def __getitem__(self, _: slice) -> "_OneImage":
        return self

    def __sub__(self, _: "_OneImage") -> "_OneImage":
        return self

    def tolist(self) -> list[int]:
        return [self._patches]

    def __getattr__(self, _: str) -> Any:
        raise AttributeError("it computes more from its images' bounds than their lengths")


class _NoGrid:
    """Stands in for the grid, so that a tower which needs more of it fails loudly."""

    def _refuse(self, *_: object) -> Any:
        raise TypeError("it computes more from an image's grid than its patches' positions and windows")

    __getitem__ = __iter__ = __len__ = tolist = _refuse
    device = shape = property(_refuse)


@contextmanager
def _masked_windows(encoder: Any, places: Tensor) -> Iterator[Mapping[str, Any]]:
    """Has a tower mask its windows, where it would sort its patches by window and loop over those.

    Yields the arguments that stand in for that order, and for the windows' bounds.
    """
    merge, bounds = encoder.spatial_merge_size, _OneImage(places.shape[0])
    rows, columns = (places // (encoder.window_size // merge // encoder.patch_size * merge)).unbind(1)
    within = (rows[:, None] == rows) & (columns[:, None] == columns)
    masks: list[Tensor | None] = [within]
    attend: Any = F.scaled_dot_product_attention

    def choose(_: object, __: object, given: Mapping[str, Any]) -> None:
        masks[0] = within if given["cu_seqlens"] is bounds else None

    def masked(*operands: Tensor, **options: Any) -> Tensor:
        return attend(*operands, **options | {"attn_mask": masks[0]})

    with ExitStack() as stack:
        for block in encoder.blocks:
            stack.enter_context(block.register_forward_pre_hook(choose, with_kwargs=True))
        stack.enter_context(mock.patch.object(F, "scaled_dot_product_attention", masked))
        stack.enter_context(mock.patch.object(torch, "argsort", lambda order: order))
        yield {"window_index": slice(None), "cu_window_seqlens": bounds}


def _bilinear(fractions: Tensor, side: int) -> Mapping[str, Tensor]:
    """For each patch, the four nearest entries of a square table of positions, and their weights."""
    exact = fractions * (side - 1)
    low = exact.floor()
    taps = torch.stack([low, (low + 1).clamp(max=side - 1)], 2).long()
    weights = torch.stack([1 - (exact - low), exact - low], 2)
    return {
        "interp_indices": (taps[:, 0, :, None] * side + taps[:, 1, None]).flatten(1),
        "interp_weights": (weights[:, 0, :, None] * weights[:, 1, None]).flatten(1),
    }


def _conv_of_one_patch(x: Tensor, weight: Tensor, bias: Tensor | None, *_: object) -> Tensor:
    """A kernel as large as its input is a matmul, for which every engine has a fast kernel."""
    return F.linear(x.flatten(1), weight.flatten(1), bias)[..., None, None, None]


@contextmanager
def _fused_attention(model: Any) -> Iterator[None]:
    """As one operator, where eager attention would be traced with its whole matrix of scores."""
    encoder = model.get_encoder("image")
    original = encoder.config._attn_implementation
    encoder.config._attn_implementation = "sdpa" if encoder._supports_sdpa else original
    try:
        yield
    finally:
        encoder.config._attn_implementation = original
