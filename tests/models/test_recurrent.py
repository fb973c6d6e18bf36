"""Recurrent state: what is taken for a scan, and how a state that cannot rewind still goes back."""

import itertools

import numpy as np
import pytest
import torch
import transformers
import zoo
from fleet import Fleet, loopback, write_target
from harness import (
    assert_close,
    eager,
    engines_of,
    executor_of,
    failing,
    plan_model,
    planned,
    source,
    target_with,
)
from sequences import Sequences, model, tokens
from transformers.models.mamba import modeling_mamba

from qplan.data.plan import Search
from qplan.data.profile import Step
from qplan.errors import QplanError
from qplan.passes import scan
from qplan.passes.load import load
from qplan.passes.tasks import CausalLM
from qplan.passes.trace import trace
from qplan.runtime import Bundle, BundleError, Links, Sampling
from qplan.runtime.engines import Chunk
from qplan.runtime.generation.speculation.pacing import Pacer
from qplan.runtime.generation.speculation.speculator import Speculator

OPTIONS = {"max_new_tokens": 12, "ignore_eos": True, "keep_logits": True}
MAMBA = "mamba", "ov:2,tvm:1,ort"


def assert_follows_pytorch(name, prompt, answer):
    expected = eager(lambda ids: model(name)(ids).logits, [prompt + answer.ids[:-1]])[0]
    assert_close(answer.logits, expected[0, len(prompt) - 1 :])


@pytest.mark.parametrize(("by_row", "delta"), [*itertools.product([False, True], repeat=2)])
def test_the_chunked_reference_is_the_recurrence(by_row, delta):
    generator, count, heads = torch.Generator().manual_seed(0), 150, 4
    q, k, v, decay, beta = (
        torch.rand(count, *shape, generator=generator)
        for shape in ((2, 3), (2, 3), (heads, 5), (heads, 3 if by_row else 1), (heads, 1))
    )
    decay, positions = -(decay**8) * 30, torch.cat([torch.arange(140), torch.arange(10)])
    expected, state = [], torch.zeros(heads, 3, 5)
    for token, position in enumerate(positions):
        state = state * decay[token, ..., None].exp() if position else state * 0
        query, key = (x[token].repeat_interleave(2, 0)[..., None] for x in (q, k))
        update = beta[token] * (v[token] - (key * state).sum(1)) if delta else v[token]
        state = state + key * update[:, None]
        expected.append((query * state).sum(1).flatten())
    *operands, beta = (x.flatten(1)[None] for x in (q, k, v, decay, beta))
    found = scan.linear_attention(*operands, beta if delta else None, heads, 2, positions[None])
    assert_close(found[0].numpy(), torch.stack(expected).numpy(), 1e-5)


def test_a_scan_that_only_looks_like_a_known_one_is_refused(decoder_folder, monkeypatch):
    real = modeling_mamba.mamba_selective_scan

    def forgetful(hidden_states, dt, A, B, C, D=None, **options):
        return real(hidden_states, dt, A * 1.1, B, C, D, **options)

    monkeypatch.setattr(modeling_mamba, "mamba_selective_scan", forgetful)
    with pytest.raises(
        QplanError, match=r"layers\.0\.mixer scans its tokens with .* differs from Mamba's scan"
    ):
        planned(decoder_folder("mamba"))
    assert modeling_mamba.mamba_selective_scan is forgetful


