"""Rotated weights: TVM's kernels for them, the plain operators of other engines, and who gets them."""

import ctypes
import json
import platform
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest
import zoo
from harness import assert_close, compile_to, executor_of, source, target_with

from qplan.backends import emission
from qplan.backends.tvm.isa import ISAS
from qplan.build.planning import Planned, decide
from qplan.compiler import plan_model
from qplan.data import rotation
from qplan.data.formats import LOOKUP_FORMATS, STORED
from qplan.data.plan import Search
from qplan.data.stage import DOMAIN, StageGraph, dtype_of
from qplan.data.target import Workload
from qplan.data.weights import QuantisedWeight
from qplan.passes.quantise import quantise
from qplan.runtime import Bundle
from qplan.runtime.engines import Chunk, open_engine, tvm_library
from qplan.runtime.format import manifest
from qplan.system import cpu

ROWS, COLUMNS, RUN = 37, 384, 192
EVERY_FORMAT = (*LOOKUP_FORMATS, "int8")
# A level for each width of the byte shuffle, as builds are slow.
TABLES = {
    "x86-64-v4-amx": ["lut5"],
    "x86-64-v4-vnni": ["lut5", "lut6"],
    "x86-64-v3": LOOKUP_FORMATS,
    "x86-64": ["lut6"],
}
IDS = np.arange(ROWS)[::-1].copy()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """The zoo's decoders are narrower than a block."""
    return zoo.save_wide_llama(tmp_path_factory.mktemp("llama"), intermediate_size=128)


