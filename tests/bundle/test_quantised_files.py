"""What becomes of the matrices of a file that is quantised already."""

import dataclasses
import json

import numpy as np
import pytest
import quantised_folders
import torch
import transformers
from gguf import GGMLQuantizationType as Kind
from gguf_files import decoder, logits_of, write
from harness import SPLITS, compile_to, run_apart, source, target_with

from qplan.build.cache.model_files import ModelFiles
from qplan.build.frontend import trace_model
from qplan.build.planning import decide
from qplan.passes.exact_weights import exact_formats
from qplan.passes.file_weights import file_format, unrounded
from qplan.passes.load.gguf_file.tensors import Tensors
from qplan.passes.program import scope, value
from qplan.passes.quantise import quantise
from qplan.passes.quantise.matrices import find_matrices, storage_of

KINDS = {
    **{"token_embd": Kind.Q8_0, "attn_q": Kind.Q4_0, "attn_k": Kind.Q4_0, "attn_v": Kind.Q5_0},
    **{"attn_output": Kind.F16, "ffn_gate": Kind.IQ4_NL, "ffn_up": Kind.Q4_1, "ffn_down": Kind.Q4_0},
    "output": Kind.Q4_0,
}


def mixed(name):
    return KINDS[name.split(".")[-2]]


@pytest.fixture(scope="module")
def mixed_file(tmp_path_factory):
    return write(tmp_path_factory.mktemp("mixed") / "model.gguf", decoder(), mixed)


@pytest.fixture(scope="module")
def traced(mixed_file):
    return trace_model(source(mixed_file), target_with(), weights=True)


def by_name(program):
    return {scope(readers[0]).split(".")[-1]: w for w, readers in find_matrices(program).items()}


@pytest.mark.parametrize(
    ("stated", "kept"),
    [
        (lambda default: default, {"embed_tokens": 8, "down_proj": 4, "self_attn": 8}),
        (
            lambda default: default.with_weights("int8"),
            dict.fromkeys(["embed_tokens", "down_proj", "self_attn", "gate_proj"], 8),
        ),
        (lambda default: default.with_weights("int4"), {"down_proj": 4}),
        (lambda default: default.with_bits(5), {"down_proj": 4}),
        (lambda default: default.with_bits(4), {}),
    ],
    ids=["default", "int8", "int4", "5 bits", "4 bits"],
)
def test_matrices_that_the_format_holds_are_not_rounded_again(stated, kept, traced):
    program = traced[0].program
    found, _ = quantise(program, stated(traced[1].workload), rotating=set(program.graph.nodes))
    named = by_name(program)
    for name in ("embed_tokens", "down_proj", "self_attn", "gate_proj", "up_proj"):
        stored = found.quantised[named[name]]
        assert np.array_equal(stored.widen(), program.evaluate(named[name])) == (name in kept)
        assert stored.unrounded == (name in kept)
        assert stored.format.bits == kept.get(name, stored.format.bits)


@pytest.mark.parametrize("rotates", [False, True])
def test_by_default_the_others_stay_about_as_large_as_they_were(rotates, traced):
    program, workload = traced[0].program, traced[1].workload
    named, readers = by_name(program), find_matrices(program)
    ways = {name: storage_of(w, readers[w], workload, rotates) for name, w in named.items()}
    assert ways["o_proj"].formats == ("fp16",)
    spare = 0.1 * sum(file_format(w).bits * value(w).numel() for w in readers if file_format(w).labels)
    assert 8 * ways["gate_proj"].allowance == pytest.approx(4.5 * 128 * 64 + spare / 2)
    assert ways["gate_proj"].formats[0][-1] == "4"
    assert ways["up_proj"].formats[0] == ("lut5" if rotates else "int8")  # it had five bits a weight
    few = dataclasses.replace(workload, file_spare_bits=4.0)  # as where nearly all the others are kept
    assert storage_of(named["up_proj"], readers[named["up_proj"]], few, rotates).formats == ("int8",)
    assert unrounded(program, named["gate_proj"], few)


