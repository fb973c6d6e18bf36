"""No head or tower is dropped, and no stale file stands in for the model."""

import importlib
import json
import os
import shutil
import sys
import types

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers as hf
import zoo
from harness import THREE_ENGINES, ZOO, assert_close, qplan, refusal, source
from PIL import ExifTags, Image
from torch import nn

import qplan as api
from qplan.data.request import Source
from qplan.errors import QplanError
from qplan.passes.load import load

ON_ORT = {"target": THREE_ENGINES, "split": "ort", "lock": None}
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def with_weights(folder, *names):
    file = folder / "model.safetensors"
    weights = {name: x.clone() for name, x in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(weights | {name: torch.ones(2, 2) for name in names}, file)


@pytest.mark.parametrize(
    "name", ["classifier.weight", "score.weight", "lm_head.weight", "encoder.layer.2.output.dense.weight"]
)
def test_an_unused_weight_is_refused(name, tmp_path):
    zoo.bert().save_pretrained(tmp_path)
    with_weights(tmp_path, name)
    with pytest.raises(QplanError, match=rf"BertModel has no use for 1 .* {name}, .*`architectures`"):
        load(source(tmp_path), 8)


def test_what_pre_training_left_is_harmless(tmp_path):
    zoo.bert().save_pretrained(tmp_path)
    with_weights(tmp_path, "cls.predictions.bias", "cls.seq_relationship.weight", "embeddings.position_ids")
    assert load(source(tmp_path), 8).notes == ()


def test_a_weight_that_only_training_reads_may_be_missing(tmp_path):
    sizes = {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [2], "num_conv_pos_embedding_groups": 2}
    module = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**SIZES, **sizes)).eval()
    del module.wav2vec2.masked_spec_embed
    module.save_pretrained(tmp_path)
    given = {"input_values": torch.randn(1, 20)}
    model = load(source(tmp_path, ["input_values=float32[1,20]"]), 8)
    torch.testing.assert_close(model.eager(given).logits, module(**given).logits)


@pytest.fixture(scope="module")
def sighted(tmp_path_factory):
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4),
        text_config=hf.LlamaConfig(**SIZES, vocab_size=40, max_position_embeddings=256),
        image_token_index=39,
    )
    module = zoo.randomised(hf.LlavaForConditionalGeneration(config))
    module.save_pretrained(folder := tmp_path_factory.mktemp("llava"))
    return folder, module


def test_a_vision_language_model_is_refused_unless_text_alone_is_asked_for(sighted, tmp_path):
    folder, module = sighted
    for command in ("plan", "compile"):
        assert "--text-only" in refusal(qplan(command, folder, "--target", THREE_ENGINES))
    with pytest.raises(QplanError, match="--text-only"):
        load(Source("llava", module=module), 8)
    built, ids = (
        api.compile(folder, text_only=True, output=tmp_path / "build", **ON_ORT),
        torch.arange(9)[None],
    )
    assert any("only its text part" in note for note in built.notes)
    assert_close(api.load(built).infer(input_ids=ids.numpy())["logits"], module(ids).logits.detach().numpy())


@pytest.mark.parametrize("name", ["Gemma3", "Qwen2VL", "Qwen2Audio", "Fuyu", "CLIP", "Phi4Multimodal"])
def test_other_towers_are_found_from_the_config_alone(name, tmp_path):
    config = getattr(hf, f"{name}Config")()
    config.architectures = {"CLIP": ["CLIPModel"], "Fuyu": ["FuyuForCausalLM"]}.get(name) or [
        f"{name}ForCausalLM" if name.startswith("Phi") else f"{name}ForConditionalGeneration"
    ]
    config.save_pretrained(tmp_path)
    with pytest.raises(QplanError, match=r"reads images or sound too.*--text-only"):
        load(source(tmp_path), 8, weights=False)


def test_a_tower_that_only_the_weights_show(decoder_folder, tmp_path):
    folder = shutil.copytree(decoder_folder("gpt2"), tmp_path / "model")
    with_weights(folder, "vision_tower.patch.weight", "mm_projector.0.weight")
    with pytest.raises(QplanError, match="--text-only"):
        load(source(folder), 8)
    assert load(source(folder, text_only=True), 8).generates


def saved_twice(folder, form, change):
    """A model.safetensors, and then the model again in another form."""
    module = zoo.decoder("llama")
    module.save_pretrained(folder / "first")
    module.model.norm.weight.data += change
    module.save_pretrained(folder, max_shard_size="40KB")
    if form == "bin":
        for file in folder.glob("model*"):
            file.unlink()
        torch.save(module.half().state_dict(), folder / "pytorch_model.bin")
    os.utime(shutil.move(folder / "first/model.safetensors", folder), (0, 0))


