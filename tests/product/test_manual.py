"""Runs the commands and the Python of each page in their order, with tiny models."""

import json
import re
import shutil
from pathlib import Path

import encoder_decoders
import numpy as np
import pytest
import soundfile
import text_models
import torch
import transformers
import vision_models
import zoo
from calibrations import tiny_models
from harness import ROOT

from . import pages
from .reader import BOARD, Reader

# A block that has such a line is only parsed, by test_docs.py.
NOT_RUN = {
    r"^scripts/demo|pip install \.": "it installs qplan, as test_packaging.py does",
    r"--wheels": "it downloads packages, and needs ssh and root; tests/hosts has these steps",
    r"^ray start": "Ray listens widely, so tests/hosts runs it in network namespaces",
    r"--links": "the fit refuses noisy timings; tests/calibration has these steps",
    r"^scripts/operators": "the whole sweep is long; tests/operators runs a share of it",
    r"^scripts/picture": "it would replace the README's picture",
    r'(^|=")python (-m )?benchmarks': "benchmarks take hours, and need real models and data",
}
DECODERS = ("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct", "my-model", "other-model")
# The pages of a group are followed in one folder, because each uses what an earlier one made.
GROUPS = {
    "readme": ["README"],
    "using a bundle": [
        "compiling",
        "quantisation",
        "verification",
        "running",
        "best-of-n",
        "serving",
        "tools",
        "python",
        "deployment",
        "evaluating",
        "gating",
    ],
    "describing hardware": ["targets", "hardware", "power", "calibration"],
    "hosts": ["hosts"],
    "native": ["native"],
    "models": ["models"],
    "embeddings": ["embeddings"],
    "speech": ["speech"],
    "vision": ["vision"],
}


def runnable(page):
    skipped = re.compile("|".join(NOT_RUN), re.MULTILINE)
    return [each for each in pages.blocks(page) if each.language != "sh" or not skipped.search(each.text)]


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """With small weights, which pass the default limit on KL divergence at int4."""
    folder, tokenizer = tmp_path_factory.mktemp("decoder"), zoo.tokenizer()
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=1, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def follow(tmp_path, decoder):
    def run(group, stand_ins=None):
        by_name = {page.stem: page for page in pages.PAGES}
        for name in GROUPS[group]:
            reader.follow(runnable(by_name[name]), stand_ins or {})
        return lambda words: reader.output(words).stdout

    (tmp_path / "board.yaml").write_text(BOARD)
    with Reader(tmp_path, tmp_path / "board.yaml") as reader:
        for name in DECODERS:
            shutil.copytree(decoder, name)
        yield run


def test_every_block_is_run_or_has_a_reason():
    followed = {"tutorial"}.union(*GROUPS.values())
    with_code = {page.stem for page in pages.PAGES for x in runnable(page) if x.language in ("sh", "python")}
    assert with_code == followed
    text = "".join(each.text for page in pages.PAGES for each in pages.blocks(page))
    assert [pattern for pattern in NOT_RUN if not re.search(pattern, text, re.MULTILINE)] == []


def test_the_readme(follow):
    torch.save(model := torch.nn.Sequential(torch.nn.Conv2d(3, 4, 8, 8)), "model.pt")
    np.savez("in.npz", x=(x := torch.rand(1, 3, 96, 96)).numpy())
    output = follow("readme")
    np.testing.assert_allclose(np.load("out.npz")["output"], model(x).detach(), atol=1e-4)
    assert output("generate").strip()


def test_describing_hardware(follow):
    with tiny_models():  # a Pi's kit would refuse this machine
        output = follow("describing hardware", stand_ins={"pi.yaml": BOARD.replace("cpu:", "pi:")})
    assert "calibrated" in output("plan MODEL --target here.yaml")
    assert "took in 1 of run.py bench's records" in output("--results bench.json")


def test_using_a_bundle(follow, capsys):
    np.savez("samples.npz", x=np.random.default_rng(0).standard_normal((12, 3, 96, 96), np.float32))
    output = follow("using a bundle")
    assert "qplan diff passed" in Path("diff.md").read_text(encoding="utf-8")
    assert "qplan diff passed" in capsys.readouterr().out
    assert output("--samples 3").count("--- prompt ") == 6
    assert "against the prediction" in output("run.py bench")
    assert "3 questions" in output("qplan eval")


@pytest.mark.skipif(not shutil.which("cc"), reason="it needs a C compiler")
def test_native(decoder_bundle, follow):
    Path("build").symlink_to(decoder_bundle("llama", "tvm"))
    Path("examples").symlink_to(ROOT / "examples")
    output = follow("native")
    assert json.loads(output("--json"))["ids"] and output("./embed").strip()


def test_hosts(follow):
    output = follow("hosts")
    assert json.loads(Path("build/manifest.json").read_text())["deployment"]["hosts"].keys() == {
        "left",
        "right",
    }
    assert "without" in output("run.py check")


def test_models(follow):
    Path("gpt.py").write_text("import handwritten\n\nbuild = lambda: handwritten.Gpt(handwritten.Fused)\n")
    encoder_decoders.save("whisper", "openai/whisper-tiny")
    soundfile.write("speech.wav", encoder_decoders.sound(0.5), encoder_decoders.RATE)
    output = follow("models")
    assert len(output("--ids").split(",")) == 20
    assert output("--audio").strip()


def test_embeddings(follow, capsys):
    text_models.embedder(Path("sentence-transformers/all-MiniLM-L6-v2"))
    text_models.reranker(Path("cross-encoder/ms-marco-MiniLM-L6-v2"))
    output = follow("embeddings")
    assert np.shape(json.loads(output("run.py embed"))["embeddings"]) == (2, 24)
    assert "text 2: A dog runs" in output("run.py rerank")
    assert "24 24\n" in capsys.readouterr().out


def test_vision(follow):
    vision_models.saved("llava", "HuggingFaceTB/SmolVLM-256M-Instruct")
    Path("photo.jpg").write_bytes(vision_models.picture(30, 40))
    output = follow("vision")
    assert "  vision   cpu" in output("qplan compile") and output("--image").strip()


def test_speech(follow):
    encoder_decoders.save("timed", "openai/whisper-base")
    soundfile.write("speech.wav", encoder_decoders.sound(2.5), encoder_decoders.RATE)
    output = follow("speech")
    assert json.loads(output("--json"))["segments"][-1]["end"] > 1
    assert Path("speech.srt").read_text().startswith("1\n00:00:00,")