def test_a_plan_reads_no_tensor_and_expects_the_same_sizes(traced, mixed_file, monkeypatch):
    monkeypatch.delattr(Tensors, "_bytes")
    hollow, real = (
        decide(*each).summary for each in (trace_model(source(mixed_file), target_with()), traced)
    )
    assert hollow.memory == real.memory
    assert (
        "4 of the file's 6 quantised matrices (Q4_0, Q5_0, Q8_0) keep their values;"
        " 2 of the file's 6 quantised matrices (IQ4_NL, Q4_1) are rounded again"
    ) in " ".join(hollow.notes)


def test_a_plan_counts_the_floats_that_an_engine_widens(traced):
    weight, costs = by_name(traced[0].program)["o_proj"], decide(*traced).costs.on_device
    held = {name: max(layer.weights.get(weight.name, 0) for layer in costs[name]) for name in ("ort", "tvm")}
    assert held == {"ort": 4 * 64 * 64, "tvm": 2 * 64 * 64}


def test_values_that_the_model_moves_out_of_their_groups_are_rounded(traced):
    program, workload = traced[0].program, traced[1].workload
    weight = by_name(program)["down_proj"]
    own = program.tensors[weight.target]
    for order, is_kept in ((torch.arange(128).roll(32), True), (torch.arange(128).roll(16), False)):
        moved = dataclasses.replace(
            program, tensors=program.tensors | {weight.target: own.index_select(1, order)}
        )
        found = unrounded(moved, weight, workload)
        assert bool(found) == is_kept
        assert not found or np.array_equal(found.widen(), moved.evaluate(weight))


def test_a_file_of_floats_is_not_quantised_unasked(tmp_path):
    found, target = trace_model(source(write(tmp_path / "model.gguf", decoder(), Kind.BF16)), target_with())
    assert target.workload.weights == "fp32"
    assert [*exact_formats(found.program).values()] == ["bf16"] * 7


def test_the_cache_knows_a_file_by_its_content(tmp_path):
    path = tmp_path / "model.gguf"
    keys = [
        ModelFiles.of(source(write(path, decoder(), x))).sha256 for x in (Kind.Q4_0, Kind.Q8_0, Kind.Q4_0)
    ]
    assert keys[0] == keys[2] != keys[1]


def answer(run, prompt):
    found = run.load().generate(prompt, max_new_tokens=6, ignore_eos=True, keep_logits=True)
    return found.ids, found.logits


def assert_answers_as(bundle, module, prompt, ids):
    new, logits = run_apart(bundle, answer, prompt)
    expected = logits_of(module, [*ids, *new])[len(ids) - 1 : -1]
    assert np.linalg.norm(logits - expected) < 0.05 * np.linalg.norm(expected)  # 8-bit inputs, and no more
    return json.loads((bundle / "manifest.json").read_text())


def test_a_gguf_file_compiles_with_its_tokenizer_for_every_engine(tmp_path):
    kinds = {"token_embd.weight": Kind.Q8_0}
    path = write(
        tmp_path / "model.gguf", decoder(num_hidden_layers=2), lambda name: kinds.get(name, Kind.Q4_0)
    )
    bundle = compile_to(tmp_path / "bundle", path, SPLITS["split"], cache="fp16")
    module = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name)
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path, gguf_file=path.name).encode("hello there")
    manifest = assert_answers_as(bundle, module, "hello there", ids)
    assert manifest["quantisation"]["bits"] == pytest.approx(5.2, abs=0.05)
    assert "12 of the file's 12 quantised matrices (Q4_0, Q8_0) keep their values" in manifest["notes"]


def test_a_gptq_folder_compiles_with_all_256_levels_and_its_head_in_floats(tmp_path):
    module = decoder(num_hidden_layers=2)
    meant = quantised_folders.gptq(tmp_path / "model", module, bits=8)
    module.load_state_dict(meant)
    bundle = compile_to(tmp_path / "bundle", tmp_path / "model", SPLITS["split"], cache="fp16")
    manifest = assert_answers_as(bundle, module, [5, 6, 7], [5, 6, 7])
    assert manifest["quantisation"]["bytes_by_precision"]["fp16"] == 2 * 2 * module.lm_head.weight.numel()
    assert "10 of the file's 10 quantised matrices (GPTQ 8-bit) keep their values" in manifest["notes"]
