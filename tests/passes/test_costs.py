import json

import pytest
import torch
import transformers
import zoo
from harness import ZOO, planned, source
from torch.utils.flop_counter import FlopCounterMode

from qplan.compiler import plan_model
from qplan.data.plan import Search
from qplan.data.profile import Step
from qplan.errors import QplanError
from qplan.passes.costs import profile
from qplan.passes.load import Source, load
from qplan.target import load_target

DECODERS = {
    "llama": transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"], hidden_size=576, intermediate_size=1536, num_hidden_layers=2,
        num_attention_heads=9, num_key_value_heads=3, vocab_size=4096, tie_word_embeddings=True,
    ),
    "gpt2": transformers.GPT2Config(architectures=["GPT2LMHeadModel"], n_layer=2),
}  # fmt: skip
NETWORKS = {
    "resnet": (
        transformers.ResNetConfig(architectures=["ResNetForImageClassification"]),
        "pixel_values=float32[1,3,224,224]",
    ),
    "vit": (
        transformers.ViTConfig(architectures=["ViTModel"], num_hidden_layers=2),
        "pixel_values=float32[2,3,224,224]",
    ),
    "bert": (
        transformers.BertConfig(architectures=["BertModel"], num_hidden_layers=2),
        "input_ids=int64[batch:1..2,128]",
    ),
}


def on_meta(config):
    config._attn_implementation = "eager"  # the counter has no formula for the CPU's fused attention
    with torch.device("meta"):
        return getattr(transformers, config.architectures[0])(config).eval()


def counted(module, **inputs):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        module(**inputs)
    return counter.get_total_flops()


def costs_of(plan):
    return profile(plan.program, plan.layers, plan.target.workload)


@pytest.mark.parametrize("name", DECODERS)
def test_decoder_flops_agree_with_torch(name, tmp_path):
    DECODERS[name].save_pretrained(tmp_path)
    layers, module = costs_of(planned(tmp_path)).layers, on_meta(DECODERS[name])
    for step in (Step(128), Step(1, 128), Step(4, 900, batch=3)):
        cache = transformers.DynamicCache()
        if step.context:
            module(
                torch.zeros(step.batch, step.context, dtype=torch.long, device="meta"), past_key_values=cache
            )
        ids = torch.zeros(step.batch, step.new_tokens, dtype=torch.long, device="meta")
        expected = counted(module, input_ids=ids, past_key_values=cache, logits_to_keep=1)
        assert sum(layer.cost(step).flops for layer in layers) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("name", NETWORKS)
def test_forward_flops_agree_with_torch(name, tmp_path):
    config, text = NETWORKS[name]
    config.save_pretrained(tmp_path)
    plan = planned(tmp_path, [text])
    (spec,) = plan.program.inputs
    example = torch.zeros(spec.shape_at({"batch": 2}), dtype=getattr(torch, spec.dtype), device="meta")
    found = sum(layer["forward"]["flops"] for layer in plan.summary.as_dict()["layers"])
    assert found == pytest.approx(counted(on_meta(config), **{spec.name: example}), rel=0.02)
    assert plan.summary.as_dict()["uncosted"] == {}


def test_decode_streams_each_weight_once_and_tied_weights_share_a_key(tmp_path):
    DECODERS["llama"].save_pretrained(tmp_path)
    layers = costs_of(planned(tmp_path)).layers
    parameter_bytes = 4 * on_meta(DECODERS["llama"]).num_parameters()
    assert layers[0].weights.keys() <= layers[-1].weights.keys()
    assert sum({k: v for layer in layers for k, v in layer.weights.items()}.values()) == pytest.approx(
        parameter_bytes, rel=0.01
    )
    assert sum(layer.cost(Step(1, 0)).bytes for layer in layers) == pytest.approx(parameter_bytes, rel=0.01)
    assert sum(layer.state_bytes(1) for layer in layers) == 2 * 2 * 3 * 64 * 4


def test_a_cut_is_charged_for_every_live_tensor():
    layers = costs_of(planned(f"{ZOO}:Skips", zoo.Skips.inputs)).layers
    assert [layer.cut_bytes.fixed / (8 * 12 * 4) for layer in layers] == [1, 2, 3, 2]


def test_a_skip_connection_is_charged_to_every_cut_that_it_spans():
    layers = costs_of(planned(f"{ZOO}:UNet", ["image=float32[1,2,16,16]"])).layers
    skip = 8 * 16 * 16 * 4
    assert [layer.name for layer in layers] == ["down.0", "middle", "up", "out"]
    assert layers[0].cut_bytes.fixed == skip < min(layer.cut_bytes.fixed for layer in layers[1:-1])


def test_an_operator_with_no_rule_is_reported_and_not_free(tmp_path):
    (tmp_path / "sorter.py").write_text(
        "import torch\nclass Net(torch.nn.Module):\n def forward(self, x): return x.view(4, 10, 10).det()\n"
    )
    summary = planned(tmp_path / "sorter.py:Net", ["x=float32[4,100]"]).summary.as_dict()
    assert list(summary["uncosted"]) == ["aten._linalg_det.default"]
    assert any("aten._linalg_det.default" in note for note in summary["notes"])
    assert summary["layers"][0]["forward"]["flops"] >= 400


def test_experts_are_costed_as_each_device_runs_them(tmp_path):
    transformers.MixtralConfig(num_hidden_layers=1, vocab_size=64, intermediate_size=512).save_pretrained(
        tmp_path
    )
    figures = {"peak_flops": "1 TFLOP/s", "bandwidth": "10 GB/s", "memory": "4 GiB"}
    devices = {"cpu": figures | {"backend": "tvm"}, "gpu": figures | {"backend": "onnx", "kind": "gpu"}}
    (tmp_path / "edge.yaml").write_text(json.dumps({"devices": devices}))
    found = plan_model(
        source(tmp_path / "config.json"), load_target(tmp_path / "edge.yaml"), Search("gpu:2,cpu")
    )
    costs, expert = found.costs, 3 * 4096 * 512
    (note,) = [note for note in found.summary.notes if "every expert" in note]
    assert note.startswith("gpu: ")
    (index,) = [index for index, layer in enumerate(costs.layers) if layer.experts]
    active, run = costs.layers_on("cpu")[index], costs.layers_on("gpu")[index]
    assert active.cost(Step(1, batch=2)).bytes == pytest.approx((2 + 2 * 6 / 8) * 4 * expert, rel=0.02)
    assert run.cost(Step(1)).bytes == pytest.approx(8 * 4 * expert, rel=0.02)
    assert active.cost(Step(1)).flops == pytest.approx(2 * 2 * expert, rel=0.02)
    assert active.cost(Step(1)).bytes == pytest.approx(2 * 4 * expert, rel=0.02)
    assert active.experts[0].at(Step(100)).bytes == pytest.approx(active.experts[0].bytes)
    assert run.cost(Step(1)).flops == pytest.approx(8 * 2 * expert, rel=0.02)
    assert sum(active.weights.values()) == pytest.approx(8 * 4 * expert, rel=0.02)


@pytest.mark.parametrize("name", ["", "config.json"])
def test_a_config_alone_cannot_be_compiled(name, tmp_path):
    DECODERS["gpt2"].save_pretrained(tmp_path)
    with pytest.raises(QplanError, match="a config with no weights; `qplan plan` needs no more"):
        load(Source(str(tmp_path / name)), 8)
