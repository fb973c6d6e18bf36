"""Sound to the log-mel features that a speech encoder takes."""

import os
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..errors import BundleError, require
from ..format.manifest import Audio

_SILENCE = 1e-10  # the least power
_DECADES = 8.0  # of power that are kept, below the loudest
_BLOCK = 2**16  # samples
_UNKNOWN_FRAMES = 2**63 - 1  # as libsndfile reports it
_RATES = range(1000, 768_001)


def read(path: str | os.PathLike[str], rate: int, most: int, truncate: bool = False) -> np.ndarray:
    """As `decode`, for a file on disk."""
    try:
        with Path(path).open("rb") as stream:
            return decode(path, stream, rate, most, truncate)
    except OSError as error:
        raise BundleError(f"{path}: {error.strerror or error}; check the path") from error


def decode(place: object, stream: BinaryIO, rate: int, most: int, truncate: bool = False) -> np.ndarray:
    """At most `most` samples of one channel, at `rate`. A longer one is refused before it is decoded."""
    soundfile = require("soundfile")
    try:
        with soundfile.SoundFile(stream) as sound:
            own = sound.samplerate
            if sound.frames == _UNKNOWN_FRAMES:
                raise BundleError(
                    f"{place}: its header gives no length, as when it was written to a pipe;"
                    " encode it again, to a file"
                )
            _check_length(place, 0 if truncate else sound.frames, own, rate, most)
            wanted = min(sound.frames, most * own // rate)
            # In blocks, since a small file can hold hundreds of channels.
            blocks = [
                sound.read(min(_BLOCK, wanted - start), dtype="float32", always_2d=True).mean(1)
                for start in range(0, max(wanted, 1), _BLOCK)
            ]
    except (soundfile.SoundFileError, ValueError) as error:
        cause = str(getattr(error, "error_string", error)).rstrip(".")
        raise BundleError(
            f"{place}: it cannot be read as sound ({cause}); give a WAV or FLAC file"
        ) from error
    return resampled(place, np.concatenate(blocks), own, rate, most)


def resampled(place: object, samples: np.ndarray, own: int, rate: int, most: int) -> np.ndarray:
    if samples.ndim != 1 or samples.dtype.kind != "f":
        raise BundleError(
            f"{place}: it is {samples.dtype}{list(samples.shape)}; give one channel of floats from -1 to 1"
        )
    _check_length(place, len(samples), own, rate, most)
    samples = samples.astype(np.float32)
    if own != rate:
        samples = require("soxr").resample(samples, own, rate)[:most]
    if not len(samples) or not np.isfinite(samples).all():
        raise BundleError(
            f"{place}: it holds {'NaN or infinity' if len(samples) else 'no sound'}; record it again"
        )
    return samples


def _check_length(place: object, count: int, own: int, rate: int, most: int) -> None:
    if not isinstance(own, int | np.integer) or own not in _RATES:
        raise BundleError(f"{place}: its rate is {own!r:.20} samples a second; convert it to {rate}")
    if count * rate > most * own:
        raise BundleError(
            f"{place}: it lasts {count / own:.2f} s, and the model hears {most / rate:g} s at once;"
            " cut it into pieces at its pauses"
        )


def features(samples: np.ndarray, audio: Audio, filters: np.ndarray) -> np.ndarray:
    """[1, bands, frames], after padding with silence. `filters` is [frequencies, bands]."""
    padded = np.pad(np.pad(samples, (0, audio.samples - len(samples))), audio.window // 2, mode="reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, audio.window)[:: audio.hop][:-1]
    spectrum = np.fft.rfft(frames * np.hanning(audio.window + 1)[:-1])
    power = np.square(spectrum.real) + np.square(spectrum.imag)
    # Not a matrix product: the threads of numpy's BLAS would spin on the cores that the encoder needs next.
    levels = np.log10(np.maximum(np.einsum("fb,tf->bt", filters, power), _SILENCE))
    return ((np.maximum(levels, levels.max() - _DECADES) + 4) / 4).astype(np.float32, order="C")[None]
