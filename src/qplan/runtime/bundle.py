"""A bundle's Python interface."""

import functools
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from . import generation, inputs
from .errors import BundleError
from .generation import Completion, Generation
from .manifest import Decoder, check_files, read_manifest
from .pipeline import Pipeline
from .sampling import Sampling
from .text import Message, StopStrings, Tokenizer

Prompt = str | Sequence[int] | Sequence[Message]
T = TypeVar("T")


class Bundle:
    """Serves one request at a time.

    `pipeline` holds `slots` sequences, for callers that step them themselves.
    """

    def __init__(self, folder: str | os.PathLike[str], slots: int = 1) -> None:
        self.folder, self._slots = Path(folder), slots
        self.manifest = read_manifest(self.folder)
        check_files(self.folder, self.manifest, hashes=False)
        self._current: Any = None

    @functools.cached_property
    def pipeline(self) -> Pipeline:
        """Loaded on first use, so that a bad request is refused at once."""
        return Pipeline(self.folder, self.manifest, self._slots)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer(self.folder, self.decoder) if self.decoder.tokenizer else None

    @property
    def decoder(self) -> Decoder:
        if self.manifest.decoder is None:
            raise BundleError("this model does not generate text; use `infer`")
        return self.manifest.decoder

    def infer(self, arrays: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, np.ndarray]:
        """The model's outputs, in their order. A decoder takes `input_ids` and gives every token's logits."""
        given = {**(arrays or {}), **named}
        if self.manifest.decoder is None:
            conformed = inputs.conform(self.manifest, given)
            return self.pipeline.forward(conformed)
        ids = np.asarray(given.pop("input_ids", ()))
        if (
            not np.all(given.pop("attention_mask", 1))
            or given
            or ids.ndim != 2
            or not ids.size
            or ids.dtype.kind not in "iu"
        ):
            raise BundleError(
                "this model takes input_ids=int64[batch,tokens], without padding, and nothing else"
            )
        self._current = None
        return {
            "logits": np.stack(
                [generation.prefill(self.pipeline, self.decoder, row, True) for row in ids.tolist()]
            )
        }

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """Takes what `stream` takes, and waits for the end."""
        return self.stream(prompt, **options).result()

    def stream(
        self,
        prompt: Prompt,
        *,
        max_new_tokens: int | None = None,
        sampling: Sampling | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        keep_logits: bool = False,
    ) -> Generation:
        """`prompt` is text, token ids, or chat messages such as `[{"role": "user", "content": "Hi"}]`."""
        decoder, ids = self.decoder, self.encode(prompt)
        generation.check_prompt(decoder, ids)
        count = decoder.new_tokens if max_new_tokens is None else max_new_tokens
        if count < 1:
            raise BundleError(f"max_new_tokens is {count}; it must be 1 or more")
        stops = StopStrings([stop] if isinstance(stop, str) else stop)
        if stop:
            self._need_tokenizer("stop strings")
        source = self._exclusive(generation.tokens(self.pipeline, decoder, ids, sampling or Sampling()))
        eos_ids = () if ignore_eos else decoder.eos_ids
        return Generation(source, count, eos_ids, self.tokenizer, stops, self.pipeline.devices, keep_logits)

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return self._need_tokenizer("text").encode(prompt)
        items: list[Any] = list(prompt)
        if items and isinstance(items[0], Mapping):
            return self._need_tokenizer("chat").encode_chat(items)
        try:
            return [operator.index(item) for item in items]
        except TypeError as error:
            raise BundleError(
                "a prompt is text, a flat list of token ids, or a list of chat messages"
            ) from error

    def _need_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise BundleError(
                f"the model came without a tokenizer, so it cannot take {purpose}; use token ids (--ids)"
            )
        return self.tokenizer

    def _exclusive(self, source: Iterator[T]) -> Iterator[T]:
        """Requests share one cache, so a stream that a later request has overtaken must not go on."""
        self._current = source
        for item in source:
            yield item
            if self._current is not source:
                raise BundleError(
                    "a later request has taken over this stream's cache; finish each stream before the next"
                )
