"""Reads a decoder that also takes images as a `VisionLM`, or refuses it with the module and the feature."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensorMode

from qplan.errors import QplanError, first_line, raise_if_exhausted
from qplan.passes.lazy import hollowed
from qplan.passes.load import processors, towers
from qplan.passes.load.files import find_file
from qplan.passes.tasks import CausalLM, VisionLM
from qplan.passes.vision import decoder, processor, tower
from qplan.passes.vision.refusal import TEXT_ONLY, refusal
from qplan.runtime.format.manifest import DecoderEntry
from qplan.runtime.format.vision import VisionEntry
from qplan.runtime.inputs.tokenizer import Tokenizer

_PARTS = ["image_processor", "tokenizer"]


class Processors(NamedTuple):
    images: Any
    whole: Any  # None without a tokenizer
    preparation: dict[str, Any]


def read_processors(config: Any, kind: Any, source: str, place: str, trust: bool) -> Processors:
    """It needs no weights, so it refuses a model before they are downloaded."""
    import transformers

    sign = towers.found_in(config, kind)
    if not hasattr(kind, "get_image_features") or type(config) not in transformers.PROCESSOR_MAPPING:
        raise QplanError(
            f"{place}: it reads images or sound too ({sign}), and {kind.__name__} has no tower for images"
            f" that qplan can call; {TEXT_ONLY}"
        )
    with _refusing(place, "its processor cannot be run"):
        if (images := processors.image_processor(config, source, trust)) is None:
            raise QplanError(
                f"{place}: it reads images or sound too ({sign}), and has no {processors.IMAGE_FILES[0]} to"
                f" say how; save its processor beside it, or {TEXT_ONLY}"
            )
        preparation, whole = processor.preparation(images, place), None
        if any(find_file(source, name) for name in processors.TOKENIZER_FILES):
            # Its part for video would need torchvision.
            own = transformers.PROCESSOR_MAPPING[type(config)]
            without_video = type(own.__name__, (own,), {"get_attributes": classmethod(lambda _: _PARTS)})
            whole = without_video.from_pretrained(source, backend="pil", trust_remote_code=trust)  # type: ignore[attr-defined]
    if sound := towers.sound_in(config):
        raise QplanError(f"{place}: it reads sound too (`{sound}`), which a bundle would not; {TEXT_ONLY}")
    return Processors(images, whole, preparation)


def with_tower(text: CausalLM, found: Processors, checked: bool) -> VisionLM:
    """`checked`: the runner is held to the processor, which a plan alone does not need."""
    model, place = text.module, text.place
    if not 0 <= (token_id := getattr(model.config, "image_token_id", -1)) < text.vocabulary:
        raise refusal(place, "its config's image_token_id is no token of its vocabulary")
    tokens, width = _features_shape(model, found.preparation["tiling"], place)
    with _refusing(place, f"{type(model).__name__} takes an image's tokens in a way of its own"):
        vision = VisionEntry(
            **found.preparation,
            token_id=token_id,
            tile_tokens=tokens,
            width=width,
            bidirectional=decoder.is_bidirectional(model, place),
            multimodal_rope=decoder.has_multimodal_rope(model),
        )
    with _refusing(place, "its processor cannot be run"):
        if checked:
            processor.check_pixels(vision, found.images, place)
        if checked and found.whole and text.tokenizer_json:
            vision, text = (
                processor.with_spelling(vision, found.whole, place),
                _as_processor(text, found.whole),
            )
            if text.chat_template:
                processor.check_chat(vision, found.whole, _runners_tokenizer(text).encode_chat, place)
    fields = {field.name: getattr(text, field.name) for field in dataclasses.fields(text)}
    fields["towers"] = None
    return VisionLM(**fields, vision=vision, image_processor=found.images, whole_processor=found.whole)


def _features_shape(model: Any, tiling: processor.Tiling, place: str) -> tuple[int, ...]:
    """Of the tower's result for its least input. No weight is read."""
    name = type(model.get_encoder("image")).__name__
    with _refusing(place, f"{name} cannot be run on one tile"):
        module = tower.tower_of(model, tiling)
        with hollowed(module), torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True):
            specs = tower.inputs_of(tiling)
            return module(*(torch.empty(x.shape_at({}), dtype=getattr(torch, x.dtype)) for x in specs)).shape


def _as_processor(text: CausalLM, whole: Any) -> CausalLM:
    """With the processor's own template, and the tokens that it adds."""
    tokenizer, template = whole.tokenizer, processors.one_template(whole.chat_template)
    if template and (first := tokenizer.bos_token) and tokenizer.encode("")[:1] == [tokenizer.bos_token_id]:
        # Unlike a tokenizer, a processor begins a chat with that token even if its template does not.
        chat = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
        template = (
            template if whole.apply_chat_template(chat).startswith(first) else "{{ bos_token }}" + template
        )
    whole.chat_template = whole.chat_template or text.chat_template
    return dataclasses.replace(
        text,
        tokenizer_json=tokenizer.backend_tokenizer.to_str(),
        chat_template=template or text.chat_template,
    )


def _runners_tokenizer(text: CausalLM) -> Tokenizer:
    files = {"tokenizer.json": text.tokenizer_json, "template": text.chat_template}
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_text(content or "", encoding="utf-8")
        tokenizer, template = files
        entry = DecoderEntry(text.vocabulary, 1, 1, 1, 1, (), tokenizer, template, text.special_tokens)
        return Tokenizer(Path(folder), entry)


@contextlib.contextmanager
def _refusing(place: str, cause: str) -> Iterator[None]:
    try:
        yield
    except QplanError:
        raise
    except Exception as error:  # the model's code may raise anything
        raise_if_exhausted(error, place)
        raise refusal(place, f"{cause} ({first_line(error)})") from error