def test_an_unknown_scan_in_chunks_is_not_blamed_on_the_context():
    class Chunked(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Embedding(9, 9)

        def forward(self, ids):
            x = self.embed(ids).cumsum(1)
            return x if x.shape[1] <= 16 else x + 1

    module = Chunked()
    with pytest.raises(QplanError, match=r"cumsum.* mixes or counts tokens") as refused:
        trace(CausalLM("net", module, module, vocabulary=9, max_positions=64), 64)
    assert "max_context" not in str(refused.value)


def test_the_published_wrapper_compiles_as_its_text_model(compile_once, tmp_path):
    text = model("qwen3_5")
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=text.config.to_dict(), vision_config=tower)
    whole = transformers.Qwen3_5ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    with pytest.raises(QplanError, match="--text-only"):
        load(source(tmp_path), 8)
    bundle, prompt = Bundle(compile_once(tmp_path, "ort", text_only=True)), tokens(70, 0)
    assert_follows_pytorch("qwen3_5", prompt, bundle.generate(prompt, **OPTIONS))


@pytest.mark.parametrize("way", ["ort", "ov", "tvm"])
def test_it_follows_rewinds_forks_and_imports(way, decoder_bundle):
    sequences = Sequences("qwen3_5", decoder_bundle("qwen3_5", way))
    sequences.wander(calls=20, context=48)
    sequences.step((0, 0, tokens(9, 0)))
    sequences.step((0, 9, tokens(9, 1)))
    sequences.take(1, sequences, 0, 12)  # between a snapshot and the end
    sequences.step((1, 12, [5]), (0, 18, [6]))


def test_it_follows_hand_overs(decoder_folder, compile_once):
    phases = Search(prefill="ov:2,ort", decode="ort:3,ov")
    Sequences("mamba", compile_once(decoder_folder("mamba"), phases)).wander(calls=30, context=40)


def test_tvm_gives_a_token_the_same_bits_in_any_pass(decoder_bundle):
    executor, ids = executor_of(Bundle(decoder_bundle("qwen3_5", "tvm"), slots=2)), tokens(40, 0)
    whole = executor.prefill(0, ids, every_row=True)
    executor.prefill(1, ids[:30])
    mixed = executor.step([*ids[:20], ids[30]], [Chunk(0, 0, 20), Chunk(1, 30, 1)])
    np.testing.assert_array_equal(mixed, whole[[19, 30]])


def test_a_pass_that_fails_halfway_is_run_again_from_the_start(decoder_bundle):
    bundle = Bundle(decoder_bundle(*MAMBA), slots=4)
    sequences = Sequences("mamba", bundle)
    sequences.step((0, 0, tokens(20, 0)))
    with failing(engines_of(bundle)[1]), pytest.raises(BundleError, match="division by zero"):
        sequences.step((0, 20, [5]))
    for engine in engines_of(bundle)[:2]:  # one has moved on, and one is spoilt
        with pytest.raises(BundleError, match="no snapshot of its recurrent state"):
            engine.step({}, [Chunk(0, 20, 1)])
    sequences.step((0, 20, [6]))


def test_a_rejected_draft_costs_only_its_accepted_tokens(decoder_bundle, monkeypatch):
    bundle, prompt, read = Bundle(decoder_bundle(*MAMBA)), tokens(40, 0), []
    plain = bundle.generate(prompt, speculation=False, **OPTIONS)

    def propose(self):
        """Two right tokens and a wrong one, twice in a row and then after a plain step."""
        done = len(self.sequence.ids)
        return "lookup", [*plain.ids[done : done + 2], plain.ids[done + 2] ^ 1] if done in (1, 4, 8) else []

    monkeypatch.setattr(Speculator, "_propose", propose)
    for method in ("note_draft", "note_plain"):
        monkeypatch.setattr(Pacer, method, lambda *_: None)
    engine = engines_of(bundle := Bundle(bundle.folder))[0]
    step = engine.step
    monkeypatch.setattr(engine, "step", lambda given, chunks: read.extend(chunks) or step(given, chunks))
    found = bundle.generate(prompt, speculation=True, **OPTIONS)
    assert (found.ids, found.speculation.accepted) == (plain.ids, 6)
    assert_follows_pytorch("mamba", prompt, found)
    passes = [(0, 40), (40, 4), (40, 3), (43, 4), (43, 4), (47, 4), (47, 4)]
    assert [(chunk.position, chunk.count) for chunk in read] == passes


