"""A decoder that also reads images: from a prompt and its pictures to tokens that carry their tiles."""

import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..engines.base import Arrays
from ..errors import BundleError
from ..executor.base import Executor
from ..format.manifest import Manifest
from ..format.vision import FEATURES
from ..inputs import pictures, tiles
from ..inputs.pictures import Picture
from ..integrity.files import Files
from .causal_lm import CausalLMRunner, ModelPrompt, Prompt

KNOWN_TILE = "tile"  # among the known inputs
_SOURCES = ("image", "path")  # the keys under which a message's part may hold its image


class _Sample(NamedTuple):
    ids: list[int]
    image: Any


class VisionLMRunner(CausalLMRunner):
    def __init__(self, manifest: Manifest, files: Files) -> None:
        super().__init__(manifest, files)
        assert manifest.vision
        self.vision = manifest.vision
        self._decoding = threading.Lock()  # a small file may unpack to hundreds of megabytes

    def read_pictures(self, images: Sequence[Any]) -> list[Picture]:
        with self._decoding:
            return pictures.read_pictures(self.vision, images, self.decoder.max_context)

    def with_pictures(self, ids: list[int], read: Sequence[Picture]) -> ModelPrompt:
        """For ids in which the pictures are spelt out."""
        pixels = [tile for picture in read for tile in picture.tiles]
        return ModelPrompt(ids, images=pictures.image_tokens(self.vision, ids, pixels))

    def sample_prompts(self, count: int, tokens: int | None) -> tuple[list[Any], int]:
        """At the planned length, each begins with the planned image."""
        prompts, tokens = super().sample_prompts(count, tokens)
        if tokens != self.decoder.prompt_tokens:
            return prompts, tokens
        own, size = self.vision.token_id, self.vision.planned_size
        shown = tiles.grid_of(self.vision, *size).tokens
        texts = ([token - 1 if token == own else token for token in ids[shown:]] for ids in prompts)
        images = (pictures.made_up(size[0], size[1], seed) for seed in range(len(prompts)))
        return [_Sample([own] * shown + x, image) for x, image in zip(texts, images, strict=True)], tokens

    def run_known_input(self, executor: Executor, inputs: Arrays) -> Arrays:
        features = executor.forward(tiles.tower_inputs(self.vision, inputs[KNOWN_TILE]))[FEATURES].copy()
        return super().run_known_input(executor, inputs) | {FEATURES: features}

    def _prompt_with(self, prompt: Prompt, images: Sequence[Any]) -> ModelPrompt:
        if isinstance(prompt, _Sample):
            return self.with_pictures(prompt.ids, self.read_pictures([prompt.image]))
        if isinstance(prompt, Sequence) and len(prompt) and isinstance(prompt[0], Mapping):
            return self._chat(prompt, images)
        if not images:
            return self._model_prompt(prompt)
        if not isinstance(prompt, str):
            return self.with_pictures(self.encode(prompt), self.read_pictures(images))
        tokenizer, mark = self._need_tokenizer("text"), self.vision.placeholder
        if mark not in prompt and tokenizer.chat_template:
            return self._chat([{"role": "user", "content": prompt}], images)
        text, read = prompt if mark in prompt else mark * len(images) + prompt, self.read_pictures(images)
        return self.with_pictures(tokenizer.encode(pictures.spelt_out(self.vision, read, text)), read)

    def _chat(self, messages: Sequence[Any], images: Sequence[Any]) -> ModelPrompt:
        messages, images = _with_image_parts(messages, images)
        if not images:
            return self._model_prompt(messages)
        read = self.read_pictures(images)
        spell = functools.partial(pictures.spelt_out, self.vision, read)
        return self.with_pictures(self._need_tokenizer("chat").encode_chat(messages, spell), read)


def _with_image_parts(messages: Sequence[Any], images: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The messages with a bare part for each image, and the images in their order.

    A part holds its image, or takes the next of `images`. With no such parts, they open the last user turn.
    """
    bare, found, given = [], list[Any](), list(images)
    for message in messages:
        if isinstance(message, Mapping) and isinstance(parts := message.get("content"), list | tuple):
            message = {**message, "content": [_bare(part, found, given) for part in parts]}
        bare.append(message)
    if not given:
        return bare, found
    turns = [i for i, each in enumerate(bare) if isinstance(each, Mapping) and each.get("role") == "user"]
    if found or not turns:
        raise BundleError(f"the chat has no place for {len(given)} of the images; give each an image part")
    content = bare[turns[-1]].get("content") or []
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    bare[turns[-1]] = {**bare[turns[-1]], "content": [{"type": "image"} for _ in given] + parts}
    return bare, given


def _bare(part: Any, found: list[Any], given: list[Any]) -> Any:
    """Moves the part's image, or the first of those `given`, to those `found`."""
    if not isinstance(part, Mapping) or part.get("type", "text") == "text":
        return part
    if part["type"] != "image" or "url" in part:
        raise BundleError(
            'a part of a message is text, or {"type": "image", "image": ...} with a path, a file\'s bytes or'
            " a PIL.Image; qplan fetches no URL"
        )
    own = [part[key] for key in _SOURCES if part.get(key) is not None]
    if not (own or given):
        raise BundleError("the chat has more image parts than images; give each part its `image`")
    found.append(own[0] if own else given.pop(0))
    return {"type": "image"}
