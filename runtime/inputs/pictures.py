"""The images of a prompt: reads them, spells them out as the model's processor does, and places them."""

import functools
import hashlib
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import BundleError, ContextError, require
from ..format.image_tokens import ImageTile, ImageTokens, placed
from ..format.vision import VisionEntry
from . import tiles
from .images import MOST_PIXELS, reading
from .tiles import TileGrid

_WHITE = (255, 255, 255, 255)
_MOST_ASPECT = 200  # beyond it, processors refuse an image or leave nothing of it


class Picture(NamedTuple):
    grid: TileGrid
    tiles: list[np.ndarray]


def read_pictures(vision: VisionEntry, images: Iterable[Any], max_context: int) -> list[Picture]:
    """Each image is a path, a file's bytes, or one of Pillow's. One that cannot fit is not even decoded."""
    pictures, tokens = [], 0
    for number, image in enumerate(images, 1):
        with reading(image, f"image {number}") as (opened, place):
            grid = _checked_grid(vision, opened, place)
            if (tokens := tokens + grid.tokens) > max_context:
                raise ContextError(
                    f"{place}: with it the images take {tokens} tokens, and this bundle's context holds"
                    f" {max_context}; give fewer, or compile with a larger workload.max_context or a smaller"
                    " workload.image_tokens"
                )
            rgb = opened if opened is image else _upright(opened)
            rgb = _on_white(rgb) if vision.converts or opened is image else rgb
            grid = _checked_grid(vision, rgb, place)
            pictures.append(Picture(grid, tiles.cut(vision, rgb, grid)))
    return pictures


def spelt_out(vision: VisionEntry, pictures: Sequence[Picture], text: str) -> str:
    """The text, with each placeholder replaced by its image's tokens and the marks around them."""
    first, *rest = text.split(vision.placeholder)
    if len(rest) != len(pictures):
        raise BundleError(
            f"the prompt has {vision.placeholder} {len(rest)} times, and there are {len(pictures)} images;"
            " mark each image once"
        )
    spellings = ((vision.token * x.grid.tile_tokens).join(vision.layouts[x.grid.name]) for x in pictures)
    return "".join([first, *itertools.chain(*zip(spellings, rest, strict=True))])


def image_tokens(vision: VisionEntry, ids: Sequence[int], pixels: Iterable[np.ndarray]) -> ImageTokens:
    """For a prompt that is spelt out, and the tiles of its images."""
    found = []
    for tile in pixels:
        digest = hashlib.sha256(repr(tile.shape).encode() + tile.tobytes()).digest()
        rows, columns = tiles.token_grid(vision, tile)
        found.append(
            (ImageTile(digest, rows * columns, functools.partial(tiles.tower_inputs, vision, tile)), columns)
        )
    return placed(vision, ids, found)


def made_up(height: int, width: int, seed: int = 0) -> Any:
    """An image with both broad shapes and fine grain, for checks and timings."""
    library, random = require("PIL.Image"), np.random.default_rng(seed)
    shapes = library.fromarray(random.integers(0, 224, (5, 7, 3), np.uint8)).resize((width, height))
    return library.fromarray(
        np.asarray(shapes).clip(0, 224) + random.integers(0, 32, (height, width, 3), np.uint8)
    )


def _checked_grid(vision: VisionEntry, image: Any, place: str) -> TileGrid:
    grid, size = tiles.grid_of(vision, image.height, image.width), f"{image.width}×{image.height}"
    if max(image.size) > _MOST_ASPECT * min(image.size) or math.prod(grid.sizes[0]) > MOST_PIXELS:
        raise BundleError(f"{place}: at {size} it is too narrow; crop it, or pad it")
    if grid.tile_tokens > vision.tile_tokens:
        pixels = math.prod(grid.sizes[0]) // grid.tile_tokens * vision.tile_tokens
        raise BundleError(
            f"{place}: at {size} it takes {grid.tile_tokens} tokens, and this bundle's tower reads"
            f" {vision.tile_tokens}; shrink it to {pixels} pixels, or compile with workload.image_tokens, to"
            " which larger images are then scaled down"
        )
    return grid


def _upright(image: Any) -> Any:
    """As transformers opens a file: turned as its EXIF says, with no alpha channel, but any colour key."""
    return require("PIL.ImageOps").exif_transpose(image).convert("RGB")


def _on_white(image: Any) -> Any:
    """As a processor converts an image to RGB."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    library = require("PIL.Image")
    return library.alpha_composite(library.new("RGBA", image.size, _WHITE), image.convert("RGBA")).convert(
        "RGB"
    )
