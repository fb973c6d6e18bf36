"""Finds the parts of a model that read images or sound, which a bundle of its text alone would leave out."""

import inspect
import re
from typing import Any

from qplan.errors import QplanError
from qplan.passes.vision.refusal import TEXT_ONLY

CURE = TEXT_ONLY
_MEDIA = "vision|visual|image|img|video|audio|speech"
_SETTING = re.compile(rf"({_MEDIA})(_[a-z]+)?_(config|processor)|(mm_)?({_MEDIA})_tower|visual")
_PARAMETER = re.compile(r"pixel_values\w*|images|image_patches|input_(features|values)|audio_(input_)?\w*s")
_WEIGHT = re.compile(rf"(.*\.)?((embed_)?({_MEDIA})(_\w+)?|(multi_modal|mm)_projector|connector)\..*")


def found_in(config: Any, kind: Any) -> str | None:
    """What shows that a model of this config and class reads more than text."""
    if setting := _setting(config):
        return f"its config has `{setting}`"
    parameters = inspect.signature(kind.forward).parameters if hasattr(kind, "forward") else ()
    name = next(filter(_PARAMETER.fullmatch, parameters), None)
    return name and f"its forward takes `{name}`"


def sound_in(config: Any) -> str | None:
    """The setting which shows that a model reads sound."""
    return next((key for key in ("audio_config", "speech_config") if getattr(config, key, None)), None)


def is_tower_weight(name: str) -> bool:
    return bool(_WEIGHT.fullmatch(name))


def left_out(sign: str | None, place: str, text_only: bool, generates: bool) -> tuple[str, ...]:
    """For a model that is about to be given token ids alone: a refusal, or with `text_only` a note."""
    if sign is None:
        return ()
    if not text_only:
        whole = "" if generates else "give --input for each of its inputs, or "
        raise QplanError(
            f"{place}: it reads images or sound too ({sign}), and its bundle would take only text;"
            f" {whole}{CURE}"
        )
    return ("only its text part is compiled (--text-only), so the bundle takes no images or sound",)


def _setting(config: Any) -> str | None:
    for key, item in vars(config).items():
        if item is not None and _SETTING.fullmatch(key):
            return key
        if (
            key in getattr(config, "sub_configs", ())
            and hasattr(item, "to_dict")
            and (inner := _setting(item))
        ):
            return inner
    return None
