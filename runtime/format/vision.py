"""The manifest's section for a vision-language model: how an image becomes tiles, and tiles become tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from .records import seal_of, stated_fields

FEATURES = "features"  # the tower's one output: a row for each of a tile's tokens
Size = Annotated[int, range(1, 2**31)]


@dataclass(frozen=True)
class WholeImage:
    """One tile: the image is resized, and cropped in the centre."""

    resize: Sequence[Size]  # the shorter side, or height and width
    size: Sequence[Size]  # height and width of the crop
    kind: Literal["whole"] = "whole"


@dataclass(frozen=True)
class TiledImage:
    """The image is stretched over a grid of square tiles. A last tile shows all of it."""

    longest: Size  # its longer side is first scaled to this
    side: Size
    splits: bool  # if not, there is only that last tile
    kind: Literal["tiled"] = "tiled"


@dataclass(frozen=True)
class PatchedImage:
    """One tile of about the image's own size. Each cell of `merge` by `merge` patches becomes a token."""

    patch: Size  # in pixels
    merge: Size
    frames: Size  # the tower reads video, so a patch is repeated this often
    least_pixels: Size
    most_pixels: Size
    kind: Literal["patched"] = "patched"


@dataclass(frozen=True)
class VisionEntry:
    tiling: WholeImage | TiledImage | PatchedImage
    filter: Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
    scale: float  # a value is (pixel * scale - mean) / std
    mean: Sequence[float]
    std: Sequence[float]
    token_id: int  # of each token that takes a row of features
    tile_tokens: Size  # the most, where tiles differ
    width: Size  # of a row of features
    converts: bool = True  # its processor lays what is transparent on white
    bidirectional: bool = False  # a tile's tokens all attend to each other
    multimodal_rope: bool = False  # they have positions in time, height and width
    placeholder: str = ""  # the text that marks an image in a prompt; empty without a tokenizer
    token: str = ""  # the spelling of `token_id`
    # By grid, such as "2x3": the text that replaces a placeholder, before, between and after the tiles.
    layouts: Mapping[str, Sequence[str]] = field(default_factory=dict)
    planned_size: Sequence[Size] = (1, 1)  # height and width of the image that the prediction is for
    seal: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "seal", seal_of([stated_fields(self)]))
