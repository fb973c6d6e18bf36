"""A compile's memory does not grow with the model, it resumes, and it knows beforehand what will not fit."""

import itertools
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
import zoo
from harness import qplan, refusal, source, target_with

from qplan.build import budget
from qplan.build.cache import quantised_weights
from qplan.compiler import compile_model
from qplan.data.plan import Search
from qplan.data.request import Options
from qplan.passes import progress, quantise

# The compiler's own peak. The process that verifies the bundle holds it, as a device would.
PEAK = """
import atexit, pathlib, re
from qplan.cli import main
status = pathlib.Path("/proc/self/status")
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1]))
main()
"""


def test_peak_memory_does_not_grow_with_depth(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 4}
    (tmp_path / "edge.yaml").write_text("devices: {cpu: {backend: tvm}}\nworkload: {weights: int4}")
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(150))))
    peaks, weights = [], []
    for depth in (2, 14):
        config = transformers.LlamaConfig(vocab_size=zoo.VOCABULARY, num_hidden_layers=depth, **sizes)
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        module.save_pretrained(folder := tmp_path / str(depth))
        zoo.tokenizer().save_pretrained(folder)
        command = [sys.executable, "-c", PEAK, "compile", folder, "--target", "edge.yaml"]
        command += ["--samples", "text.txt", "--max-kl", "9"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        peaks.append(1024 * int(done.stdout.split()[-1]))
        weights.append(module.num_parameters())
    assert peaks[1] - peaks[0] < 1.5 * (weights[1] - weights[0])  # as stored, a weight takes two bytes


def test_an_interrupted_quantisation_resumes_and_gives_the_same_bundle(decoder_folder, tmp_path, monkeypatch):
    def build(name, **options):
        given = source(decoder_folder("llama")), target_with(weights="int4"), tmp_path / name
        reused = compile_model(*given, Search("ort"), Options(**options)).reused
        return reused, json.loads((tmp_path / name / "manifest.json").read_text())["files"]

    def interrupt(*given, **more):
        if next(calls) == 6:
            raise KeyboardInterrupt
        return quantise_matrix(*given, **more)

    quantise_matrix, calls = quantise.quantise_matrix, itertools.count()
    monkeypatch.setattr(quantised_weights, "_CHECKPOINT_EVERY_S", 0)
    monkeypatch.setattr(quantise, "quantise_matrix", interrupt)
    with pytest.raises(KeyboardInterrupt):
        build("resumed", build_cache=True)
    steps = []
    reused, resumed = build("resumed", build_cache=True, progress=steps.append)
    assert any(each.endswith("of an interrupted quantisation") for each in reused)
    assert any(step.startswith("rounding the last") for step in steps)
    assert resumed == build("whole", build_cache=False)[1]


@pytest.mark.parametrize("lacking", ["memory", "disk"])
def test_a_lack_of_memory_or_disk_is_told_before_any_weight_is_rounded(lacking, decoder_folder, monkeypatch):
    if lacking == "memory":
        monkeypatch.setattr(budget, "free_memory_bytes", lambda: 1000)
    else:
        monkeypatch.setattr(budget.shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    monkeypatch.setattr(quantise, "quantise_matrix", None)
    message = refusal(qplan("compile", decoder_folder("llama"), "--weights", "int4"))
    assert "takes at least" in message and lacking in message


def test_a_long_step_tells_the_time_left(monkeypatch):
    told, clock = [], iter([0, 1, 60, 300])
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    meter = progress.ProgressMeter(told.append, "rounding", 100)
    for amount in (1, 19, 70):
        meter.advance(amount)
    assert told == ["rounding", "rounding (20%, about 4 min left)", "rounding (90%, about 30 s left)"]
