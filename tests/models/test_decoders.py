"""Each family of transformers decoders against eager PyTorch. docs/models.md lists what passes here."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import zoo
from families import ON_ENGINES, ON_ONE_ENGINE, RECURRENT, REFUSED, SPLIT, SWITCH, WINDOW
from harness import DEVICES, ROOT, assert_close, executor_of, planned, run_apart
from sequences import Sequences, tokens

from qplan.errors import QplanError
from qplan.passes.load import Source, load
from qplan.runtime import Bundle, BundleError
from qplan.runtime.format.manifest import read_manifest

# The cut falls inside the first block, so the caches of a windowed and a full layer part ways.
WAYS = [*DEVICES.values(), "ort:2,tvm:1,ov"]


def generate_each(run, prompts, count, batch):
    model, options = run.load(), {"max_new_tokens": count, "ignore_eos": True, "keep_logits": True}
    answers = [model.generate(each, **options) for each in prompts]
    answers += model.generate_batch(prompts, **options) if batch else []
    return [(found.ids, found.logits) for found in answers]


def assert_generates(folder, module, prompts=(1, WINDOW - 1, WINDOW, WINDOW + 1, 40), count=9, batch=False):
    """Every step's logits, against those of PyTorch on the whole text."""
    given = [np.random.default_rng(size).integers(2, zoo.VOCABULARY, size).tolist() for size in prompts]
    found = run_apart(folder, generate_each, given, count, batch)
    for prompt, (ids, logits) in zip(given * (1 + batch), found, strict=True):
        with torch.no_grad():
            expected = module(torch.tensor([prompt + ids[:-1]]), use_cache=False).logits
        assert len(ids) == count
        assert_close(logits, expected[0, len(prompt) - 1 :].numpy())


@pytest.mark.parametrize("name", ON_ENGINES)
def test_a_family_matches_on_each_back_end_and_split(name, decoder_bundle):
    module = zoo.decoder(name)
    for way in WAYS:
        assert_generates(decoder_bundle(name, way), module)


@pytest.mark.parametrize(
    ("name", "way"),
    [
        *(("qwen3_5", way) for way in DEVICES.values()),
        ("nemotron_h", "tvm:2,ort:1,ov"),
        ("mamba", "ov:2,tvm:1,ort"),
    ],
)
def test_a_recurrent_family_matches_past_its_chunks_alone_and_in_a_batch(name, way, decoder_bundle):
    folder = decoder_bundle(name, way)
    assert all(stage.recurrent_states for stage in read_manifest(folder).stages)
    assert_generates(folder, zoo.decoder(name), (1, 7, 70), count=5, batch=True)


@pytest.mark.parametrize("name", SPLIT)
def test_newer_attention_matches_on_each_back_end_alone_and_in_a_batch(name, decoder_bundle):
    """Gemma 4's cuts part its shared keys and values from the blocks that read them."""
    folder = decoder_bundle(name, "ort:7,ov:8,tvm" if name == "gemma4" else "ort:2,ov:2,tvm")
    assert all(stage.kv_caches for stage in read_manifest(folder).stages)
    assert_generates(folder, zoo.decoder(name), (1, 2 * WINDOW - 2, 150), count=5, batch=True)


@pytest.mark.parametrize("name", ON_ONE_ENGINE)
def test_other_families_match_unaided(name, decoder_bundle):
    assert_generates(decoder_bundle(name, "ort"), zoo.decoder(name))


def test_another_mixture_of_experts_matches_on_tvm(decoder_bundle):
    assert_generates(decoder_bundle("qwen3_moe", "tvm"), zoo.decoder("qwen3_moe"))


@pytest.mark.parametrize("name", REFUSED)
def test_other_state_is_refused_by_feature_and_module(name, decoder_folder):
    with pytest.raises(QplanError, match=re.escape(REFUSED[name].features)):
        planned(decoder_folder(name))


@pytest.mark.parametrize("name", ["phi3", "llama_dynamic"])
def test_the_context_ends_where_rope_would_change(name, decoder_bundle):
    folder = decoder_bundle(name, "ort")
    assert f"changes its frequencies past {SWITCH} tokens" in (folder / "manifest.json").read_text()
    assert_generates(folder, zoo.decoder(name), [SWITCH], count=1)
    with pytest.raises(BundleError, match=f"context holds {SWITCH}"):
        Bundle(folder).generate([2] * (SWITCH + 1))


def test_prompts_batched_interleaved_or_in_turn_each_equal_that_prompt_alone(decoder_bundle):
    folder, prompts = decoder_bundle("lfm2", WAYS[-1]), [tokens(3, 0), tokens(11, 1)]
    options = {"max_new_tokens": 6, "ignore_eos": True, "keep_logits": True}
    alone, bundle = [Bundle(folder).generate(prompt, **options) for prompt in prompts], Bundle(folder)
    for found in (
        bundle.generate_batch(prompts, **options),
        [bundle.generate(p, **options) for p in prompts],
    ):
        for answer, expected in zip(found, alone, strict=True):
            assert_close(answer.logits, expected.logits)
    turns = Sequences("lfm2", folder)
    for position in range(-1, 3):
        for slot, prompt in enumerate(prompts):
            turns.step((slot, 0, prompt) if position < 0 else (slot, len(prompt) + position, [7]))


def test_logits_that_are_not_finite_name_the_first_stage_to_go_wrong(decoder_bundle):
    executor = executor_of(Bundle(decoder_bundle("gemma2", WAYS[-1])))
    executor.prefill(0, tokens(4, 0))
    state = executor.export_state(0)
    state["layers.1.self_attn.values"][:] = np.inf
    executor.import_state(0, state, 4)
    with pytest.raises(BundleError, match=r"stage ov\.3-6 .* gave NaN or infinity"):
        executor.prefill(0, [5], 4)


def test_a_tied_table_on_two_devices_is_in_both_budgets(decoder_bundle):
    def weights(way):
        record = json.loads((decoder_bundle("llama3", way) / "manifest.json").read_text())
        return {name: device["weights"] for name, device in record["memory"].items()}

    module, (whole,), parts = zoo.decoder("llama3"), weights("ort").values(), weights(WAYS[-1])
    table, rope = 4 * module.lm_head.weight.numel(), 4 * zoo.POSITIONS * module.config.head_dim
    assert whole == 4 * module.num_parameters() + rope
    assert sum(parts.values()) == whole + table + rope
    assert min(parts["ort"], parts["ov"]) > table


def test_the_docs_list_exactly_these():
    tables = (
        [f"| {family.config} | {family.features} |" for family in families.values()]
        for families in (ON_ENGINES, SPLIT, RECURRENT, ON_ONE_ENGINE, REFUSED)
    )
    page = (ROOT / "docs/models.md").read_text(encoding="utf-8")
    found = re.findall(r"^\| family \|.*\n\|---\|---\|\n((?:\|.*\n)+)", page, re.MULTILINE)
    assert [table.splitlines() for table in found] == list(tables)


def test_a_folder_neither_names_its_kernel_nor_hides_a_pointer(decoder_folder, tmp_path):
    folder = shutil.copytree(decoder_folder("llama"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"attn_implementation": "flash_attention_2"}))
    assert load(Source(str(folder)), 8).tokenizer_json
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(QplanError, match="Git LFS pointer"):
        load(Source(str(folder)), 8)
