"""From texts, or pairs of them, to a text encoder's inputs."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import BundleError, require
from ..format.manifest import Manifest, TextEntry
from .tokenizer import checked

SEGMENTS = "token_type_ids"


def segments(form: TextEntry, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """The token_type_ids that the tokenizer gave with these `input_ids`: 1 in the second text of a pair."""
    ids = arrays["input_ids"]
    ends = ids == form.separator_id
    second = (np.cumsum(ends, -1) > ends) & (ids != form.pad_id) & (arrays.get("attention_mask", 1) != 0)
    return second.astype(arrays[SEGMENTS].dtype)


class Texts:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        if manifest.text is None:
            raise BundleError(
                "this bundle has no text encoder's tokenizer; compile the Hugging Face folder that holds one"
            )
        self._form = manifest.text
        self._whole = require("tokenizers").Tokenizer.from_file(str(folder / manifest.text.tokenizer))
        self._whole.no_truncation()
        self._whole.no_padding()
        self._inputs = {spec.name: spec for spec in manifest.inputs}
        length = self._inputs["input_ids"].shape[-1]
        self._shortest = length if isinstance(length, int) else manifest.axes[length].low

    def as_inputs(
        self, texts: str | Sequence[str], pairs: str | Sequence[str] | None, truncate: bool
    ) -> dict[str, np.ndarray]:
        """Padded to the longest. One text goes with each of several `pairs`, as a query does."""
        first, second = _listed(texts), None if pairs is None else _listed(pairs)
        first = [self._form.prefix + text for text in first] * (
            len(second) if second and not first[1:] else 1
        )
        if second and len(second) != len(first):
            raise BundleError(f"there are {len(first)} texts and {len(second)} pairs; give one for each")
        tokenizer = self._cutting if truncate else self._whole
        rows = tokenizer.encode_batch([*zip(first, second, strict=True)] if second else first)
        length = max(self._shortest, *map(len, rows))
        if length > max(self._form.longest, self._shortest):
            raise BundleError(
                f"text {[*map(len, rows)].index(length) + 1} has {length} tokens, and the model reads"
                f" {self._form.longest}; shorten it, or pass truncate=True"
            )
        if min(map(len, rows)) < length:
            self._pad(rows, length)
        found = {
            "input_ids": [row.ids for row in rows],
            "attention_mask": [row.attention_mask for row in rows],
            SEGMENTS: [row.type_ids if self._form.has_segments else [0] * length for row in rows],
        }
        return {
            name: np.array(found[name], spec.dtype) for name, spec in self._inputs.items() if name in found
        }

    def _pad(self, rows: Sequence[Any], length: int) -> None:
        if self._form.pad_id is None or "attention_mask" not in self._inputs:
            lacks = (
                "its tokenizer has no pad token" if self._form.pad_id is None else "it has no attention_mask"
            )
            raise BundleError(
                f"these texts need padding to {length} tokens, and {lacks}; give them one by one"
            )
        for row in rows:
            row.pad(length, direction="left" if self._form.pad_left else "right", pad_id=self._form.pad_id)

    @functools.cached_property
    def _cutting(self) -> Any:
        tokenizer = require("tokenizers").Tokenizer.from_str(self._whole.to_str())
        tokenizer.enable_truncation(self._form.longest)
        return tokenizer


def _listed(texts: object) -> list[str]:
    listed = [texts] if isinstance(texts, str) else texts
    if not isinstance(listed, list | tuple) or not listed or not all(isinstance(x, str) for x in listed):
        raise BundleError("give a text, or a list of one text or more")
    return [*map(checked, listed)]
