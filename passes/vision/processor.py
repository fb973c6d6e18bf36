"""Reads a model's processor into the form that the runner follows, and holds the runner to the processor."""

import dataclasses
import functools
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from qplan.errors import first_line
from qplan.passes.quiet import quiet
from qplan.passes.vision.refusal import refusal
from qplan.runtime.errors import BundleError
from qplan.runtime.format.vision import PatchedImage, TiledImage, VisionEntry, WholeImage
from qplan.runtime.inputs import pictures, tiles

Tiling = WholeImage | TiledImage | PatchedImage
# What a processor may give beside the pixels, since the runner's tiles imply it.
_IMPLIED = {"pixel_values", "pixel_attention_mask", "image_grid_thw", "num_crops"}
_SIZES = ((61, 450), (333, 97), (37, 37))  # height and width
_TOLERANCE = 1e-5


def preparation(images: Any, place: str) -> dict[str, Any]:
    """The fields of a `VisionEntry` that say what an image processor does, as its settings suggest."""
    name = type(images).__name__.removesuffix("Pil")
    with quiet():
        extra = images(pictures.made_up(8, 200), return_tensors="np").keys() - _IMPLIED
    if extra:
        raise refusal(place, f"{name} gives its tower `{min(extra)}`, which the runner does not compute")
    if (tiling := _tiling(images)) is None:
        raise refusal(place, f"{name} sizes an image by {dict(images.size or {})}, which the runner does not")
    mean, std = (images.image_mean, images.image_std) if images.do_normalize else (0, 1)
    return {
        "tiling": tiling,
        "filter": Image.Resampling(images.resample).name.lower(),
        "converts": bool(images.do_convert_rgb),
        "scale": float(images.rescale_factor) if images.do_rescale else 1.0,
        "mean": np.broadcast_to(np.array(mean, float), 3).tolist(),
        "std": np.broadcast_to(np.array(std, float), 3).tolist(),
    }


def _tiling(images: Any) -> Tiling | None:
    size = dict(images.size or {})
    if getattr(images, "merge_size", None) and size.keys() == {"shortest_edge", "longest_edge"}:
        shape = images.patch_size, images.merge_size, getattr(images, "temporal_patch_size", 1)
        return PatchedImage(*shape, size["shortest_edge"], size["longest_edge"])
    if (tile := getattr(images, "max_image_size", None)) and size.keys() == {"longest_edge"}:
        return TiledImage(size["longest_edge"], tile["longest_edge"], bool(images.do_image_splitting))
    crop = dict(images.crop_size) if getattr(images, "do_center_crop", False) else size
    if size.keys() in ({"shortest_edge"}, {"height", "width"}) and crop.keys() == {"height", "width"}:
        resize = [size[key] for key in ("shortest_edge", "height", "width") if key in size]
        return WholeImage(resize, [crop["height"], crop["width"]])
    return None


def with_spelling(vision: VisionEntry, processor: Any, place: str) -> VisionEntry:
    """With the text that the processor puts in the place of an image, for each grid that one can have."""
    mark, token = str(processor.image_token), processor.tokenizer.convert_ids_to_tokens(vision.token_id)
    tiling, layouts = vision.tiling, {}
    options = {"size": {"longest_edge": tiling.longest}} if isinstance(tiling, TiledImage) else {}
    for size in _one_of_each_grid(vision):
        grid = tiles.grid_of(vision, *size)
        with quiet():
            blank = Image.new("RGB", size[::-1])
            made = processor(text=mark, images=[blank], return_text_replacement_offsets=True, **options)
        text = made["text_replacement_offsets"][0][0]["replacement"]
        layouts[grid.name] = parts = text.split(token * grid.tile_tokens)
        if len(parts) != grid.tiles + 1 or text.count(token) != grid.tokens:
            raise refusal(
                place,
                f"{type(processor).__name__} gives a {size[1]}×{size[0]} image {text.count(token)} tokens,"
                f" and the runner would give it {grid.tiles} times {grid.tile_tokens}",
            )
    return dataclasses.replace(vision, placeholder=mark, token=token, layouts=layouts)


