"""What an encoder-decoder adds to its bundle: a phase, its answers' opening, and perhaps a way to hear."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from qplan.errors import QplanError
from qplan.passes.model import Model
from qplan.passes.quiet import quiet
from qplan.runtime.errors import BundleError
from qplan.runtime.executor.base import DECODE, ENCODE, PREFILL
from qplan.runtime.format import manifest
from qplan.runtime.inputs import audio
from qplan.runtime.seq2seq.decoder_prompt import DETECTED, opening

AUDIO_REQUIREMENTS = ("soundfile>=0.14", "soxr>=1.2")
_FILTERS = "mel_filters.npy"
_FEATURE_TOLERANCE = 1e-3  # features span about -1 to 1, and the extractor computes them in float32


def decoder_prompt_passes(model: Model) -> tuple[int, ...]:
    """The tokens in each. The language is detected from the first token alone."""
    assert model.encoder
    try:
        ids = opening(manifest.EncoderEntry(**model.encoder.opening))
    except BundleError as error:
        raise QplanError(
            f"{model.place}: {str(error).partition(';')[0]}; correct its generation config"
        ) from error
    return (1, len(ids) - 1) if DETECTED in ids else (len(ids),)


def hearing(model: Model) -> tuple[manifest.Audio, np.ndarray] | None:
    """The runner's features and their filters, if on a test signal they match the model's extractor."""
    extractor = model.encoder.extractor if model.encoder else None
    sizes: list[Any] = [
        getattr(extractor, key, None) for key in ("sampling_rate", "n_samples", "n_fft", "hop_length")
    ]
    if extractor is None or not all(sizes) or not hasattr(extractor, "mel_filters"):
        return None
    rate, samples, window, hop = sizes
    form, filters = manifest.Audio(rate, samples, window, hop, _FILTERS), np.asarray(extractor.mel_filters)
    count = form.samples * 3 // 4
    signal = (np.random.default_rng(0).standard_normal(count) * np.geomspace(0.3, 1e-6, count)).astype("f")
    with quiet():
        expected = extractor(signal, sampling_rate=form.rate, return_tensors="np")["input_features"]
    if filters.shape[0] != form.window // 2 + 1:
        return None
    found = audio.features(signal, form, filters)
    same = found.shape == expected.shape == model.inputs[0].shape
    return (form, filters) if same and np.abs(found - expected).max() < _FEATURE_TOLERANCE else None


def notes(model: Model) -> list[str]:
    if model.encoder is None or model.encoder.reads_text or hearing(model):
        return []
    return [
        f"the runner cannot prepare {model.inputs[0].name} for this model; give `generate` --input FILE.npz"
    ]


def described(model: Model, contents: manifest.Manifest, folder: Path) -> manifest.Manifest:
    """The plan's prefill is the phase `encode`, and then the decoder's stages."""
    assert model.encoder
    form = None
    if heard := hearing(model):
        form, filters = heard
        np.save(folder / form.filters, filters)
    decode = contents.phases[DECODE]
    encode = [name for name in contents.phases[PREFILL] if name not in decode]
    return dataclasses.replace(
        contents,
        phases={ENCODE: encode, PREFILL: decode, DECODE: decode},
        encoder=manifest.EncoderEntry(**model.encoder.opening, audio=form),
    )
