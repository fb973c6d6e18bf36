"""LoRA adapters. The reference is peft's own model, with the adapter not merged."""

import json
import shutil

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
import zoo
from harness import THREE_ENGINES, ZOO, assert_close, qplan, source

import qplan as api
from qplan.build.cache.job import CompileJob
from qplan.data.plan import Search
from qplan.data.request import Options, Source
from qplan.errors import QplanError
from qplan.passes.lazy import LazyWeight
from qplan.passes.load import load
from qplan.target import load_target

IDS = torch.arange(2, 11)[None]
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def trained(base, folder=None, **settings):
    """`base` with an adapter whose weights have all moved from where they began."""
    torch.manual_seed(0)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "down_proj"], **settings}
    model = peft.get_peft_model(base, peft.LoraConfig(**settings)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    if folder:
        model.save_pretrained(folder)
    return model


def opened(folder, kind=transformers.AutoModelForCausalLM, **options):
    return kind.from_pretrained(folder, attn_implementation="eager", **options)


@torch.no_grad()
def assert_same(model, expected):
    found = model.eager({"ids": IDS}) if model.generates else model.eager({"input_ids": IDS}).logits
    assert_close(found.numpy(), expected(input_ids=IDS).logits.numpy())


def edit(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


@pytest.fixture(scope="module")
def lora(decoder_folder, tmp_path_factory):
    """The base's folder, the adapter's, and the two as one model."""
    base, folder = decoder_folder("llama"), tmp_path_factory.mktemp("lora")
    return base, folder, trained(opened(base), folder, task_type="CAUSAL_LM")


@pytest.mark.parametrize("way", ["beside", "beside a .bin", "folder", "option", "both", "module", "peft"])
def test_each_way_of_giving_an_adapter(way, lora, tmp_path):
    base, adapter, expected = lora
    shutil.copytree(base, tmp_path, dirs_exist_ok=True)
    shutil.copytree(adapter, tmp_path, dirs_exist_ok=True)
    if way.endswith(".bin"):
        for name, old in (("model.safetensors", "pytorch_model.bin"), (WEIGHTS, "adapter_model.bin")):
            torch.save(safetensors.torch.load_file(tmp_path / name), tmp_path / old)
            (tmp_path / name).unlink()
    given = {
        "folder": source(adapter),
        "option": source(base, adapter=str(adapter)),
        "both": source(tmp_path, adapter=str(tmp_path)),
        "module": Source("llama", module=opened(base), adapter=str(adapter)),
        "peft": Source("llama", module=expected),
    }.get(way, source(tmp_path))
    assert_same(model := load(given, 8), expected)
    assert sum("LoRA adapter" in note for note in model.notes) == 1
    assert bool(model.tokenizer_json) == (given.module is None)
    with pytest.raises(AssertionError):
        assert_same(load(source(base), 8), expected)


@pytest.mark.parametrize(
    ("name", "settings", "lazy"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"v_proj": 2}}, True),
        ("llama", {"use_dora": True}, True),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True, "lora_bias": True}, True),
        ("gpt2", {"target_modules": ["c_fc"], "fan_in_fan_out": True, "bias": "all"}, True),
        ("gemma2", {"target_modules": ["embed_tokens"]}, False),  # tied to the head, which must not change
        ("gemma2", {"modules_to_save": ["lm_head", "norm"]}, False),
        ("gemma2", {"trainable_token_indices": [3, 4]}, False),
        ("llama", {"init_lora_weights": "pissa"}, False),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}, False),
    ],
    ids=str,
)
def test_each_kind_of_lora(name, settings, lazy, decoder_folder, tmp_path):
    expected = trained(opened(decoder_folder(name)), tmp_path, **settings)
    assert_same(model := load(source(tmp_path), 8), expected)
    assert_same(model, expected)  # reading a weight merges nothing twice
    assert all(isinstance(x, LazyWeight) for x in model.module.parameters() if x.ndim > 1) == lazy


def test_added_tokens_come_with_their_rows_and_their_tokenizer(decoder_folder, tmp_path):
    base, tokenizer = opened(decoder_folder("llama")), zoo.tokenizer()
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(tmp_path)
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    expected = trained(base, tmp_path)
    assert_same(model := load(source(tmp_path), 8), expected)
    assert (model.vocabulary, "<tool>" in model.tokenizer_json) == (zoo.VOCABULARY + 1, True)


def test_a_classifier_on_a_language_model_has_its_trained_head(decoder_folder, tmp_path):
    base = opened(decoder_folder("llama"), transformers.AutoModelForSequenceClassification, num_labels=5)
    expected = trained(base, tmp_path, task_type="SEQ_CLS")
    assert_same(load(source(tmp_path), 8), expected)
    assert load(source(tmp_path), 8, weights=False).module.score.out_features == 5
    weights = safetensors.torch.load_file(tmp_path / WEIGHTS)
    safetensors.torch.save_file({k: x for k, x in weights.items() if "score" not in k}, tmp_path / WEIGHTS)
    edit(tmp_path / CONFIG, modules_to_save=None)
    with pytest.raises(QplanError, match=r"score\.weight, which would be left random"):
        load(source(tmp_path), 8)


