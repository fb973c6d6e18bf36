"""Writes this version's fixtures. Their figures are of tiny random models, and describe no real device."""

import contextlib
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import encoder_decoders
import harness
import numpy as np
import torch
import transformers
import zoo
from calibrations import tiny_models
from PIL import Image
from torch import nn

import qplan
from qplan.target.editing import write_calibration

FIGURES = "peak_flops: 40 GFLOP/s, bandwidth: 8 GB/s, memory: 2 GiB, threads: 1"
# TVM's lowest level runs on every x86 CPU.
ENGINES = f"""devices:
  ort: {{backend: onnx, {FIGURES}}}
  ov: {{backend: openvino, {FIGURES}}}
  tvm: {{backend: tvm, arch: x86-64, {FIGURES}}}
workload: {{prompt_tokens: 8, new_tokens: 4, max_context: 48}}
"""
TARGET = f"""# Every key of this version. The devices and their figures are made up.
version: 1
x-board: &board {{{FIGURES}}}
hosts:
  far: {{address: "board.invalid:7101"}}
pools:
  soc: {{memory: 8 GiB, bandwidth: 50 GB/s, power: 20 W}}
devices:
  board: {{<<: *board, kind: cpu, backend: onnx, runs_on: CPU, condition: {{load: 0.5}}}}
  pi: {{preset: raspberry-pi-5, host: far, arch: aarch64, processor: Cortex-A76,
       sensor: /sys/class/thermal/thermal_zone0/temp}}
  npu:
    pool: soc
    peak_flops: {{fp16: 2 TFLOP/s, int8: 4 TOPS}}
    static_shapes: true
    chunk: 16
    lacks: [embedding]
    tdp: 5 W
    idle_power: 0.1 W
    temperature: 45 °C
    max_temperature: 95 °C
    ambient: 30 °C
    thermal_resistance: 2 °C/W
    time_constant: 30 s
links:
  - {{between: [board, far], bandwidth: 1 Gbit/s, latency: 0.3 ms}}
workload:
  {{prompt_tokens: 16, new_tokens: 8, max_context: 64, concurrency: 1, inputs: ["x=float32[1,8]"],
   weights: fp32, cache: fp32, activations: fp32}}
limits: {{latency: 2 s, first_token: 1 s, per_token: 0.1 s, energy: 100 J, power: 90 W, kl: 0.5}}
objective: {{energy: 0.5, latency: 0.3, utilization: 0.2}}
survive_failures: 0
"""
PROMPT = [5, 9, 2]


def write_bundles():
    """Into `bundles`, with what PyTorch answers in `expected.json`."""
    Path("engines.yaml").write_text(ENGINES)
    Path("standby.yaml").write_text(ENGINES + "survive_failures: 1\n")
    common = {"target": "engines.yaml", "split": "ort,ov,tvm", "lock": None, "build_cache": False}
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=zoo.VOCABULARY, tie_word_embeddings=True, **sizes)
    decoder = zoo.randomised(transformers.LlamaForCausalLM(config))
    decoder.save_pretrained("decoder")
    zoo.tokenizer().save_pretrained("decoder")
    qplan.compile("decoder", output="bundles/decoder", **common)
    qplan.compile("decoder", output="bundles/int4", weights="int4", max_kl=10, **common)
    pair = encoder_decoders.save("bart", Path("pair"))
    qplan.compile(pair, output="bundles/encoder-decoder", **{**common, "split": "ort"})

    vision = zoo.randomised(nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(196, 3)))
    Path("labels.txt").write_text("a\nb\nc\n")
    images = {
        "preprocess": "resize=16x16 mean=0.5 std=0.5",
        "labels": "labels.txt",
        "output": "bundles/vision",
    }
    qplan.compile(
        vision, "x=float32[n:1..2,3,16,16]", **images, **{**common, "target": "standby.yaml", "split": "ort"}
    )
    pixels = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    Image.fromarray(pixels).save("bundles/image.png")

    scores = vision(torch.tensor(pixels).permute(2, 0, 1)[None] / 127.5 - 1)[0]
    ids = decoder.generate(torch.tensor([PROMPT]), max_new_tokens=6, do_sample=False)[0, len(PROMPT) :]
    expected = {
        "prompt": PROMPT,
        "ids": ids.tolist(),
        "scores": dict(zip("abc", scores.tolist(), strict=True)),
    }
    Path("bundles/expected.json").write_text(json.dumps(expected))


def write_others(folder):
    (folder / "target.yaml").write_text(TARGET, encoding="utf-8")
    calibrated = shutil.copy(folder / "target.yaml", folder / "calibrated.yaml")
    Path("power1_input").write_text("7000000")
    with tiny_models():
        options = ["--device", "board", "--under-load", "--meter", "./power1_input"]
        done = harness.qplan("calibrate", "--target", calibrated, *options)
    assert done.exit_code == 0, done.stderr
    link = {
        "hosts": ["far"],
        "addresses": ["board.invalid:7101"],
        "bandwidth": "0.1 GB/s",
        "latency": "400 us",
    }
    write_calibration(calibrated, calibrated, [], [link])

    model = zoo.randomised(nn.Sequential(nn.Linear(8, 8)))
    planned = qplan.plan(model, target="frozen/calibrated.yaml", split="board", lock=None)
    (folder / "plan.json").write_text(json.dumps(planned.as_dict(), indent=1) + "\n")
    qplan.compile(model, "x=float32[1,8]", lock=folder / "qplan.lock", build_cache=False)


def anonymous(member):
    member.mtime, member.uid, member.gid, member.uname, member.gname = 0, 0, 0, "", ""
    return None if "__pycache__" in member.name else member


def main():
    folder = Path(__file__).resolve().with_name(qplan.__version__)
    if sys.argv[1:] != ["--replace"] * folder.exists():
        sys.exit(f"{folder}: give --replace if it exists and is not released yet, and otherwise nothing")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        (frozen := Path("frozen")).mkdir()
        write_bundles()
        write_others(frozen)
        # Each bundle has a copy of the runner, which the archive holds once, and keeps from the linters.
        with tarfile.open(frozen / "bundles.tar.xz", "w:xz") as archive:
            archive.add("bundles", filter=anonymous)
        shutil.copytree(frozen, folder, dirs_exist_ok=True)
    print(f"wrote {folder}")


if __name__ == "__main__":
    main()
