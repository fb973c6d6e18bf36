"""Tensor-parallel groups on TVM against eager PyTorch, and what a compile does for each member."""

import dataclasses
import functools
import json
import platform
import shutil
from unittest import mock

import encoder_decoders
import harness
import numpy as np
import pytest
import torch
import transformers
import vision_models
import zoo
from fleet import write_target
from harness import ZOO, assert_close, eager, qplan, refusal, run_apart, run_py, source, target_with

from qplan.build.cache import stages
from qplan.compiler import plan_model
from qplan.data.plan import Search
from qplan.data.request import Options
from qplan.errors import MismatchError, QplanError
from qplan.passes.shard import member
from qplan.runtime import BundleError
from qplan.runtime.format.manifest import read_manifest

SPEEDS = {"a": 3, "b": 2, "c": 4, "d": 2, "e": 1}
ONE_LAYER = "ort:2,a+b:1,ort"  # the first feed-forward layer, which is quick to build


def board(folder, **changes):
    """Devices so slow that their shares follow their figures, and not the fixed costs of a tiny model."""
    devices = {
        name: {"backend": "tvm", "peak_flops": f"{speed}0 MFLOP/s", "bandwidth": f"{speed}0 MB/s"}
        | changes.get(name, {})
        for name, speed in SPEEDS.items()
    }
    workload = {"prompt_tokens": 16, "new_tokens": 8, "max_context": 96}
    return write_target(folder / "board.yaml", {}, devices | {"ort": {"backend": "onnx"}}, workload=workload)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return board(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """One block, whose heads are whole blocks of a rotation."""
    sizes = {"hidden_size": 128, "intermediate_size": 768, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=zoo.VOCABULARY, tie_word_embeddings=True, **sizes)
    zoo.randomised(transformers.LlamaForCausalLM(config)).save_pretrained(
        folder := tmp_path_factory.mktemp("m")
    )
    return folder


@pytest.fixture(scope="module")
def quantised(wide, target, compile_once):
    return compile_once(wide, "a+b", target=target, weights="int4", kl=10.0)


def generate_each(run, prompts):
    model, options = run.load(), {"max_new_tokens": 5, "ignore_eos": True, "keep_logits": True}
    answers = [
        *(model.generate(each, **options) for each in prompts),
        *model.generate_batch(prompts, **options),
    ]
    return [(found.ids, found.logits) for found in answers]


def answers(bundle):
    """Each prompt's ids and logits alone, and then each one's in a batch."""
    prompts = [np.random.default_rng(size).integers(2, zoo.VOCABULARY, size).tolist() for size in (1, 9, 70)]
    return [*zip(prompts * 2, run_apart(bundle, generate_each, prompts), strict=True)]


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("llama", "a+b+c+d+e:2,ort"),  # the table and six heads on two KV heads, for five members
        ("qwen3_moe", "ort:2,a+b+c+d"),  # eight experts and the logits, for four
        ("qwen3_5", "ort:1,a+c+e:1,ort"),  # a gated delta net of four heads, for three
    ],
)
def test_a_group_in_a_pipeline_matches_alone_and_in_a_batch(
    name, split, decoder_folder, compile_once, target
):
    bundle, module = compile_once(decoder_folder(name), split, target=target), zoo.decoder(name)
    record = json.loads((bundle / "manifest.json").read_text())
    (group,) = (stage for stage in record["plan"]["decode"] if stage.get("shares"))
    assert len(group["devices"]) == split.count("+") + 1
    assert max(group["shares"]) > 1.2 * min(group["shares"])
    assert {stage["device"] for stage in record["verification"]["stages"]} == {*group["devices"], "ort"}
    for prompt, (ids, logits) in answers(bundle):
        (expected,) = eager(lambda x: module(x, use_cache=False).logits, [prompt + ids[:-1]])
        assert_close(logits, expected[0, len(prompt) - 1 :])


def test_a_quantised_group_divides_its_cache_and_gives_the_same_bits_in_a_batch(quantised):
    heads = [[spec.kv_heads for spec in stage.kv_caches] for stage in read_manifest(quantised).stages]
    assert heads == [[1], [1]]
    found = [logits for _, (_, logits) in answers(quantised)]
    np.testing.assert_array_equal(found[:3], found[3:])


