"""State beyond plain keys and values: a convolution's, sinks, and keys that hold their positions."""

import pytest
import zoo
from harness import THREE_ENGINES, planned, qplan, refusal
from sequences import Sequences, tokens

from qplan.data.plan import Search

# Chunks of 8 tokens, so that convolution state is also read across the pieces of one step.
STATIC = (
    "devices:\n  ort: {backend: onnx}\n  ov: {backend: openvino}\n"
    "  npu: {backend: onnx, kind: npu, runs_on: CPU, static_shapes: true, chunk: 8,"
    " peak_flops: 1 TFLOP/s, bandwidth: 10 GB/s, memory: 4 GiB}\n"
)


def test_convolution_state_follows_rewinds_forks_and_hand_overs(decoder_folder, compile_once, tmp_path):
    (tmp_path / "edge.yaml").write_text(f"{STATIC}workload: {{max_context: {zoo.POSITIONS}}}")
    phases = Search(prefill="ov:2,npu", decode="ort:5,ov")
    sequences = Sequences("lfm2", compile_once(decoder_folder("lfm2"), phases, target=tmp_path / "edge.yaml"))
    sequences.wander(calls=60)
    sequences.outlive_nan()
    sequences.prefill(0, tokens(21, 0))  # its first pieces keep no logits
    sequences.step((0, 21, [5]))


def test_sinks_reach_attention_that_is_spelt_out(decoder_folder, compile_once, tmp_path):
    (tmp_path / "edge.yaml").write_text(f"{STATIC}workload: {{max_context: {zoo.POSITIONS}}}")
    sequences = Sequences(
        "gpt_oss", compile_once(decoder_folder("gpt_oss"), "npu", target=tmp_path / "edge.yaml")
    )
    sequences.step((0, 0, tokens(21, 0)))
    sequences.step((0, 21, [5]))


def test_convolution_state_is_budgeted_as_it_is_held(decoder_folder, decoder_bundle):
    sequences = Sequences("lfm2", decoder_bundle("lfm2", "ort"))
    sequences.step((0, 0, [5]))
    held = sum(part.nbytes for part in sequences.state(0).values())
    assert sum(layer.state_bytes(1) for layer in planned(decoder_folder("lfm2")).costs.layers) == held


@pytest.mark.parametrize("device", ["ort", "ov"])
def test_alibi_stays_sharp_in_an_fp16_cache_at_the_end_of_the_context(device, decoder_bundle):
    sequences = Sequences("bloom", decoder_bundle("bloom", device, cache="fp16"), tolerance=3e-3)
    sequences.step((0, 0, tokens(1020, 0)))
    sequences.step((0, 1020, [5]))


def test_alibi_is_refused_an_int8_cache(decoder_folder):
    result = qplan(
        "plan", decoder_folder("bloom"), "--target", THREE_ENGINES, "--split", "tvm", "--cache", "int8"
    )
    assert "h.0.self_attention has ALiBi" in refusal(result)
