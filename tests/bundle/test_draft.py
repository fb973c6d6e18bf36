import json
import shutil

import pytest
import zoo
from harness import THREE_ENGINES, ZOO, qplan, refusal, run_py

from qplan.runtime import Bundle
from qplan.runtime.generation.sampling import Sampler, Sampling


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_draft_is_a_whole_bundle_inside_the_main_one(decoder_folder, tmp_path):
    options = ["--target", THREE_ENGINES, "--split", "ort:2,ov", "--weights", "int8"]
    result = qplan("compile", decoder_folder("llama"), "--draft", decoder_folder("gpt2"), *options)
    assert "for the draft" in result.stdout, result.stderr
    outer, inner = (
        json.loads((tmp_path / name / "manifest.json").read_text()) for name in ("build", "build/draft")
    )
    assert (outer["decoder"]["draft"], inner["decoder"]["draft"]) == ("draft", None)
    assert (outer["decoder"]["speculation"], inner["decoder"]["speculation"]) == (True, False)
    assert inner["quality"]["kl_limit"] is None
    assert all(outer["workload"][key] == inner["workload"][key] for key in ("weights", "max_context"))
    assert {f"draft/{name}" for name in (*inner["files"], "manifest.json")} < outer["files"].keys()
    assert outer["draft"]["quality"] == inner["quality"]
    for name in ("build", "build/draft"):
        assert run_py(tmp_path / name, "check").returncode == 0
    assert (
        qplan("compile", decoder_folder("gpt2"), "--target", THREE_ENGINES, "--split", "ort").exit_code == 0
    )
    assert not (tmp_path / "build/draft").exists()


def test_the_drafts_memory_counts_against_the_device(decoder_folder, tmp_path):
    (target := tmp_path / "edge.yaml").write_text("devices: {cpu: {backend: onnx}}")
    command = ["plan", decoder_folder("gpt2"), "--target", target, "--json"]
    alone = json.loads(qplan(*command).stdout)["prediction"]["memory_bytes"]["cpu"]
    target.write_text(f"devices: {{cpu: {{backend: onnx, memory: {alone + 1000} B}}}}")
    assert qplan(*command).exit_code == 0
    assert "the draft's share" in refusal(qplan(*command, "--draft", decoder_folder("gpt2")), status=3)


def test_a_draft_with_the_same_tokenizer_may_pad_its_table_differently(decoder_folder):
    (wider := zoo.decoder("gpt2")).resize_token_embeddings(400, mean_resizing=False)
    wider.save_pretrained("wider")
    zoo.tokenizer().save_pretrained("wider")
    options = [decoder_folder("llama"), "--draft", "wider", "--target", THREE_ENGINES, "--split", "ort"]
    assert qplan("plan", *options).exit_code == qplan("compile", *options).exit_code == 0
    draft, sampler = Bundle("build").draft, Sampler(Sampling())
    assert len(draft.propose([5, 300], 3, sampler, 0)) == 3


def test_a_draft_that_does_not_match_is_refused_before_tracing(decoder_folder, tmp_path):
    def refused(*arguments):
        result = qplan("compile", *arguments)
        assert "tracing" not in result.stderr
        return refusal(result)

    llama = decoder_folder("llama")
    zoo.bert().save_pretrained("bert")
    assert "bert: it does not generate text" in refused(llama, "--draft", "bert")
    assert "does not generate text" in refused(f"{ZOO}:Mlp", "--input", zoo.Mlp.inputs[0], "--draft", llama)

    (wider := zoo.decoder("gpt2")).resize_token_embeddings(400, mean_resizing=False)
    wider.save_pretrained("wider")
    assert "it has 400 tokens" in refused(llama, "--draft", "wider")

    file = shutil.copytree(llama, tmp_path / "shuffled") / "tokenizer.json"
    data = json.loads(file.read_text())
    ids = data["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    file.write_text(json.dumps(data))
    assert "stand for other text" in refused(llama, "--draft", "shuffled")