def test_a_members_files_and_rank_are_sealed(quantised, tmp_path):
    bundle = shutil.copytree(quantised, tmp_path / "bundle")
    library = bundle / read_manifest(bundle).stages[1].file
    library.write_bytes(library.read_bytes()[:-1] + b"?")
    assert library.name in refusal(run_py(bundle, "check"))

    record = json.loads((bundle / "manifest.json").read_text())
    for stage in record["stages"]:
        stage["members"].reverse()
    (bundle / "manifest.json").write_text(json.dumps(record))
    with pytest.raises(BundleError, match=r"stages\[0\]"):
        read_manifest(bundle)


def test_diff_shows_a_change_of_members_or_of_shares(wide, target, tmp_path):
    def saved(name, split, file):
        (tmp_path / name).write_text(qplan("plan", wide, "--target", file, "--split", split, "--json").stdout)
        return tmp_path / name

    first, quicker = saved("first.json", "a+b", target), board(tmp_path, b={"bandwidth": "90 MB/s"})
    assert "shares of a+b" in qplan("diff", first, saved("second.json", "a+b", quicker)).stdout
    assert "a+c (tvm)" in qplan("diff", first, saved("third.json", "a+c", target)).stdout


def test_verification_fails_if_a_follower_has_wrong_weights(wide, target, compile_once, monkeypatch):
    def from_the_start(weight, dim, places):
        """Its own values, with the scales of the leader's rows."""
        own = part_of(weight, dim, places)
        return own if dim else dataclasses.replace(own, scales=weight.scales[: len(places)])

    part_of = member.part_of
    monkeypatch.setattr(member, "part_of", from_the_start)
    with pytest.raises(MismatchError, match="differ from PyTorch with the stored weights"):
        compile_once(wide, ONE_LAYER, target=target, weights="int4", kl=10.0)


def test_verification_fails_if_an_exchange_loses_a_term(wide, target, compile_once, monkeypatch):
    def without_followers(self, new, term, sizes):
        return summed(self, new, None if self._rank else term, sizes)

    summed = member.MemberRewriter._sum
    monkeypatch.setattr(member.MemberRewriter, "_sum", without_followers)
    with pytest.raises(MismatchError, match="differ from PyTorch"):
        compile_once(wide, ONE_LAYER, target=target)


def test_x86_and_arm_agree_at_near_ties_and_the_cache_knows_a_members_peers(
    compile_once, tmp_path, monkeypatch
):
    """All experts are equal, so any choice is right, unless two members make different ones."""
    module = zoo.decoder("qwen3_moe")
    mixture = module.model.layers[0].mlp
    with torch.no_grad():
        for weight in mixture.experts.parameters():
            weight.copy_(weight[:1].clone())
        mixture.gate.weight.copy_(mixture.gate.weight[:1] + 1e-7 * mixture.gate.weight)
    module.save_pretrained(tmp_path / "model")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(harness, "Options", functools.partial(Options, build_cache=True))
    monkeypatch.setattr(stages, "write_stage", emit := mock.Mock(wraps=stages.write_stage))

    def emitted():
        return [call.args[3].name for call in emit.call_args_list]

    def build(**changes):
        emit.reset_mock()
        bundle = compile_once(tmp_path / "model", ONE_LAYER, target=board(tmp_path, b=changes))
        return json.loads((bundle / "manifest.json").read_text())["verification"]["stages"]

    foreign = "aarch64-v8.2-dotprod" if platform.machine() == "x86_64" else "x86-64-v3"
    names = [stage["stage"] for stage in build()]
    found = [(stage["stage"], stage["how"]) for stage in build(arch=foreign)]
    assert found == [*zip(names, ["itself", "itself", "twin", "itself"], strict=True)]
    assert emitted() == ["a", "b"]
    monkeypatch.setattr(stages, "round_alike", lambda _: True)
    with pytest.raises(MismatchError):
        build(arch=foreign, tdp="8 W")
    assert emitted() == ["b"]


def test_other_kinds_of_model_are_refused_with_the_cause_and_a_cure(target, tmp_path):
    seeing = tmp_path / "seeing"
    vision_models.saved("llava", seeing)
    encoder_decoders.save("bart", tmp_path / "bart")
    for model, cause in [
        (source(seeing), "it reads images, unless you add --text-only"),
        (source(tmp_path / "bart"), "it has an encoder ahead of its decoder"),
        (source(f"{ZOO}:Mlp", zoo.Mlp.inputs), "it is not a decoder"),
    ]:
        with pytest.raises(QplanError, match=f"since {cause}; write a,b for a pipeline"):
            plan_model(model, target_with(target), Search("a+b"))