def test_an_adapter_beside_a_plain_modules_weights(tmp_path):
    safetensors.torch.save_file(zoo.Mlp().state_dict(), tmp_path / "net.safetensors")
    expected, x = trained(zoo.Mlp(), tmp_path, target_modules=["second"]), torch.randn(2, 12)
    model = load(source(tmp_path, zoo.Mlp.inputs, model_class=f"{ZOO}:Mlp"), 8)
    torch.testing.assert_close(model.eager({"x": x}), expected(x))


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"peft_type": "PROMPT_TUNING"}, "type PROMPT_TUNING"),
        ({"target_modules": ["q_proj"]}, "no place for .* such as .*down_proj"),
        ({"target_modules": ["q_proj", "down_proj", "v_proj"]}, "lacks .* such as .*v_proj"),
        ({"target_modules": ["absent"]}, "does not fit"),
        ({"r": 5}, "does not fit .*size mismatch"),
        ({"use_later_method": True}, "does not know its setting `use_later_method`"),
        ({"alora_invocation_tokens": [1]}, "only after certain tokens"),
        ({"megatron_config": {"a": 1}}, "imports a module"),
        ({"base_model_name_or_path": "/absent/on/this/machine"}, "adapter for /absent.*--adapter"),
        ({"base_model_name_or_path": None}, "names no base model"),
    ],
    ids=str,
)
def test_an_adapter_that_would_not_be_merged_whole_is_refused(settings, told, lora, tmp_path):
    edit(shutil.copytree(lora[1], tmp_path / "lora") / CONFIG, **settings)
    with pytest.raises(QplanError, match=told):
        load(source(tmp_path / "lora"), 8)


@pytest.mark.parametrize(
    ("damage", "told"),
    [
        (shutil.rmtree, "no such folder"),
        (lambda folder: (folder / CONFIG).unlink(), f"has no {CONFIG}"),
        (lambda folder: (folder / CONFIG).write_text("{"), "not valid JSON"),
        (lambda folder: (folder / WEIGHTS).unlink(), "no weights"),
        (lambda folder: (folder / WEIGHTS).write_text("version https://git-lfs"), "git lfs pull"),
        (lambda folder: safetensors.torch.save_file({"a": torch.ones(1) / 0}, folder / WEIGHTS), "infinity"),
    ],
)
def test_a_damaged_adapter_is_named(damage, told, lora, tmp_path):
    damage(folder := shutil.copytree(lora[1], tmp_path / "lora"))
    with pytest.raises(QplanError, match=told):
        load(source(lora[0], adapter=str(folder)), 8)


@pytest.mark.parametrize("changed", [f"lora/{WEIGHTS}", f"lora/{CONFIG}", "base/model.safetensors"])
@pytest.mark.parametrize("by_option", [False, True])
def test_the_build_cache_keys_on_the_adapter_and_its_base(changed, by_option, lora, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    base, folder = shutil.copytree(lora[0], tmp_path / "base"), shutil.copytree(lora[1], tmp_path / "lora")
    edit(folder / CONFIG, base_model_name_or_path=str(base))
    given = source(base, adapter=str(folder)) if by_option else source(folder)

    def key():
        job = CompileJob(given, load_target(THREE_ENGINES), Search(), Options(build_cache=True))
        return job._bundle_key()

    before = key()
    assert before and before == key()
    (tmp_path / changed).write_bytes((tmp_path / changed).read_bytes() + b" ")
    assert key() not in (before, None)


def test_the_bundle_is_the_adapted_model(lora, tmp_path):
    base, adapter, expected = lora
    given = [base, "--adapter", adapter, "--target", THREE_ENGINES, "--split", "ort"]
    assert "LoRA adapter" in qplan("plan", *given).stdout
    assert qplan("compile", *given, "-o", tmp_path / "build").exit_code == 0
    found = api.load(tmp_path / "build").infer(input_ids=np.array(IDS))["logits"]
    assert_close(found, expected(IDS).logits.detach().numpy())
    manifest = (tmp_path / "build/manifest.json").read_text()
    assert WEIGHTS in json.loads(manifest)["build"]["inputs"]["adapter"]
    assert str(adapter.parent) not in manifest


def test_an_adapters_weights_are_never_passed_over_for_lack_of_their_config(lora, tmp_path):
    shutil.copytree(lora[0], tmp_path, dirs_exist_ok=True)
    shutil.copy(lora[1] / WEIGHTS, tmp_path)
    with pytest.raises(QplanError, match=f"holds an adapter, {WEIGHTS}, but no {CONFIG}"):
        load(source(tmp_path), 8)
