"""A checkpoint's own multi-token prediction head, as the draft of speculative decoding."""

import copy
import json
import re

import numpy as np
import pytest
import torch
import vision_models
import zoo
from fleet import Fleet, loopback, write_target
from harness import THREE_ENGINES, assert_close, executor_of, qplan, refusal, run_py
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from sequences import tokens
from transformers.modeling_layers import MtpModel

from qplan.runtime import Bundle, Links
from qplan.runtime.executor.hidden_states import FIRST, RECENT, HiddenRows
from qplan.runtime.generation.speculation.head import MtpDraft
from qplan.runtime.generation.speculation.pacing import Pacer

OPTIONS = {"max_new_tokens": 10, "ignore_eos": True}
# From transformers' names for a head's weights to those of published checkpoints.
_QWEN = {
    r"layers\.0\.eh_proj": "mtp.fc",
    r"layers\.0\.enorm": "mtp.pre_fc_norm_embedding",
    r"layers\.0\.hnorm": "mtp.pre_fc_norm_hidden",
    r"layers\.0\.post_norm": "mtp.norm",
    r"layers\.0\.mtp_block": "mtp.layers.0",
}


def with_head(model, folder, dtype=torch.float32):
    """Adds a random head to the Qwen3.5 that is saved there, as its publisher does. Returns the head."""
    model = copy.deepcopy(model)
    text = model.config.get_text_config()
    text.num_mtp_layers, text.mtp_layer_types = 1, ["full_attention"]
    head, weights = MtpModel(model, 1).eval(), load_file(file := folder / "model.safetensors")
    zoo.randomised(head.layers)
    for name, weight in head.state_dict().items():
        for own, published in _QWEN.items():
            if re.match(own, name):
                weights[re.sub(own, published, name)] = weight.to(dtype)
    save_file(weights, file, {"format": "pt"})
    config = json.loads((file := folder / "config.json").read_text())
    config.get("text_config", config)["mtp_num_hidden_layers"] = 1
    file.write_text(json.dumps(config))
    return head


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    (model := zoo.decoder("qwen3_5")).save_pretrained(folder := tmp_path_factory.mktemp("qwen"))
    return folder, model, with_head(model, folder)


@pytest.fixture
def drafts(monkeypatch):
    """Has every pass draft three tokens. Lists each text, with the logits of those."""
    seen, propose = [], MtpDraft.propose

    def watched(self, text, count, sampler, index):
        logits = []

        class Greedy:
            def choose(self, row, _):
                logits.append(row.copy())
                return int(row.argmax())

        drafted = propose(self, text, count, Greedy(), index)
        seen.append((list(text), np.array(logits)))
        return drafted

    monkeypatch.setattr(MtpDraft, "propose", watched)
    monkeypatch.setattr(Pacer, "choose", lambda _, offer, *rest: (len(rest), min(len(offer.chances), 3)))
    monkeypatch.setattr(Pacer, "note_draft", lambda *_: None)
    return seen


@torch.no_grad()
def drafted_by_pytorch(model, head, text, drafted):
    """The head's logits after the text, and after each of its own tokens."""
    hidden = model.get_decoder()(input_ids=torch.tensor([text[:-1]])).last_hidden_state
    ids, rows = list(text[1:]), []
    for token in drafted:
        positions = torch.arange(len(ids)).expand(3, 1, -1)
        own = head.forward_layer(0, hidden, positions, None, input_ids=torch.tensor([ids]))[:, -1:]
        rows.append(model.lm_head(own)[0, 0].numpy())
        ids, hidden = [*ids, token], torch.cat([hidden, own], 1)
    return np.array(rows)


def assert_drafts_as_pytorch(bundle, model, head, drafts, tolerance=1e-4):
    plain = bundle.generate(prompt := [each % 200 for each in tokens(20, 0)], speculation=False, **OPTIONS)
    found = bundle.generate(prompt, speculation=True, **OPTIONS)
    assert (found.ids, found.speculation.sources) == (plain.ids, ["draft"])
    assert len(drafts) > 4
    for text, logits in drafts:
        assert_close(logits, drafted_by_pytorch(model, head, text, logits.argmax(1).tolist()), tolerance)


def compiled(folder, output, *options):
    result = qplan("compile", folder, "--draft", "mtp", "-o", output, *options)
    assert result.exit_code == 0, result.stderr
    return output


def test_it_drafts_what_transformers_does(saved, drafts, tmp_path):
    folder = compiled(saved[0], tmp_path / "build", "--target", THREE_ENGINES, "--split", "ov:2,ort")
    assert_drafts_as_pytorch(Bundle(folder), *saved[1:], drafts)
    assert run_py(folder, "check").returncode == 0


