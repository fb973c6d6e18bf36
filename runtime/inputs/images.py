"""From an image file to a model's input, by Pillow as in training; and from its scores to labels."""

import contextlib
import json
import os
import struct
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import BundleError, not_finite, require
from ..format.manifest import Images, Manifest
from .image_files import FORMATS, open_image

# What Pillow raises for a damaged file; the last two, for an EXIF or TIFF tag of the wrong type.
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error)
MOST_PIXELS = 2**26  # before resizing, and after


@dataclass(frozen=True)
class Guess:
    index: int
    label: str | None
    score: float  # as the model gives it
    probability: float | None  # None where the scores are no classes' odds, as in a regression

    def __str__(self) -> str:
        figure = f"score {self.score:.4g}" if self.probability is None else f"{self.probability:.1%}"
        return f"{self.label or f'class {self.index}'} ({figure})"


def form_of(manifest: Manifest) -> Images:
    if manifest.images is None:
        raise BundleError(
            "this bundle does not know how its model's images are prepared; compile it with --preprocess"
        )
    return manifest.images


def as_input(manifest: Manifest, image: Any) -> dict[str, np.ndarray]:
    """Repeated up to the smallest batch that the model takes."""
    form, (spec,) = form_of(manifest), manifest.inputs
    batch = spec.shape[0] if isinstance(spec.shape[0], int) else manifest.axes[spec.shape[0]].low
    return {spec.name: np.repeat(prepared(form, image)[None].astype(spec.dtype), batch, 0)}


def prepared(form: Images, image: Any) -> np.ndarray:
    """`image` is as `reading` takes it."""
    with reading(image) as (opened, place):
        return _prepared(form, opened, place)


@contextlib.contextmanager
def reading(image: Any, name: str = "the image") -> Iterator[tuple[Any, str]]:
    """Opens a path or a file's bytes, or takes one of Pillow's images. Yields that, and its place.

    The block decodes it, and whatever is wrong with it then becomes a `BundleError`.
    """
    library = require("PIL.Image")
    if not isinstance(image, library.Image | str | os.PathLike | bytes):
        raise BundleError(f"a {type(image).__name__} is no image; give a path, or a PIL.Image")
    place = os.fspath(image) if isinstance(image, str | os.PathLike) else name
    try:
        with warnings.catch_warnings(), contextlib.ExitStack() as stack:
            warnings.simplefilter("ignore", library.DecompressionBombWarning)
            warnings.simplefilter("ignore", UserWarning)  # a palette's transparency is dropped
            opened = image if isinstance(image, library.Image) else stack.enter_context(open_image(image))
            if not 0 < opened.width * opened.height <= MOST_PIXELS:
                raise _too_large(place)
            if opened.mode.startswith(("I", "F")):
                raise BundleError(
                    f"{place}: it has more than 8 bits a channel, which would be clipped; convert it"
                )
            yield opened, place
    except library.UnidentifiedImageError as error:
        raise BundleError(f"{place}: it is no image; convert it to {', '.join(FORMATS)}") from error
    except library.DecompressionBombError as error:
        raise _too_large(place) from error
    except _DAMAGE as error:
        cause = getattr(error, "strerror", None) or error
        raise BundleError(f"{place}: it cannot be read ({cause}); check the file") from error


def _prepared(form: Images, image: Any, place: str) -> np.ndarray:
    if form.exif:
        image = require("PIL.ImageOps").exif_transpose(image)
    sides = image.height, image.width
    high, wide = form.resize if form.resize[1:] else [form.resize[0] * side // min(sides) for side in sides]
    if high * wide > MOST_PIXELS:
        raise BundleError(f"{place}: at {sides[1]}×{sides[0]} it is too narrow to resize; crop it first")
    image = image.convert("L" if form.channels == "gray" else "RGB")
    image = image.resize((wide, high), require("PIL.Image").Resampling[form.filter.upper()])
    top, left = (
        round(spare / 2) if form.odd_margin == "round" else spare // 2
        for spare in (high - form.size[0], wide - form.size[1])
    )
    pixels = np.atleast_3d(np.asarray(image))[top : top + form.size[0], left : left + form.size[1]]
    pixels = (pixels[..., ::-1] if form.channels == "bgr" else pixels).astype(np.float32)
    mean, std = np.array(form.mean, np.float32), np.array(form.std, np.float32)
    pixels = (pixels / np.float32(255 / form.range) - mean) / std
    return pixels if form.channels_last else pixels.transpose(2, 0, 1)


def _too_large(place: str) -> BundleError:
    return BundleError(f"{place}: an image must have 1 to {MOST_PIXELS} pixels; shrink it first")


def labels_of(folder: Path, manifest: Manifest) -> Sequence[str]:
    if (name := form_of(manifest).labels) is None:
        return ()
    try:
        return json.loads((folder / name).read_bytes())
    except ValueError as error:
        raise BundleError(f"{folder / name}: it is damaged ({error}); copy the bundle again") from error


def scores_name(outputs: Sequence[str]) -> str:
    return "logits" if "logits" in outputs else outputs[0]


def best(form: Images, outputs: Mapping[str, np.ndarray], labels: Sequence[str], top: int) -> list[Guess]:
    scores = outputs[name := scores_name([*outputs])]
    if scores.ndim != 2 or scores.dtype.kind != "f":
        raise BundleError(
            f"`{name}` is {scores.dtype}{list(scores.shape)}, which is no score for each class;"
            " get the outputs with `infer --image`"
        )
    if np.isnan(scores).any() or not np.isfinite(scores[0].max()):
        raise not_finite(f"`{name}`")
    if labels and len(labels) != scores.shape[1]:
        raise BundleError(f"it has {len(labels)} labels for {scores.shape[1]} classes; copy the bundle again")
    row = scores[0].astype(np.float64)
    chances = _probabilities(form, row)
    order = np.argsort(-row, kind="stable")[: min(top, np.isfinite(row).sum())]  # -inf masks a class
    return [
        Guess(i, labels[i] if labels else None, float(row[i]), None if chances is None else float(chances[i]))
        for i in order.tolist()
    ]


def _probabilities(form: Images, scores: np.ndarray) -> np.ndarray | None:
    if form.probabilities == "sigmoid":
        return np.exp(-np.logaddexp(0, -scores))
    if form.probabilities == "none" or len(scores) == 1:
        return None
    ends_in_softmax = scores.min() >= 0 and abs(scores.sum() - 1) < 1e-3
    return scores if ends_in_softmax else (powers := np.exp(scores - scores.max())) / powers.sum()