def extreme_weights(formats=EVERY_FORMAT):
    """Whole rows of the least and the greatest integer give the greatest sums."""
    random = np.random.default_rng(0)
    for precision, form in ((name, STORED[name]) for name in formats):
        low, high = form.limits
        quants = random.choice(form.levels or range(low, high + 1), (ROWS, COLUMNS)).astype(np.int8)
        quants[0], quants[1] = low, high
        scales = random.standard_normal((ROWS, COLUMNS // RUN)).astype(np.float16)
        yield QuantisedWeight(precision, quants, scales, RUN, rotated=True)


def exact_inputs(count):
    """Each rotated run spans exactly the integers of an 8-bit input, so rounding it loses nothing."""
    quants = np.random.default_rng(1).integers(-127, 128, (count, COLUMNS)).astype(np.float32)
    quants[:, ::RUN], quants[0], quants[1], quants[2, :RUN] = 127, 127, -127, 0
    quants[:, RUN:] *= 4
    return (quants.reshape(-1, rotation.BLOCK) @ rotation.matrix().T).reshape(quants.shape)


def products(device, folder, formats=EVERY_FORMAT):
    """With each weight. The last output is the rows of the first that `ids` looks up."""
    x, ids = ir.val("x", ir.DataType.FLOAT, ["n", COLUMNS]), ir.val("ids", ir.DataType.INT64, [ROWS])
    quantised = {
        ir.val(w.precision, ir.DataType.FLOAT, [ROWS, COLUMNS], const_value=ir.Tensor(w.widen())): w
        for w in extreme_weights(formats)
    }
    nodes = [ir.node("Linear", [x, weight], domain=DOMAIN) for weight in quantised]
    nodes.append(ir.node("Gather", [next(iter(quantised)), ids], {"axis": 0}))
    nodes += [ir.node("Identity", node.outputs) for node in nodes]
    shapes = [*(["n", ROWS] for _ in quantised), [ROWS, COLUMNS]]
    for number, (node, shape) in enumerate(zip(nodes, shapes * 2, strict=True)):
        (y,) = node.outputs
        y.name, y.dtype, y.shape = f"y{number}", ir.DataType.FLOAT, ir.Shape(shape)
    outputs = [node.outputs[0] for node in nodes[len(shapes) :]]
    graph = ir.Graph(
        [x, ids], outputs, nodes=nodes, initializers=[*quantised], opset_imports={"": 23, DOMAIN: 1}
    )
    artifact = emission.emit(StageGraph("products", graph, quantised=quantised), device, folder, ())
    sides = (
        [manifest.Tensor(value.name, dtype_of(value), []) for value in side] for side in ([x, ids], outputs)
    )
    stage = manifest.StageEntry(
        "s", "d", device.backend, device.runs_on, 3, artifact.file, *sides, [], artifact.options
    )
    return artifact, open_engine(stage, folder, 1, 0)


@pytest.mark.parametrize("isa", ISAS, ids=lambda isa: isa.name)
def test_rotated_products_are_exact_at_every_height(isa, hardware, tmp_path):
    device = target_with(hardware(d={"backend": "tvm", "arch": isa.name})).devices["d"]
    formats = tuple(dict.fromkeys((*TABLES.get(isa.name, ()), "int8", "lut4")))
    artifact, engine = products(device, tmp_path, formats)
    x = exact_inputs(301)  # two blocks of AMX's tiles, and a last tile that is short
    x[3, 200] = np.nan
    *found, rows = engine.step({"x": x, "ids": IDS}).values()
    assert_close(rows, next(extreme_weights(formats)).widen()[IDS])
    for weight, product in zip(extreme_weights(formats), found, strict=True):
        assert np.isnan(product[3]).all()
        assert_close(np.delete(product, 3, 0), np.delete(x, 3, 0) @ weight.widen().T)
    for count in (1, 2, 7, 23, 33):
        for part, whole in zip(engine.step({"x": x[:count], "ids": IDS}).values(), found, strict=False):
            np.testing.assert_array_equal(part, whole[:count])
    if isa.amx:
        assert "tdpbssd" in subprocess.check_output(["objdump", "-d", tmp_path / artifact.file], text=True)


@pytest.mark.parametrize("name", ["ort", "ov"])
def test_other_engines_rotate_the_input_with_plain_operators(name, hardware, tmp_path):
    _, engine = products(target_with(hardware()).devices[name], tmp_path)
    x = exact_inputs(9)
    *found, rows = engine.step({"x": x, "ids": IDS}).values()
    assert_close(rows, next(extreme_weights()).widen()[IDS])
    for weight, product in zip(extreme_weights(), found, strict=True):
        assert_close(product, x @ weight.widen().T, 1e-2)  # they round it in groups of their own


def test_the_matrix_is_orthogonal_and_flattens_an_outlier_and_a_constant():
    matrix = rotation.matrix()
    np.testing.assert_array_equal(matrix @ matrix.T, np.eye(rotation.BLOCK))
    assert {*np.abs(matrix).flat} == {1 / 8}
    assert {*np.abs(matrix.sum(0))} == {1}


def test_only_layers_on_tvm_are_rotated_and_the_plan_knows_their_bytes(llama, hardware):
    def rotated(pin, rounded=False):
        plan = plan_model(source(llama), target_with(hardware(), weights="int8"), Search(pin), weights=True)
        program, _ = quantise(plan.program, Workload(weights="int8"), rotating=plan.rotating())
        return decide(replace(plan, program=program), plan.target) if rounded else plan, [
            form.rotated for form in program.quantised.values()
        ]

    (on_tvm, every), (_, none), (_, some) = map(rotated, ("tvm", "ort", "ort:2,tvm"))
    assert (every.count(False), any(none)) == (1, False)  # the table is looked up as well
    assert 0 < sum(some) < sum(every)
    for plan in (on_tvm, rotated("tvm", rounded=True)[0]):
        tvm_bytes, ort_bytes = (
            sum(plan.costs.layers_on(name)[2].weights.values()) for name in ("tvm", "ort")
        )
        assert tvm_bytes < ort_bytes


def test_a_rotated_decoder_gives_the_same_bits_in_every_pass(llama, hardware, tmp_path):
    bundle = compile_to(tmp_path, llama, "tvm", target=hardware(max_context=64), weights="int4", kl=10.0)
    assert json.loads((bundle / "manifest.json").read_text())["quality"]["kl"] < 1
    executor, ids = executor_of(Bundle(bundle)), list(range(3, 63))
    whole = executor.step(ids, [Chunk(0, 0, 60, 60)])
    for start, count in ((59, 1), (50, 5), (20, 30)):
        found = executor.step(ids[start : start + count], [Chunk(0, start, count, count)])
        np.testing.assert_array_equal(found, whole[start : start + count])


@pytest.mark.parametrize("pin", ["ort", "ov", "static_ort", "cuda"])
def test_a_layer_that_moves_after_it_was_rotated_still_verifies(pin, llama, hardware, tmp_path, monkeypatch):
    monkeypatch.setattr(Planned, "rotating", lambda plan: set(plan.program.graph.nodes))
    stated = {"bits": 5, "kl": 1.0} if pin == "ort" else {"weights": "int8", "kl": 0.05}
    bundle = compile_to(tmp_path, llama, pin, target=hardware(), **stated)
    assert ("holds them as int8" in (bundle / "manifest.json").read_text()) == ("bits" in stated)
    assert any(b"rotated" in path.read_bytes() for path in bundle.glob("stages/*/*") if path.is_file())


def test_amx_counts_as_missing_where_linux_refuses_it(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr("pathlib.Path.read_text", lambda *_, **__: "flags : avx2 amx_tile\n")
    for status in (0, -1):
        monkeypatch.setattr(
            ctypes, "CDLL", lambda _, status=status: SimpleNamespace(syscall=lambda *_: status)
        )
        for flags in (tvm_library.cpu_flags(), cpu.flags.__wrapped__()):
            assert ("avx2" in flags, "amx_tile" in flags) == (True, status == 0)


@pytest.mark.parametrize("kind", ["experts", "encoder-decoder"])
def test_other_kinds_of_model_verify_with_rotated_weights(kind, hardware, tmp_path, monkeypatch):
    import transformers

    if kind == "experts":
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_local_experts": 3}
        config = transformers.MixtralConfig(
            vocab_size=zoo.VOCABULARY, num_attention_heads=2, num_key_value_heads=1, **sizes
        )
        module = transformers.MixtralForCausalLM(config)
    else:
        sizes = {"d_model": 64, "d_kv": 32, "d_ff": 64, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=zoo.VOCABULARY, decoder_start_token_id=0, **sizes)
        module = transformers.T5ForConditionalGeneration(config)
    zoo.randomised(module).save_pretrained(tmp_path / "model")
    forms, emit = [], emission.emit
    monkeypatch.setattr(
        emission, "emit", lambda g, *rest: forms.extend(g.quantised.values()) or emit(g, *rest)
    )
    target = hardware(max_context=32)
    bundle = compile_to(tmp_path / "out", tmp_path / "model", "tvm", target=target, weights="int8")
    assert sum(form.rotated for form in forms) >= 4
    assert json.loads((bundle / "manifest.json").read_text())["quality"]["kl"] < 0.05
