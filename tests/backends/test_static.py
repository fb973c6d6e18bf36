"""Static shapes: chunks of 8 tokens over a masked cache of 32, and batches one item at a time."""

import json

import numpy as np
import onnx
import openvino
import pytest
import zoo
from harness import ZOO, assert_close, compile_to, eager, engines_of, qplan, refusal
from sequences import Sequences, model, tokens

from qplan.data.target import STATIC_CONTEXT
from qplan.errors import QplanError
from qplan.runtime import Bundle, BundleError
from qplan.runtime.engines import Chunk
from qplan.runtime.inputs import feeds

WAYS = [("llama", "static_ov"), ("gemma2", "static_ort"), ("gpt2", "static_ort:2,ov:1,static_ov")]
every_way = pytest.mark.parametrize(("name", "pin"), WAYS)


@every_way
def test_the_logits_are_the_same_however_a_prompt_is_chunked(name, pin, built):
    sequences = Sequences(name, built(name, pin))
    for length in (1, 7, 8, 9, 31, 32):
        ids = tokens(length, length)
        for first in sorted({length, 1, min(3, length), max(1, length - 3)}):  # 29 and 3 pad past the context
            sequences.step((0, 0, ids[:first]))
            if first < length:
                sequences.step((0, first, ids[first:]))
        last = eager(lambda x: model(name)(x).logits, [ids])[0][0, -1:]
        assert_close(sequences.prefill(1, ids), last)
    with pytest.raises(BundleError, match="33 tokens pass the bundle's context of 32"):
        sequences.prefill(0, tokens(33, 0))
    with pytest.raises(BundleError, match="32"):
        Bundle(built(name, pin)).generate(tokens(33, 0))


@every_way
def test_any_order_of_calls_matches_pytorch(name, pin, built):
    Sequences(name, built(name, pin)).wander()


@every_way
def test_a_cache_that_was_full_of_nan_cannot_reach_the_output(name, pin, built):
    Sequences(name, built(name, pin)).outlive_nan()


def dimensions(folder):
    for path in folder.rglob("*.onnx"):
        graph = onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True).graph
        assert {node.domain for node in graph.node} == {""}
        for value in (*graph.input, *graph.value_info, *graph.output):
            assert value.type.tensor_type.HasField("shape")
            yield from (dim.dim_value for dim in value.type.tensor_type.shape.dim)
    for path in folder.rglob("*.xml"):
        graph = openvino.Core().read_model(path)
        assert not graph.get_sinks()
        yield from (size for node in graph.get_ops() for port in node.outputs() for size in port.shape)


@pytest.mark.parametrize("pin", ["static_ort", "npu"])
def test_with_no_stated_context_a_default_is_stated_and_every_dimension_is_static(pin, hardware, tmp_path):
    decoder = zoo.decoder("llama")
    decoder.config.max_position_embeddings = 4 * STATIC_CONTEXT
    decoder.save_pretrained(tmp_path / "model")
    folder, options = tmp_path / "build", ["--target", hardware(None), "--split", pin, "--json"]
    result = qplan("compile", tmp_path / "model", "-o", folder, *options)
    assert f"assumed {STATIC_CONTEXT}, which fixes the shapes" in result.stdout
    found = set(dimensions(folder))
    assert min(found) >= 1
    assert {STATIC_CONTEXT + 1, STATIC_CONTEXT + 8} <= found


@pytest.mark.parametrize("pin", ["static_ort", "static_ov"])
@pytest.mark.parametrize(("weights", "bits"), [("fp16", 16), ("int8", 8.5), ("int4", 4.5)])
def test_the_graphs_share_their_narrow_weights(pin, weights, bits, built):
    folder = built("llama", pin, weights)
    record = json.loads((folder / "manifest.json").read_text())
    stored = sum(path.stat().st_size for path in folder.rglob("*.bin"))
    assert model("llama").num_parameters() * bits / 8 * 0.8 < stored
    assert stored < 1.3 * record["quantisation"]["weight_bytes"]
    assert min(dimensions(folder)) >= 1


def test_an_odd_table_of_nibbles_is_looked_up_row_for_row(built):
    """GPT-2's rows do not fill their last group either. Its first stage is the two lookups alone."""
    ids, pins = np.arange(zoo.VOCABULARY - 9, zoo.VOCABULARY)[None], ("static_ort:1,ort", "ort:1,ov")
    engines = (engines_of(Bundle(built("gpt2", pin, "int4")))[0] for pin in pins)
    ours, theirs = (engine.step({"in.ids": ids}, [Chunk(0, 0, 9)]) for engine in engines)
    assert_close(*ours.values(), *theirs.values(), 1e-6)


@pytest.mark.parametrize(
    ("net", "pin"),
    [(zoo.Skips, "static_ort,static_tvm,static_ov"), (zoo.Convolutions, "static_ov,static_ort")],
)
def test_a_batch_runs_one_item_at_a_time(net, pin, hardware, tmp_path):
    bundle = Bundle(compile_to(tmp_path, f"{ZOO}:{net.__name__}", pin, net.inputs, hardware()))
    assert min(dimensions(tmp_path)) >= 1
    for batch in (1, 2, 3):
        arrays = feeds.sample(bundle.manifest, {"batch": batch}, seed=100 + batch)
        for found, expected in zip(bundle.infer(arrays).values(), eager(net(), **arrays), strict=True):
            assert_close(found, expected)


@pytest.mark.parametrize(
    ("body", "shape", "axis"),
    [
        ("self.f(x)", "[2,length:1..9,4]", "length"),
        ("self.f(x).mean(0)", "[batch:1..9,4]", "batch"),
        ("self.f(x).softmax(0)", "[batch:1..9,4]", "batch"),
    ],
)
def test_an_axis_that_is_no_batch_is_refused_and_never_padded(body, shape, axis, hardware, tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\nclass Net(torch.nn.Module):\n"
        "    def __init__(self):\n        super().__init__()\n        self.f = torch.nn.Linear(4, 4)\n"
        f"    def forward(self, x):\n        return {body}\n"
    )
    with pytest.raises(QplanError, match=f"devices.static_ov: .* give {axis} one size with --input"):
        compile_to(
            tmp_path / "build", f"{tmp_path}/net.py:Net", "static_ov", [f"x=float32{shape}"], hardware()
        )


def test_an_int8_cache_is_refused(hardware, decoder_folder, tmp_path):
    options = ["--target", hardware(), "--split", "static_ov", "--cache", "int8", "-o", tmp_path / "build"]
    assert "use an fp16 one" in refusal(qplan("compile", decoder_folder("gpt2"), *options))
