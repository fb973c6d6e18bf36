"""The runner's sound against transformers' feature extractor."""

import numpy as np
import pytest
import soundfile
import transformers
from encoder_decoders import RATE, sound

from qplan.runtime import BundleError
from qplan.runtime.format.manifest import Audio
from qplan.runtime.inputs import audio


@pytest.mark.parametrize(("bands", "seconds"), [(80, 0.001), (80, 30), (128, 2.345)])
def test_features_are_the_extractors(bands, seconds):
    extractor, samples = transformers.WhisperFeatureExtractor(feature_size=bands), sound(seconds)
    expected = extractor(samples, sampling_rate=RATE, return_tensors="np").input_features
    found = audio.features(samples, Audio(RATE, 30 * RATE, 400, 160, ""), extractor.mel_filters)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels"),
    [("a.wav", "PCM_16", RATE, 1), ("b.WAV", "FLOAT", 44100, 2), ("c.flac", "PCM_24", 48000, 1)],
)
def test_files_are_mixed_down_and_resampled(name, subtype, rate, channels, tmp_path):
    tracks = sound(1, rate=rate)[:, None] * (np.array([1.5, 0.5]) if channels == 2 else 1)
    soundfile.write(tmp_path / name, tracks, rate, subtype)
    np.testing.assert_allclose(audio.read(tmp_path / name, RATE, RATE), sound(1), atol=1e-3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "cannot be read as sound"),
        (b"RIFF\xff\xff\xff\xffWAVEfmt ", "cannot be read as sound"),
        (np.zeros(0), "holds no sound"),
        (np.full(9, np.nan), "holds NaN"),
        (np.zeros(2 * RATE), "lasts 2.00 s, and the model hears 1 s at once"),
    ],
)
def test_a_bad_file_is_refused(content, message, tmp_path):
    path = tmp_path / "speech.wav"
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content is not None:
        soundfile.write(path, content, RATE, "FLOAT")
    with pytest.raises(BundleError, match=message):
        audio.read(path, RATE, RATE)


def test_a_flac_of_unknown_length_is_refused_for_that(tmp_path):
    soundfile.write(path := tmp_path / "piped.flac", sound(1), RATE)
    content = bytearray(path.read_bytes())
    content[22:26] = bytes(4)  # STREAMINFO's count of samples
    path.write_bytes(content)
    with pytest.raises(BundleError, match="its header gives no length"):
        audio.read(path, RATE, RATE)


def test_a_sound_of_which_resampling_leaves_nothing_is_refused():
    with pytest.raises(BundleError, match="holds no sound"):
        audio.resampled("it", np.ones(1, np.float32), 48000, RATE, RATE)