def _one_of_each_grid(vision: VisionEntry) -> list[tuple[int, int]]:
    tiling = vision.tiling
    along = math.ceil(tiling.longest / tiling.side) if isinstance(tiling, TiledImage) and tiling.splits else 1
    sides = [(16 * across - 8, 16 * along) for across in range(1, along + 1)]
    return [*sides, *(size[::-1] for size in sides[:-1])]


def check_pixels(vision: VisionEntry, images: Any, place: str) -> None:
    """Raises unless the runner makes the processor's pixels, of images of several sizes and kinds."""
    unbounded = dataclasses.replace(vision, tile_tokens=2**30) if _is_patched(vision) else vision
    with tempfile.TemporaryDirectory() as folder:
        for what, image in _probes(Path(folder), vision.converts):
            with quiet():
                expected = images(images.fetch_images(image), return_tensors="np")
            (picture,) = pictures.read_pictures(unbounded, [image], 2**30)
            found = eager_inputs(vision, picture.tiles, expected)
            for name, array in found.items():
                if array.shape != expected[name].shape or not np.allclose(
                    array, expected[name], 0, _TOLERANCE
                ):
                    raise refusal(
                        place,
                        f"{type(images).__name__.removesuffix('Pil')} makes other `{name}` of {what} than the"
                        " runner's resizing and tiling would",
                    )


def _probes(folder: Path, converts: bool) -> Iterator[tuple[str, Any]]:
    """A processor that `converts` nothing to RGB takes transparency only in a file, whose reader drops it."""
    wide, tall, square = (pictures.made_up(*size) for size in _SIZES)
    yield "a square image", square
    if converts:
        wide.putalpha(wide.getchannel("G"))
    yield "a wide image" + " with transparency" * converts, wide
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    tall.putalpha(tall.getchannel("R"))
    tall.transpose(Image.Transpose.TRANSPOSE).save(path := folder / "turned.png", exif=exif)
    yield "a file with transparency and an EXIF orientation", str(path)
    square.quantize(8).save(path := folder / "keyed.png", transparency=0)
    yield "a file with a transparent colour in its palette", str(path)


def eager_inputs(
    vision: VisionEntry, pixels: Sequence[np.ndarray], like: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The runner's tiles as the model itself takes them. `like` is anything that its processor has made."""
    values = np.concatenate([tiles.tower_inputs(vision, tile)[tiles.PIXELS] for tile in pixels])
    if isinstance(tiling := vision.tiling, PatchedImage):
        grids = [[1, *(side // tiling.patch for side in tile.shape[:2])] for tile in pixels]
        return {"pixel_values": values.reshape(-1, values.shape[-1]), "image_grid_thw": np.array(grids)}
    values = values[None] if like["pixel_values"].ndim == 5 else values  # by prompt
    masks = {"pixel_attention_mask": np.ones(values[..., 0, :, :].shape, np.int64)}
    return {"pixel_values": values} | (masks if masks.keys() <= like.keys() else {})


def check_chat(vision: VisionEntry, processor: Any, encode_chat: Any, place: str) -> None:
    """Raises unless the runner gives a chat with two images the processor's ids."""
    shown = [pictures.made_up(*size) for size in ((9, 120), (120, 9))]
    texts = [{"type": "text", "text": text} for text in ("What is this?\n", "And this?")]

    def chat(parts: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        return [{"role": "user", "content": [parts[0], texts[0], parts[1], texts[1]]}]

    try:
        with quiet():
            given = chat([{"type": "image", "image": image} for image in shown])
            expected = processor.apply_chat_template(given, add_generation_prompt=True, tokenize=True)
        read = [pictures.Picture(tiles.grid_of(vision, x.height, x.width), []) for x in shown]
        found = encode_chat(
            chat([{"type": "image"}] * 2), functools.partial(pictures.spelt_out, vision, read)
        )
    except (BundleError, ValueError) as error:
        raise refusal(place, f"its chat template fails on two images ({first_line(error)})") from error
    if found != np.ravel(expected).tolist():
        raise refusal(place, f"{type(processor).__name__} gives a chat other token ids than the runner would")


def _is_patched(vision: VisionEntry) -> bool:
    return isinstance(vision.tiling, PatchedImage)
