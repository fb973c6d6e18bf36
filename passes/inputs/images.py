"""What lets a bundle take image files: its model's preprocessing, and its labels."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from qplan.data.inputs import Axis, Input
from qplan.data.labels import read_labels
from qplan.data.preprocessing import FILTERS, Preprocessing, parse_preprocessing
from qplan.data.request import Options
from qplan.errors import QplanError, first_line
from qplan.passes.inputs.samples import spread
from qplan.passes.model import Model, is_pretrained_model
from qplan.passes.program import Program, shape
from qplan.runtime.errors import BundleError
from qplan.runtime.format import manifest
from qplan.runtime.inputs import images
from qplan.runtime.inputs.image_files import files_in

REQUIREMENT = "pillow>=13"
_LABELS = "labels.json"
_TRIAL_SIZES = ((301, 452), (437, 290), (75, 75))  # with margins that are odd, even and none


@dataclass(frozen=True)
class ImageInput:
    form: manifest.Images
    labels: Sequence[str]

    def saved(self, folder: Path) -> manifest.Images:
        if self.labels:
            (folder / _LABELS).write_text(json.dumps(self.labels, indent=0) + "\n", encoding="utf-8")
        return self.form

    def samples_in(self, folder: Path, takes: manifest.Manifest, most: int) -> list[dict[str, np.ndarray]]:
        """Images from all over the folder, whose subfolders are often its classes."""
        takes = dataclasses.replace(takes, images=self.form)
        try:
            return [images.as_input(takes, file) for file in spread(files_in([folder]), most)]
        except BundleError as error:
            raise QplanError(str(error)) from error


@dataclass(frozen=True)
class TimmTransforms:
    """timm's own transforms for evaluation, and how qplan reads their settings."""

    apply: Any
    reading: Preprocessing

    @staticmethod
    def of(config: Any) -> "TimmTransforms":
        import timm.data

        data = timm.data.resolve_data_config(pretrained_cfg=config.pretrained_cfg)
        size = tuple(data["input_size"][1:])
        scaled = tuple(math.floor(side / data["crop_pct"]) for side in size)
        resize = scaled if data["crop_mode"] == "squash" else scaled[:1]
        mean, std = tuple(data["mean"]), tuple(data["std"])
        reading = Preprocessing(resize, size, data["interpolation"], range=1.0, mean=mean, std=std)
        return TimmTransforms(timm.data.create_transform(**data), reading)


def image_input(
    model: Model, program: Program, options: Options, read_processor: Callable[[], Any]
) -> tuple[ImageInput | None, tuple[str, ...]]:
    """How the bundle takes images, by --preprocess or else by the model's own processor; and notes."""
    if options.preprocess is None:
        form, notes = _from_processor(model, program, read_processor)
    else:
        form, notes = _fitted(parse_preprocessing(options.preprocess), model, program), ()
    if form is None:
        refuse(model.place, options)
        return None, notes
    labels = _labels(model, program, options.labels)
    form = dataclasses.replace(form, labels=_LABELS if labels else None, probabilities=_probabilities(model))
    return ImageInput(form, labels), notes


def refuse(place: str, options: Options) -> None:
    """Raises if the options are for images, of a model that takes none."""
    if options.preprocess is not None:
        raise _takes_no_images(place)
    if options.labels is not None:
        raise QplanError(f"{options.labels}: labels are for a bundle that takes images; add --preprocess")


def _takes_no_images(place: str) -> QplanError:
    return QplanError(
        "--preprocess: it is for a model whose one input is a batch of images,"
        f" like x=float32[1,3,224,224], and {place} is not one; drop it"
    )


def _fitted(steps: Preprocessing, model: Model, program: Program) -> manifest.Images:
    spec, *others = program.inputs
    if others or len(spec.shape) != 4 or spec.dtype not in ("float32", "uint8"):
        raise _takes_no_images(model.place)
    last = spec.shape[1] not in (1, 3)
    count, sides = (spec.shape[3], spec.shape[1:3]) if last else (spec.shape[1], spec.shape[2:])
    if count not in (1, 3) or not all(map(_allows, sides, steps.size)):
        raise QplanError(
            f"--preprocess: it gives images of {steps.size[0]}x{steps.size[1]} with 1 or 3 channels, and the"
            f" model takes {spec}; correct one of them"
        )
    if count == 1 and (steps.mean[1:] or steps.std[1:] or steps.channels != "rgb"):
        raise QplanError(f"--preprocess: {spec} has one channel; give one mean and one std, and no channels")
    return manifest.Images(
        resize=[*steps.resize],
        filter=steps.filter,
        size=[*steps.size],
        odd_margin=steps.odd_margin,
        channels="gray" if count == 1 else steps.channels,
        channels_last=last,
        range=_range(steps, spec),
        mean=[*steps.mean],
        std=[*steps.std],
        # transformers' pipelines turn a photograph upright, and torchvision's ImageFolder does not.
        exif=is_pretrained_model(model.module) if steps.exif is None else steps.exif,
    )