def test_a_chat_goes_on_from_the_end_or_from_a_snapshot(decoder_bundle):
    bundle, prompt = Bundle(decoder_bundle("qwen3_5", "ort"), slots=1), tokens(530, 0)
    batch = bundle.batch(1, reuse=True)

    def ask(ids, reused):
        batch.add(answers := bundle.answers(ids, speculation=False, **OPTIONS))
        while batch:
            batch.step()
        assert answers[0].reused_tokens == reused
        assert_follows_pytorch("qwen3_5", ids, answers[0].completion([]))
        return [*ids, *answers[0].ids]

    ask(prompt, 0)
    ask([*prompt[:-3], *tokens(20, 1)], 512)  # as when a template drops the model's reasoning
    so_far = ask([*prompt[:100], *tokens(20, 2)], 0)
    ask([*so_far, 7, 8], len(so_far) - 1)


def test_workers_hand_it_over_and_a_standby_rebuilds_it(decoder_folder, compile_once, tmp_path):
    devices = {"a": {"host": "left", "backend": "onnx"}, "b": {"host": "right", "backend": "onnx"}}
    target = write_target(tmp_path / "edge.yaml", loopback("left", "right"), devices, survive_failures=1)
    folder = compile_once(decoder_folder("mamba"), Search(prefill="a", decode="b"), target=target)
    with Fleet(folder) as fleet, Bundle(folder, slots=4, links=Links(heartbeat_s=0.25)) as bundle:
        sequences = Sequences("mamba", bundle)
        sequences.step((0, 0, tokens(20, 0)), phase="prefill")
        sequences.step((0, 20, tokens(5, 1)), phase="decode")
        sequences.step((0, 22, [5]), phase="prefill")
        fleet.kill("right")
        sequences.step((0, 21, [6]), phase="decode")
        assert sequences.executor.devices == ["a"]


def test_samples_that_share_a_prompt_each_follow_pytorch(decoder_bundle):
    bundle, prompt = Bundle(decoder_bundle(*MAMBA), slots=2), tokens(20, 0)
    batch = bundle.batch(2)
    batch.add(answers := bundle.answers(prompt, samples=3, sampling=Sampling(2.0, seed=1), **OPTIONS))
    while batch:
        batch.step()
    assert len({tuple(answer.ids) for answer in answers}) == 3
    for answer in answers:
        assert_follows_pytorch("mamba", prompt, answer.completion([]))


def test_the_plan_charges_a_fixed_state_and_leaves_out_other_devices(
    decoder_folder, decoder_bundle, tmp_path
):
    (tmp_path / "edge.yaml").write_text(
        "devices:\n  ort: {backend: onnx}\n  npu: {backend: onnx, kind: npu, runs_on: CPU,"
        " static_shapes: true, peak_flops: 9 TFLOP/s, bandwidth: 900 GB/s, memory: 4 GiB}\n"
    )
    costs = plan_model(source(decoder_folder("mamba")), target_with(tmp_path / "edge.yaml")).costs
    assert "layers.0.mixer has recurrent state" in costs.refusals["npu"]
    sequences = Sequences("mamba", decoder_bundle(*MAMBA))
    sequences.step((0, 0, tokens(4, 0)))
    sequences.prefill(0, tokens(520, 0))
    sequences.step((0, 520, [5, 6]))  # it now has both snapshots
    held = sum(part.nbytes for part in sequences.state(0).values() if part.dtype == np.float32)
    assert {sum(layer.state_bytes(context) for layer in costs.layers) for context in (1, zoo.POSITIONS)} == {
        held
    }
    for layer in costs.layers:
        assert layer.cost(Step(1, 1)) == layer.cost(Step(1, 600))
    assert sum(cache.at(Step()).bytes for layer in costs.layers for cache in layer.caches) == 2 * held / 3