def test_quantising_keeps_the_hidden_states_that_it_reads(saved, drafts, tmp_path):
    options = "--target", THREE_ENGINES, "--split", "tvm", "--weights", "int8"
    folder = compiled(saved[0], tmp_path / "build", *options)
    assert_drafts_as_pytorch(Bundle(folder), *saved[1:], drafts, 0.15)


def test_a_worker_sends_the_hidden_states_back(saved, drafts, tmp_path):
    devices = {"here": {"backend": "onnx"}, "far": {"host": "far", "backend": "onnx"}}
    target = write_target(tmp_path / "edge.yaml", loopback("far"), devices)
    folder = compiled(saved[0], tmp_path / "build", "--target", target, "--split", "here:2,far")
    with Fleet(folder), Bundle(folder, links=Links()) as bundle:
        assert_drafts_as_pytorch(bundle, *saved[1:], drafts)


def test_the_published_wrapper_has_its_head_and_its_tower(drafts, tmp_path):
    model = vision_models.built("qwen3_5")[0]
    head = with_head(model, folder := vision_models.saved("qwen3_5", tmp_path / "qwen"))
    bundle = Bundle(compiled(folder, tmp_path / "build", "--target", THREE_ENGINES, "--split", "ort"))
    assert_drafts_as_pytorch(bundle, model, head, drafts)
    options = {"images": [vision_models.picture(32, 48)], **OPTIONS}
    answers = [bundle.generate("What?", speculation=each, **options) for each in (False, True)]
    assert answers[0].ids == answers[1].ids and answers[1].speculation.drafted


def test_a_head_that_is_right_has_its_tokens_accepted(drafts, tmp_path):
    """Both are made to predict from the last token alone, and in the same way."""
    model = zoo.decoder("qwen3_5")
    model.save_pretrained(folder := tmp_path / "qwen")
    with_head(model, folder)
    weights = load_file(file := folder / "model.safetensors")
    for name in filter(re.compile(r"(o|out|down)_proj|pre_fc_norm").search, weights):
        weights[name].zero_()  # a norm's weight is added to 1
    width = model.config.hidden_size
    weights |= {
        "mtp.fc.weight": torch.eye(width, 2 * width),
        "mtp.norm.weight": weights["model.norm.weight"] + 0,
    }
    save_file(weights, file, {"format": "pt"})
    bundle = Bundle(compiled(folder, tmp_path / "build", "--target", THREE_ENGINES, "--split", "ort"))
    found = bundle.generate(prompt := tokens(300, 0), max_new_tokens=21, ignore_eos=True)  # past the ring
    assert (found.speculation.passes, found.speculation.accepted) == (5, 15)
    assert found.ids == bundle.generate(prompt, max_new_tokens=21, ignore_eos=True, speculation=False).ids
    executor = executor_of(bundle)
    executor.free(0)
    assert executor.hidden_rows(0) is None


def test_a_plan_says_that_there_is_a_head_and_counts_it(saved):
    command = "plan", saved[0] / "config.json", "--target", THREE_ENGINES, "--json"
    assert "--draft mtp" in qplan(*command).stdout
    assert json.loads(qplan(*command, "--draft", "mtp").stdout)["draft"]["prediction"]["memory_bytes"]


def test_a_head_that_is_missing_or_quantised_is_refused(saved, decoder_folder, tmp_path):
    def refused(folder):
        return refusal(qplan("compile", folder, "--draft", "mtp", "--target", THREE_ENGINES))

    assert "names no multi-token prediction head" in refused(decoder_folder("llama"))
    saved[1].save_pretrained(tmp_path)
    with_head(saved[1], tmp_path, torch.float8_e4m3fn)
    assert "its MTP head is quantised (F8_E4M3)" in refused(tmp_path)
    weights = load_file(file := tmp_path / "model.safetensors")
    save_file({name: x for name, x in weights.items() if not name.startswith("mtp")}, file, {"format": "pt"})
    assert "no safetensors file of it holds an MTP head" in refused(tmp_path)


@given(st.lists(st.tuples(st.integers(0, 300), st.integers(1, 300)), min_size=1, max_size=6))
def test_the_rows_that_are_held_are_the_latest_of_their_positions(moves):
    rows, history = HiddenRows(1), []
    for number, (back, count) in enumerate(moves):
        position = max(len(history) - back, 0)
        history[position:] = [1000 * number + index for index in range(count)]
        rows.note(position, np.array(history[position:], np.float32)[:, None])
        held = rows.held(len(history))
        assert rows.take(held)[:, 0].tolist() == [history[each] for each in held]
        assert held == sorted(set(held)) and len(held) <= FIRST + RECENT
        assert {*range(len(history))[-min(count, RECENT) :], *range(len(history))[:FIRST]} <= set(held)
