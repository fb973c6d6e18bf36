"""Hugging Face folders whose weights are quantised already."""

import json

import pytest
import quantised_folders as folders
import torch
import transformers
from gguf_files import decoder
from harness import source
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from qplan.data.formats import bits_of
from qplan.errors import QplanError
from qplan.passes.lazy import LazyWeight, as_stored, dense, encoding_of, rows_of
from qplan.passes.load import load
from qplan.passes.load.quantised_folder.grid import unpacked

_EXPERTS = {"num_experts_per_tok": 2, "head_dim": 32}


def parameters(folder, weights=True):
    return dict(load(source(folder), 16, weights).module.named_parameters())


def assert_reads(folder, meant, exact, tolerance=0.0):
    """Also that a plan, from the config alone, expects each matrix in the format that it has."""
    found, planned = parameters(folder), parameters(folder, weights=False)
    formats = {name: encoding.format for name, x in found.items() if (encoding := encoding_of(x))}
    assert {each.exact for each in formats.values()} == {exact}
    for name, weight in found.items():
        assert isinstance(weight, LazyWeight) or weight.ndim == 1
        torch.testing.assert_close(dense(weight), meant[name], rtol=tolerance, atol=0)
        expected = encoding_of(planned[name])
        assert (name in formats) == bool(expected)
        if expected:
            assert (expected.format.labels, expected.format.exact) == (formats[name].labels, exact)
            assert expected.format.bits == pytest.approx(formats[name].bits, abs=0.3)
            assert rows_of(weight)[3:13].equal(dense(weight)[3:13])
        if expected and exact:
            quants, scales = map(as_stored, weight.encoding.factors)
            assert (quants * scales.float()).equal(dense(weight))
            assert (
                -(2 ** bits_of(exact)) <= 2 * int(quants.min()) < 2 * int(quants.max()) < 2 ** bits_of(exact)
            )


@pytest.mark.parametrize(
    ("options", "exact"),
    [
        ({}, "int4"),
        ({"version": "gptq_v2", "group": 32}, "int4"),
        ({"bits": 3, "sym": False}, "int4"),
        ({"bits": 2}, "int4"),
        ({"sym": False}, "int8"),
        ({"bits": 8}, "int8"),
        ({"bits": 8, "sym": False}, None),
        ({"desc_act": True, "group": 32}, None),
        ({"group": 16}, None),
    ],
    ids=str,
)
def test_gptq(options, exact, tmp_path):
    assert_reads(tmp_path, folders.gptq(tmp_path, decoder(), **options), exact)


def test_awq(tmp_path):
    assert_reads(tmp_path, folders.awq(tmp_path, decoder()), "int8")


@pytest.mark.parametrize(
    ("scheme", "changes", "exact"),
    [
        ("W4A16", {"group_size": 32}, "int4"),
        ("W4A16_ASYM", {"group_size": 32}, "int8"),
        ("W4A16", {"group_size": 64, "num_bits": 5}, "int8"),
        ("W8A8", {}, "int8"),
        ("FP8", {}, None),
        ("FP8_DYNAMIC", {}, None),
        ("FP8_BLOCK", {"block_structure": [32, 32]}, None),
        ("MXFP4A16", {}, "int8"),
        ("NVFP4A16", {}, None),
    ],
    ids=str,
)
def test_compressed_tensors_against_its_own_library(scheme, changes, exact, tmp_path):
    meant = folders.compressed(tmp_path, decoder(), scheme, **changes)
    assert_reads(tmp_path, meant, exact, 2**-7 if "NV" in scheme else 0)  # it widens that to bfloat16


def theirs(folder, settings):
    module = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=settings, dtype=torch.float32
    )
    return {name: weight.float() for name, weight in module.state_dict().items()}


def test_fp8_against_transformers_loader_and_with_short_blocks(tmp_path):
    folders.fp8(tmp_path, decoder(), 32)
    assert_reads(tmp_path, theirs(tmp_path, transformers.FineGrainedFP8Config(dequantize=True)), None)
    assert_reads(tmp_path, folders.fp8(tmp_path, decoder(), 48), None)
    assert "not that of its activations" in load(source(tmp_path), 16).notes[0]


def test_mxfp4_against_transformers_loader(tmp_path):
    folders.mxfp4(tmp_path, decoder("GptOss", num_local_experts=4, **_EXPERTS))
    assert_reads(tmp_path, theirs(tmp_path, transformers.Mxfp4Config(dequantize=True)), "int8")


def test_experts_that_transformers_stacks_keep_their_integers(tmp_path):
    module = decoder("Qwen3Moe", num_experts=3, moe_intermediate_size=64, **_EXPERTS)
    module.save_pretrained(tmp_path)
    state, module.state_dict = load_file(tmp_path / "model.safetensors"), lambda: state
    save_file(folders.gptq(quantised := tmp_path / "gptq", module), tmp_path / "model.safetensors")
    assert_reads(quantised, theirs(tmp_path, None), "int4")


@given(st.integers(1, 8), st.lists(st.integers(0, 2**32 - 1), min_size=1, max_size=8))
def test_fields_come_out_of_words_as_out_of_one_long_number(bits, words):
    number, count = sum(word << 32 * at for at, word in enumerate(words)), 32 * len(words) // bits
    found = unpacked(torch.tensor(words).int(), bits, count)
    assert found.tolist() == [(number >> bits * at) % 2**bits for at in range(count)]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quantised by bitsandbytes, and qplan reads gptq, awq"),
        ({"checkpoint_format": "marlin"}, "in the format 'marlin'"),
        ({"quant_method": "awq", "version": "gemv"}, "in the format 'gemv'"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": 1}}, "are rotated"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-bitmask"}}, "sparse"),
        ({"quant_method": "awq"}, "is not laid out as its quantization_config says"),
    ],
)
def test_settings_that_are_not_read_are_refused(change, cause, tmp_path):
    folders.gptq(tmp_path, decoder())
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] |= change
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(QplanError, match=cause):
        parameters(tmp_path)


@pytest.mark.parametrize(
    ("write", "end", "tensor", "cause"),
    [
        (folders.gptq, "qzeros", None, r"lacks model\.layers\.0\.mlp\.up_proj\.qzeros"),
        (folders.gptq, "scales", torch.ones(2, 128), "up_proj is not laid out"),
        (folders.gptq, "g_idx", torch.full((64,), 9), "g_idx does not give each column a group"),
        (folders.gptq, "bias", torch.ones(128), "no use for 1 of the checkpoint's weights"),
        (lambda *given: folders.fp8(*given, 32), "weight_scale_inv", None, "is quantised, and has no scales"),
    ],
)
def test_a_matrix_with_a_wrong_part_is_refused(write, end, tensor, cause, tmp_path):
    write(tmp_path, decoder())
    state = load_file(file := tmp_path / "model.safetensors") | {f"model.layers.0.mlp.up_proj.{end}": tensor}
    save_file({name: part.clone() for name, part in state.items() if part is not None}, file)
    with pytest.raises(QplanError, match=cause):
        parameters(tmp_path)


def test_a_truncated_folder_is_refused(tmp_path):
    folders.awq(tmp_path, decoder())
    (file := tmp_path / "model.safetensors").write_bytes(file.read_bytes()[:-100])
    with pytest.raises(QplanError, match=r"model\.safetensors: it is damaged"):
        parameters(tmp_path)
