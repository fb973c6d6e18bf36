"""What a user gets from a config alone: default plans on the example targets, and on two boards."""

import functools
import json
from dataclasses import replace

import pytest
from harness import ROOT, qplan, source
from transformers import GPT2Config, LlamaConfig, Qwen2Config

from qplan.build.autotune.selection import select_plan
from qplan.build.autotune.tuner import Autotuner
from qplan.build.frontend import trace_model
from qplan.data.saved import as_saved
from qplan.data.target import Limits, Target
from qplan.errors import NoRoomError
from qplan.report import as_text
from qplan.target import load_target

GIB = 2**30
EXAMPLES = sorted(ROOT.glob("examples/*.yaml"))
SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"


def shaped(kind, *sizes, tied=True):
    return kind(**dict(zip(SIZES.split(), sizes, strict=True)), tie_word_embeddings=tied)


SHAPES = {
    "distilgpt2": GPT2Config(n_layer=6),
    "qwen2-0.5b": shaped(Qwen2Config, 896, 4864, 24, 14, 2, 151936),
    "llama-3.2-1b": shaped(LlamaConfig, 2048, 8192, 16, 32, 8, 128256),
    "llama-3.2-3b": shaped(LlamaConfig, 3072, 8192, 28, 24, 8, 128256),
    "llama-3.1-8b": shaped(LlamaConfig, 4096, 14336, 32, 32, 8, 128256, tied=False),
}
TWO_PIS = """
hosts: {far: {address: "127.0.0.1:7101"}}
devices:
  near: {preset: raspberry-pi-5}
  far: {preset: raspberry-pi-5, host: far}
"""


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    """A shape's summary on a target. Each shape is traced once."""

    @functools.cache
    def traced(shape):
        SHAPES[shape].save_pretrained(folder := tmp_path_factory.mktemp("config"))
        return trace_model(source(folder), load_target(ROOT / "examples/jetson.yaml"))[0]

    def planned(shape, path, weights=None, split=None):
        target, model = load_target(path).with_context(1024), traced(shape)
        workload = replace(target.workload, weights=weights or target.workload.weights, inputs=())
        target = replace(target, workload=workload, limits=Limits())  # edge.yaml's are for a classifier
        target = replace(target, objective=Target.objective)  # the default; mini-pc.yaml asks for throughput
        model = replace(model, search=replace(model.search, split=split))
        return select_plan(Autotuner(model, target, None)).summary

    return planned


def devices_of(summary):
    return {stage.device for stages in summary.plan.values() for stage in stages}


def written(folder, text):
    (path := folder / "edge.yaml").write_text(text)
    return path


@pytest.mark.parametrize("shape", SHAPES)
def test_no_default_plan_is_much_slower_than_one_device_for_a_small_saving(shape, planned):
    judged = 0
    for path in EXAMPLES:
        for weights in {"int4", load_target(path).workload.weights}:
            try:
                summary = planned(shape, path, weights)
            except NoRoomError:
                continue
            if alone := [*filter(None, summary.single_device.values())]:  # else it is needed to fit
                ours, fastest = summary.prediction, min(alone, key=lambda each: each.latency_s)
                time, energy = (
                    getattr(ours, key) / getattr(fastest, key) for key in ("latency_s", "energy_j")
                )
                assert time <= 1.1 or energy < 0.9, (path.name, weights, summary.plan)
                judged += 1
    assert judged >= len(EXAMPLES) - 2


def test_a_large_model_stays_on_a_laptops_gpu(planned):
    assert devices_of(planned("llama-3.1-8b", ROOT / "examples/ai-laptop.yaml", "int4")) == {"gpu"}


def test_a_second_board_is_used_only_where_one_is_too_small(planned, tmp_path):
    assert devices_of(planned("llama-3.1-8b", written(tmp_path, TWO_PIS), "int4")) == {"near"}
    small = written(tmp_path, TWO_PIS.replace("pi-5", "pi-5, memory: 4 GiB"))
    held = planned("llama-3.1-8b", small, "int4").prediction.memory_bytes
    assert len(held) == 2 and max(held.values()) <= 3.5 * GIB


def test_a_comparison_with_one_board_also_gives_a_target_that_has_only_that_board(planned, tmp_path):
    two = planned("llama-3.1-8b", written(tmp_path, TWO_PIS), "int4", split="near,far")
    one = planned("llama-3.1-8b", written(tmp_path, "devices: {near: {preset: raspberry-pi-5}}"), "int4")
    text = " ".join(as_text(two, width=200).split())
    assert "Both energies include the idle power of every device in the target" in text
    more = two.prediction.energy_j / one.prediction.energy_j - 1
    assert more > 0.05 and f"against that, this plan takes ~{more:.0%} more energy" in text

    for name, summary in (("one.json", one), ("two.json", two)):
        (tmp_path / name).write_text(json.dumps(as_saved(summary)))
    assert "went from 2.8 W to 5.6 W" in qplan("diff", tmp_path / "one.json", tmp_path / "two.json").stdout