def _allows(dim: int | Axis, size: int) -> bool:
    return size in dim.sizes if isinstance(dim, Axis) else dim == size


def _range(steps: Preprocessing, spec: Input) -> float:
    if spec.dtype == "uint8":
        if (steps.range or 255, {*steps.mean}, {*steps.std}) != (255, {0}, {1}):
            raise QplanError(f"--preprocess: {spec} takes the pixels as they are; drop range, mean and std")
        return 255.0
    if steps.range is None and max(steps.mean + steps.std) > 1:
        raise QplanError(
            "--preprocess: pixels run from 0 to 1, and a mean or std is above that; add range=255,"
            " or range=1 if you mean it"
        )
    return steps.range or 1.0


def _from_processor(
    model: Model, program: Program, read_processor: Callable[[], Any]
) -> tuple[manifest.Images | None, tuple[str, ...]]:
    """The first reading of the processor's settings that gives its pixels. Their meaning varies by class."""
    if [spec.name for spec in program.inputs] != ["pixel_values"]:
        return None, ()
    cause = "it does more than resize, crop and normalise to this input"
    try:
        if (processor := read_processor()) is None:
            return None, ()
        for steps in _readings(processor):
            if (form := _matching(steps, processor, model, program)) is not None:
                return form, ()
    except Exception as error:  # a processor may need any library, and have any settings
        cause = first_line(error)
    note = f"its image processor is not in the bundle ({cause}); to take image files, add --preprocess"
    return None, (note,)


def _readings(processor: Any) -> Iterator[Preprocessing]:
    if isinstance(processor, TimmTransforms):
        yield processor.reading
        return
    size, crop = processor.size, processor.crop_size if processor.do_center_crop else None
    shorter = size.shortest_edge
    resize = (shorter,) if shorter else (size.height, size.width)
    cropped = (crop.height, crop.width) if crop else (resize * 2)[:2]
    resizes = [resize, cropped]
    if shorter and (share := getattr(processor, "crop_pct", None)):
        resizes.append((int(shorter / share),))
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    for each in resizes:
        yield Preprocessing(
            resize=each,
            size=cropped,
            filter=FILTERS[processor.resample],
            range=round(255 * processor.rescale_factor, 6) if processor.do_rescale else 255.0,
            mean=tuple(map(float, np.atleast_1d(mean))),
            std=tuple(map(float, np.atleast_1d(std))),
            odd_margin="floor",
        )


def _matching(steps: Preprocessing, processor: Any, model: Model, program: Program) -> manifest.Images | None:
    from PIL import Image

    try:
        form = _fitted(steps, model, program)
    except QplanError:
        return None
    random = np.random.default_rng(0)
    for size in _TRIAL_SIZES:
        image = Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8))
        image = image.convert("L") if form.channels == "gray" else image
        ours = images.prepared(form, image)
        if isinstance(processor, TimmTransforms):
            theirs = np.asarray(processor.apply(image))
        else:
            (theirs,) = processor(image, return_tensors="np")["pixel_values"]
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=1e-5, atol=1e-5):
            return None
    return form


def _probabilities(model: Model) -> Literal["softmax", "sigmoid", "none"]:
    """How scores become probabilities, as transformers' pipeline reads a classifier's config."""
    if not is_pretrained_model(model.module):
        return "softmax"
    config = model.module.config
    if config.problem_type == "regression":
        return "none"
    return (
        "sigmoid"
        if config.problem_type == "multi_label_classification" or config.num_labels == 1
        else "softmax"
    )


def _labels(model: Model, program: Program, file: Path | None) -> list[str]:
    name = images.scores_name(program.output_names)
    sizes = shape(program.outputs[program.output_names.index(name)])
    classes = sizes[1] if len(sizes) == 2 else None
    if file is None:
        known = model.module.config.id2label if is_pretrained_model(model.module) and name == "logits" else {}
        return [str(known[index]) for index in sorted(known)] if len(known) == classes else []
    labels = read_labels(file)
    if len(labels) != classes:
        raise QplanError(
            f"{file}: it has {len(labels)} labels, and the model's `{name}` is {list(sizes)};"
            " give one for each class, in the order of training"
        )
    return labels
