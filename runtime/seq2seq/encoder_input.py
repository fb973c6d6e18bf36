"""A request's source: checking it, and putting it into a slot."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import BundleError
from ..executor.base import Executor
from ..executor.pipeline import check_ids
from ..format.manifest import Manifest
from ..inputs import audio, feeds
from ..inputs.feeds import Speech
from .decoder_prompt import DETECTED, opening


@dataclass(frozen=True, eq=False)
class EncoderInput:
    array: np.ndarray
    opening: list[int]
    languages: Sequence[int]  # their tokens, if the second of the opening is to be detected

    @staticmethod
    def of(
        manifest: Manifest, prompt: Any, encode: Callable[[Any], list[int]], filters: Callable[[], np.ndarray]
    ) -> EncoderInput:
        """`encode` turns a prompt of text into token ids, and `filters` gives the mel filters for sound."""
        assert manifest.encoder
        (spec,), speech = manifest.inputs, prompt if isinstance(prompt, Speech) else None
        ids = opening(manifest.encoder, *((speech.language, speech.task) if speech else ()))
        given = speech.sound if speech else prompt
        if isinstance(given, Mapping):
            array = feeds.conform(manifest, given)[spec.name]
            if not np.isfinite(array).all():
                raise BundleError(f"the input `{spec.name}` holds NaN or infinity; check how it was made")
        elif speech:
            array = feeds.conform(manifest, {spec.name: _features(manifest, speech, filters)})[spec.name]
        elif reads_text(manifest):
            array = _token_ids(manifest, encode(prompt))
        else:
            raise BundleError(f"this model's encoder takes no text; {_how_to_prompt(manifest)}")
        languages = sorted({*manifest.encoder.languages.values()}) if DETECTED in ids else []
        return EncoderInput(array, [languages[0] if token == DETECTED else token for token in ids], languages)

    def load(self, pipeline: Executor, slot: int) -> int:
        """Returns how many tokens of the opening are in the slot. Detecting its language changes that."""
        pipeline.encode(slot, self.array)
        if not self.languages:
            return 0
        check_ids(self.languages, pipeline.vocabulary)
        logits = pipeline.prefill(slot, self.opening[:1])[0]
        self.opening[1] = self.languages[logits[self.languages].argmax()]
        return 1


def reads_text(manifest: Manifest) -> bool:
    return manifest.inputs[0].dtype == "int64"


def _how_to_prompt(manifest: Manifest) -> str:
    assert manifest.encoder
    if reads_text(manifest):
        return "give --prompt or --ids"
    return (
        "give --audio FILE.wav"
        if manifest.encoder.audio
        else f"give --input an .npz of {manifest.inputs[0].name}"
    )


def _token_ids(manifest: Manifest, ids: list[int]) -> np.ndarray:
    (spec,) = manifest.inputs
    if not ids:
        raise BundleError("the prompt is empty; give at least one token")
    if len(ids) > (longest := manifest.axes[str(spec.shape[1])].high):
        raise BundleError(
            f"the prompt has {len(ids)} tokens, and this bundle's encoder reads {longest};"
            " shorten it, or compile with a larger workload.max_context"
        )
    check_ids(ids, spec.limit or 2**31)
    return np.array([ids], np.int64)


def _features(manifest: Manifest, speech: Speech, filters: Callable[[], np.ndarray]) -> np.ndarray:
    assert manifest.encoder
    if (form := manifest.encoder.audio) is None:
        raise BundleError(f"this bundle cannot turn sound into its model's input; {_how_to_prompt(manifest)}")
    if isinstance(speech.sound, str | os.PathLike):
        samples = audio.read(speech.sound, form.rate, form.samples)
    else:
        own = form.rate if speech.rate is None else speech.rate
        samples = audio.resampled("the sound", np.asarray(speech.sound), own, form.rate, form.samples)
    return audio.features(samples, form, filters())
