"""An image's tokens. All images share one id, so each token also knows its row of the tower's results."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import BundleError, not_finite
from .token_inputs import AHEAD, IMAGE_FEATURES, IS_TEXT, ROPE_POSITIONS, FedToken
from .vision import FEATURES, VisionEntry


@dataclass(eq=False)
class ImageTile:
    """What one pass of the tower reads."""

    digest: bytes  # of its pixels
    tokens: int
    inputs: Callable[[], dict[str, np.ndarray]]
    features: np.ndarray | None = None  # [tokens, width], once the tower has run

    def take(self, outputs: Mapping[str, np.ndarray]) -> None:
        """Keeps the tower's results, which an engine may write over. The pixels are no longer needed."""
        if not np.isfinite(outputs[FEATURES]).all():
            raise not_finite("the vision tower")
        self.features, self.inputs = outputs[FEATURES].copy(), dict


class ImageToken(FedToken):
    tile: ImageTile
    row: int
    ahead: int
    rope: tuple[int, int, int]

    def values(self) -> Mapping[str, Any]:
        if (features := self.tile.features) is None:
            raise BundleError("the vision tower has not read this image")
        return {IMAGE_FEATURES: features[self.row], IS_TEXT: 0, AHEAD: self.ahead, ROPE_POSITIONS: self.rope}

    @property
    def content(self) -> tuple[bytes, int]:
        """Equal only for tokens that stand for the same part of the same image."""
        return self.tile.digest, self.row


ImageTokens = Mapping[int, ImageToken]  # by position in a prompt


def with_images(ids: Sequence[int], position: int, images: ImageTokens) -> Sequence[int]:
    """The tokens of a prompt from `position` on, as an executor takes them."""
    return [images.get(at, token) for at, token in enumerate(ids, position)] if images else ids


def piece_end(start: int, stop: int, last: object) -> int:
    """Moves the end of a piece of a prompt, so that it parts no tokens which attend to each other.

    `last` is the token before `stop`.
    """
    if not isinstance(last, ImageToken) or not last.ahead:
        return stop
    first = stop - 1 - last.row
    return first if first > start else stop + last.ahead


def input_shapes(vision: VisionEntry) -> dict[str, tuple[int, ...]]:
    """Those of `token_inputs.py` that this model takes, for one token."""
    shapes: dict[str, tuple[int, ...]] = {IMAGE_FEATURES: (1, 1, vision.width), IS_TEXT: (1, 1, 1)}
    shapes |= {ROPE_POSITIONS: (1, 1, 3)} if vision.multimodal_rope else {}
    return shapes | ({AHEAD: (1, 1)} if vision.bidirectional else {})


def placed(vision: VisionEntry, ids: Sequence[int], tiles: Sequence[tuple[ImageTile, int]]) -> ImageTokens:
    """Gives the tiles, each with its number of columns, to a prompt's image tokens in order."""
    places = [position for position, token in enumerate(ids) if token == vision.token_id]
    if len(places) != (wanted := sum(tile.tokens for tile, _ in tiles)):
        raise BundleError(
            f"the prompt has {len(places)} image tokens (id {vision.token_id}), and its images take {wanted};"
            " give it as text, or as the ids that the model's processor makes of it"
        )
    tokens, shift, left = {}, 0, iter(places)
    for tile, columns in tiles:
        own = [*itertools.islice(left, tile.tokens)]
        if own[-1] - own[0] >= tile.tokens:
            raise BundleError(f"the {tile.tokens} image tokens from position {own[0]} on must stand together")
        start = own[0] + shift
        if vision.multimodal_rope:  # an image takes up as many positions as its longer side has tokens
            shift += max(tile.tokens // columns, columns) - tile.tokens
        for row, position in enumerate(own):
            token = tokens[position] = ImageToken(vision.token_id)
            token.tile, token.row, token.shift = tile, row, shift
            token.ahead = tile.tokens - 1 - row if vision.bidirectional else 0
            token.rope = start, start + row // columns, start + row % columns
    return tokens