@pytest.mark.parametrize("form", ["shards", "bin"])
def test_two_checkpoints_in_a_folder_must_agree(form, tmp_path):
    saved_twice(tmp_path / "same", form, 0)
    assert load(source(tmp_path / "same"), 8).generates
    saved_twice(tmp_path / "stale", form, 1)
    with pytest.raises(QplanError, match=r"two checkpoints with different weights, model\.safetensors and"):
        load(source(tmp_path / "stale"), 8)


def test_an_index_whose_shards_are_gone_is_no_checkpoint(tmp_path):
    saved_twice(tmp_path, "shards", 1)
    with pytest.raises(QplanError, match="several checkpoints"):
        load(source(tmp_path, model_class=f"{ZOO}:Mlp"), 8)
    for shard in tmp_path.glob("model-0*"):
        shard.unlink()
    assert load(source(tmp_path), 8).generates


@pytest.mark.parametrize("content", ["{", "[]", '{"max_new_tokens": -1}'])
def test_a_bad_generation_config_is_refused_beside_any_weights(content, tmp_path):
    module = zoo.decoder("llama")
    module.config.save_pretrained(tmp_path)
    torch.save(module.state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "generation_config.json").write_text(content)
    with pytest.raises(QplanError, match=r"generation_config\.json: .*correct it, or delete it"):
        load(source(tmp_path), 8)


def photograph(path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 57, 3), np.uint8)).save(path, exif=exif)
    return str(path)


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_a_photograph_is_turned_upright_and_scored_as_in_transformers_pipeline(problem, tmp_path):
    config = hf.ResNetConfig(
        embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=5, problem_type=problem
    )
    module = zoo.randomised(hf.ResNetForImageClassification(config))
    processor = hf.ConvNextImageProcessorPil(size={"shortest_edge": 32}, crop_pct=0.875)
    for part in (module, processor):
        part.save_pretrained(tmp_path / "model")
    bundle = api.load(api.compile(tmp_path / "model", output=tmp_path / "build", **ON_ORT))
    pipeline = hf.pipeline("image-classification", module, image_processor=processor, device="cpu")
    for orientation in range(1, 9):
        file = photograph(tmp_path / "photo.jpg", orientation)
        assert_close(
            bundle.preprocess(file)["pixel_values"], pipeline.preprocess(file)["pixel_values"].numpy()
        )
        found = {guess.label: guess.probability for guess in bundle.classify(file)}
        assert found == pytest.approx({each["label"]: each["score"] for each in pipeline(file)}, abs=1e-4)


class Tiny(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, 4, 3), nn.Linear(4, num_classes) if num_classes else nn.Identity()

    def forward(self, x):
        return self.fc(self.conv(x).relu().mean((2, 3)))


def timm_folder(folder, module, architecture):
    data = {"input_size": [3, 32, 32], "crop_pct": 0.8, "crop_mode": "center", "interpolation": "bicubic"}
    data |= {"mean": [0.5] * 3, "std": [0.25] * 3}
    config = {"architecture": architecture, "num_classes": 3, "label_names": [*"abc"], "pretrained_cfg": data}
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(module.state_dict(), folder / "model.safetensors")
    return folder


def test_a_timm_model_keeps_its_classifier(tmp_path, monkeypatch):
    """timm needs torchvision, so a stand-in builds the network for transformers' own wrapper."""
    wrapper = importlib.import_module("transformers.models.timm_wrapper.modeling_timm_wrapper")
    timm = types.SimpleNamespace(create_model=lambda _, pretrained, num_classes: Tiny(num_classes))
    monkeypatch.setattr(wrapper, "timm", timm, raising=False)
    monkeypatch.setattr(wrapper, "requires_backends", lambda *_: None)
    folder = timm_folder(tmp_path, module := zoo.randomised(Tiny(3)), "tiny")
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(QplanError, match="pip install timm"):
        load(source(folder), 8)
    monkeypatch.setitem(sys.modules, "timm", timm)
    model, x = load(source(folder), 8), torch.randn(1, 3, 32, 32)
    assert [*map(str, model.inputs)] == ["pixel_values=float32[1,3,32,32]"]
    torch.testing.assert_close(model.eager({"pixel_values": x}).logits, module(x))


def test_a_timm_model_classifies_a_file_as_timm_does(tmp_path):
    timm = pytest.importorskip("timm")
    module = zoo.randomised(timm.create_model("test_resnet", num_classes=3))
    folder, file = timm_folder(tmp_path, module, "test_resnet"), photograph(tmp_path / "photo.png", 1)
    transform = timm.data.create_transform(
        (3, 32, 32), crop_pct=0.8, interpolation="bicubic", mean=0.5, std=0.25
    )
    expected = module(transform(Image.open(file))[None])[0].tolist()
    guesses = api.load(api.compile(folder, output=tmp_path / "build", **ON_ORT)).classify(file)
    assert {each.label: each.score for each in guesses} == pytest.approx(
        dict(zip("abc", expected, strict=True)), rel=1e-4
    )
