"""Mixtures of experts as whole models: what is planned for them, and what their quantised bundles compute."""

import json

import pytest
import transformers
from harness import source

from qplan.compiler import plan_model
from qplan.passes.load.pretrained import without_weights
from qplan.target import load_target

FIGURES = {"peak_flops": "1 TFLOP/s", "bandwidth": "50 GB/s", "memory": "16 GiB"}
_ONE_BLOCK = {"num_hidden_layers": 1, "vocab_size": 64}


def planned(folder, config, **devices):
    config.save_pretrained(folder)
    devices = {name: FIGURES | given for name, given in devices.items()}
    (folder / "edge.yaml").write_text(json.dumps({"devices": devices, "workload": {"weights": "int4"}}))
    return plan_model(source(folder / "config.json"), load_target(folder / "edge.yaml"))


def test_batched_experts_are_quantised_and_go_to_a_device_that_skips_them(tmp_path):
    """Llama 4 multiplies every token by every expert. The GPU has twice the CPU's rates."""
    config = transformers.Llama4TextConfig(**_ONE_BLOCK)
    gpu = {"backend": "onnx", "kind": "gpu", "peak_flops": "2 TFLOP/s", "bandwidth": "100 GB/s"}
    found = planned(tmp_path, config, cpu={"backend": "tvm"}, gpu=gpu)
    (index,) = [index for index, layer in enumerate(found.costs.layers) if layer.experts]
    experts = found.costs.layers_on("cpu")[index].experts
    values = 3 * config.num_local_experts * config.hidden_size * config.intermediate_size
    assert 8 * sum(each.bytes for each in experts) / values == pytest.approx(4.5, rel=0.01)
    assert {each.share for each in experts} == {1 / config.num_local_experts}
    assert {stage.device for stage in found.decision.plan.stages if stage.start <= index < stage.stop} == {
        "cpu"
    }


def test_a_config_takes_no_memory_for_its_experts():
    config = transformers.Qwen3MoeConfig(num_experts=2**16, moe_intermediate_size=2**20, **_ONE_BLOCK)
    module = without_weights(transformers.AutoModelForCausalLM, config, False)
    assert module.model.layers[0].mlp.experts.down_proj.nbytes > 2**48  # more than can be addressed
    assert not any(each.is_meta for each in (*module.parameters(), *module.buffers()))
