"""`run.py` on an encoder-decoder's bundle."""

import json
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from encoder_decoders import RATE, VOCABULARY, extractor, sound
from harness import qplan

from qplan.runtime import Bundle, Speech
from qplan.runtime.cli import main


@pytest.fixture
def run(pair_bundle, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("a.wav", sound(0.8), RATE, "FLOAT")
    np.savez("a.npz", **extractor()(sound(0.8), sampling_rate=RATE))

    def run(name, *arguments):
        folder = pair_bundle(name)
        capsys.readouterr()
        return main(folder, arguments), *capsys.readouterr()

    return run


def test_a_file_is_transcribed_with_no_torch(run, pair_bundle):
    folder, options = pair_bundle("whisper"), ["--language", "de", "--json"]
    command = [
        sys.executable,
        "-X",
        "importtime",
        folder / "run.py",
        "generate",
        "--audio",
        "a.wav",
        *options,
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert "onnxruntime" in imported
    assert not imported & {"torch", "transformers", "qplan"}
    assert "soundfile" in (folder / "requirements.txt").read_text()
    expected = Bundle(folder).generate(Speech(sound(0.8), "de")).ids
    assert json.loads(result.stdout)["ids"] == expected
    assert json.loads(run("whisper", "generate", "--input", "a.npz", *options)[1])["ids"] == expected


@pytest.mark.parametrize(("name", "tokens"), [("t5", 128), ("whisper", 100)])
def test_bench_times_the_encoder_as_the_prefill(name, tokens, run):
    figures = json.loads(run(name, "bench", "--new-tokens", "4", "--runs", "1", "--json")[1])
    assert figures["prefill_tokens_per_s"] == pytest.approx(tokens / figures["first_token_s"])
    assert figures["decode_tokens_per_s"] > 0


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("whisper", "generate --prompt hello", "takes no text; give --audio"),
        (
            "whisper",
            "generate --audio a.wav --language germna",
            "no language 'germna'; try one such as german",
        ),
        ("whisper", "generate --audio a.wav --task sing", "no task 'sing'"),
        ("whisper", "bench --prompt-tokens 4", "drop --prompt-tokens"),
        ("whisper", "infer --input a.npz --output b.npz", "takes input_features and decoder_input_ids"),
        ("t5", "generate --audio a.wav", "cannot turn sound into its model's input; give --prompt"),
        ("t5", "generate --input a.npz", "there is no input `input_features`"),
        ("t5", "generate --ids 1,2 --language en", "--language and --task go with --audio"),
        ("t5", f"generate --ids {VOCABULARY}", "outside the vocabulary"),
        ("t5", "generate --ids " + "1," * 1025, "has 1025 tokens, and this bundle's encoder reads 1024"),
    ],
    ids=lambda value: value[:40],
)
def test_what_it_cannot_take_is_refused(name, arguments, message, run):
    status, _, error = run(name, *arguments.split())
    assert status == 2
    assert message in error


def test_a_decoder_refuses_sound(decoder_bundle, capsys):
    assert main(decoder_bundle("llama", "ort"), ["generate", "--audio", "a.wav"]) == 2
    assert "no encoder for sound" in capsys.readouterr().err


def test_explain_says_that_the_encoder_runs_once(pair_bundle):
    assert "The encoder (layers 0–6) runs once" in qplan("explain", pair_bundle("whisper")).stdout
