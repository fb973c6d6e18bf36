"""Cuts an image into the tiles that a vision tower reads, pixel for pixel as the model's processor does."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..errors import require
from ..format.vision import PatchedImage, TiledImage, VisionEntry, WholeImage

# The tower's inputs. The last two come with patches: each one's row and column, and those from 0 to 1.
PIXELS, PLACES, FRACTIONS = "pixels", "places", "fractions"


class TileGrid(NamedTuple):
    """What becomes of an image of some size."""

    sizes: list[tuple[int, int]]  # the height and width to which it is resized, in turn
    rows: int
    columns: int
    tile_tokens: int

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.columns}"

    @property
    def tiles(self) -> int:
        """With the one that shows the whole."""
        return self.rows * self.columns + (self.rows * self.columns > 1)

    @property
    def tokens(self) -> int:
        return self.tiles * self.tile_tokens


def grid_of(vision: VisionEntry, height: int, width: int) -> TileGrid:
    tiling = vision.tiling
    if isinstance(tiling, WholeImage):
        short = min(height, width)
        high, wide = (
            tiling.resize if tiling.resize[1:] else (tiling.resize[0] * x // short for x in (height, width))
        )
        return TileGrid([(high, wide)], 1, 1, vision.tile_tokens)
    if isinstance(tiling, PatchedImage):
        size = _in_cells(tiling, height, width)
        return TileGrid([size], 1, 1, math.prod(size) // (tiling.patch * tiling.merge) ** 2)
    scaled, (rows, columns) = _in_squares(tiling, height, width)
    return TileGrid([scaled, (rows * tiling.side, columns * tiling.side)], rows, columns, vision.tile_tokens)


def cut(vision: VisionEntry, image: Any, grid: TileGrid) -> list[np.ndarray]:
    """The tiles of one of Pillow's RGB images, each uint8[height, width, 3]."""
    tiling, resampling = vision.tiling, require("PIL.Image").Resampling[vision.filter.upper()]
    for height, width in grid.sizes:
        image = image.resize((width, height), resampling)
    pixels = np.asarray(image)
    if isinstance(tiling, WholeImage):
        top, left = ((whole - part) // 2 for whole, part in zip(pixels.shape, tiling.size, strict=False))
        return [pixels[top : top + tiling.size[0], left : left + tiling.size[1]].copy()]
    if grid.tiles == 1:
        return [pixels]
    tiles = [tile.copy() for row in np.vsplit(pixels, grid.rows) for tile in np.hsplit(row, grid.columns)]
    return [*tiles, np.asarray(image.resize(tiles[0].shape[:2], resampling))]


def tile_size(tiling: WholeImage | TiledImage) -> tuple[int, int]:
    return (tiling.side, tiling.side) if isinstance(tiling, TiledImage) else (tiling.size[0], tiling.size[1])


def token_grid(vision: VisionEntry, tile: np.ndarray) -> tuple[int, int]:
    """The rows and columns of a tile's tokens. They are one row where their places do not matter."""
    if not isinstance(tiling := vision.tiling, PatchedImage):
        return 1, vision.tile_tokens
    cell = tiling.patch * tiling.merge
    return tile.shape[0] // cell, tile.shape[1] // cell


def tower_inputs(vision: VisionEntry, tile: np.ndarray) -> dict[str, np.ndarray]:
    # Every value that a channel can take, so that the pixels need no arithmetic of their own.
    levels = (np.arange(256) * vision.scale).astype(np.float32)
    tables = [(levels - np.float32(m)) / np.float32(s) for m, s in zip(vision.mean, vision.std, strict=True)]
    pixels = np.stack([table[tile[..., channel]] for channel, table in enumerate(tables)])
    if not isinstance(tiling := vision.tiling, PatchedImage):
        return {PIXELS: pixels[None]}
    (rows, columns), merge, patch = token_grid(vision, tile), tiling.merge, tiling.patch

    def by_cell(array: np.ndarray, side: int) -> np.ndarray:
        """[channels, height, width] as [cells, a cell's patches, channels, side * side]."""
        split = array.reshape(len(array), rows, merge, side, columns, merge, side)
        return split.transpose(1, 4, 2, 5, 0, 3, 6).reshape(rows * columns, merge**2, len(array), -1)

    patches = np.tile(by_cell(pixels, patch), tiling.frames).reshape(rows * columns, merge**2, -1)
    places = np.ascontiguousarray(by_cell(np.indices((rows * merge, columns * merge), np.int64), 1)[..., 0])
    fractions = (places / np.maximum(places[-1, -1], 1)).astype(np.float32)
    return {PLACES: places, FRACTIONS: fractions, PIXELS: patches}


def _in_cells(tiling: PatchedImage, height: int, width: int) -> tuple[int, int]:
    """The nearest size of whole cells whose area is within the limits."""
    cell, sides, area = tiling.patch * tiling.merge, (height, width), height * width
    cells = [round(side / cell) for side in sides]
    if math.prod(cells) * cell**2 > tiling.most_pixels:
        cells = [max(1, math.floor(side / math.sqrt(area / tiling.most_pixels) / cell)) for side in sides]
    elif math.prod(cells) * cell**2 < tiling.least_pixels:
        cells = [math.ceil(side * math.sqrt(tiling.least_pixels / area) / cell) for side in sides]
    return cells[0] * cell, cells[1] * cell


def _in_squares(tiling: TiledImage, height: int, width: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The size with the longer side scaled, and the rows and columns of tiles that cover that."""

    def shorter(longer: int, height: int, width: int) -> int:
        """In floats, since the processor's rounding decides the grid."""
        return int(longer / (width / height) if width >= height else longer * (width / height))

    other = shorter(tiling.longest, height, width)
    other = max(1, other + other % 2)
    scaled = (other, tiling.longest) if width >= height else (tiling.longest, other)
    if not tiling.splits:
        return scaled, (1, 1)
    along = math.ceil(max(scaled) / tiling.side)
    across = max(1, math.ceil(shorter(along * tiling.side, *scaled) / tiling.side))
    return scaled, (across, along) if scaled[1] >= scaled[0] else (along, across)
