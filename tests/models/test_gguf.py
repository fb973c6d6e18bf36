"""GGUF files as models: their architectures, vocabularies and faults."""

import contextlib
import struct

import gguf
import gguf_files
import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Kind
from gguf_files import decoder, logits_of, write
from harness import THREE_ENGINES, assert_close, qplan, refusal, source
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from qplan.errors import QplanError
from qplan.passes.lazy import LazyWeight, as_stored, dense
from qplan.passes.load import load
from qplan.passes.load.gguf_file.header import read_header

IDS = np.random.default_rng(0).integers(0, gguf_files.VOCABULARY, 40).tolist()
_YARN = {"rope_type": "yarn", "rope_theta": 1e5, "factor": 4.0, "original_max_position_embeddings": 32}
_LINEAR = {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
_EXPERTS = {"expert_count": 4, "expert_used_count": 2}
# The architecture, the class and its settings, and the file's keys for those.
FAMILIES = [
    ("llama", "Llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, {}),
    ("llama", "Mixtral", {"num_local_experts": 4}, _EXPERTS),
    (
        "granite",
        "Granite",
        {"logits_scaling": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1},
        {"logit_scale": 3.0, "residual_scale": 0.5, "attention.scale": 0.1},
    ),
    ("qwen2", "Qwen2", {}, {}),
    (
        "qwen3",
        "Qwen3",
        {"head_dim": 16, "rope_parameters": _YARN},
        {"attention.key_length": 16, "rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
        | {"rope.scaling.original_context_length": 32},
    ),
    (
        "qwen3moe",
        "Qwen3Moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
        _EXPERTS | {"expert_feed_forward_length": 32},
    ),
    (
        "gemma2",
        "Gemma2",
        {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8, "attn_logit_softcapping": 2.0},
        {"attention.sliding_window": 8, "attn_logit_softcapping": 2.0},
    ),
    (
        "gemma3",
        "Gemma3Text",
        {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8, "num_hidden_layers": 6}
        | {"rope_theta": 1e6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        {"attention.sliding_window": 8, "rope.freq_base": 1e6} | _LINEAR,
    ),
    ("phi3", "Phi3", {"partial_rotary_factor": 0.5}, {"rope.dimension_count": 16}),
]


def opened(path, weights=True, **options):
    return load(source(path, **options), 16, weights)


@pytest.fixture(scope="module")
def llama():
    return decoder()


@pytest.fixture(scope="module")
def small_file(llama, tmp_path_factory):
    return write(tmp_path_factory.mktemp("gguf") / "model.gguf", llama, Kind.Q4_0)


@pytest.mark.parametrize(("architecture", "family", "config", "own"), FAMILIES, ids=[x[1] for x in FAMILIES])
def test_a_file_computes_what_its_source_did(architecture, family, config, own, tmp_path):
    module = decoder(family, **config)
    path = write(tmp_path / "model.gguf", module, architecture=architecture, own=own)
    assert_close(logits_of(opened(path).module, IDS), logits_of(module, IDS))


def test_llama_3s_rope_comes_from_its_tensor_of_factors(llama, tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 32}
    module = decoder(rope_parameters=rope | {"low_freq_factor": 1.0, "high_freq_factor": 4.0})
    factors = (llama.model.rotary_emb.inv_freq / module.model.rotary_emb.inv_freq).numpy()
    path = write(tmp_path / "model.gguf", module, tensors={"rope_freqs.weight": factors})
    assert_close(logits_of(opened(path).module, IDS), logits_of(module, IDS))
    assert np.abs(logits_of(llama, IDS) - logits_of(module, IDS)).max() > 0.1


def test_fused_projections_are_taken_apart(llama, tmp_path):
    names, tensors = [f"blk.0.attn_{x}.weight" for x in "qkv"], gguf_files.tensors_of(llama)
    fused = dict.fromkeys(names) | {"blk.0.attn_qkv.weight": np.concatenate([tensors[x] for x in names])}
    path = write(tmp_path / "model.gguf", llama, tensors=fused)
    assert_close(logits_of(opened(path).module, IDS), logits_of(llama, IDS))


def test_a_delta_nets_heads_are_put_back_as_transformers_does(tmp_path):
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 16}
    module = decoder("Qwen3_5Text", **heads, linear_value_head_dim=32, head_dim=32, num_hidden_layers=4)
    tensors = {None: None}  # the name that gguf gives dt_bias
    for name, array in gguf_files.tensors_of(module, "qwen35").items():
        if name and name.endswith(("ssm_a", "ssm_conv1d.weight")):
            tensors[name] = -np.abs(array) if array.ndim == 1 else array[:, 0]
    tensors |= {f"blk.{at}.ssm_dt.bias": np.linspace(0, 1, 6, dtype=np.float32) for at in range(3)}
    own = {"attention.key_length": 32, "full_attention_interval": 4, "rope.dimension_count": 16}
    own |= {"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.group_count": 2, "ssm.time_step_rank": 6}
    own |= {"ssm.inner_size": 192, "rope.dimension_sections": [3, 3, 2, 0]}
    path = write(tmp_path / "model.gguf", module, architecture="qwen35", own=own, tensors=tensors)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name).state_dict()
    ours = opened(path).module.state_dict()
    torch.testing.assert_close({name: dense(weight) for name, weight in ours.items()}, theirs)


@pytest.mark.parametrize(
    "kind", ["F16", "BF16", "Q8_0", "Q4_0", "Q5_0", "Q4_1", "IQ4_NL", "MXFP4", "Q4_K", "Q6_K", "IQ2_XS"]
)
def test_weights_stay_lazy_and_equal_those_of_transformers_loader(kind, tmp_path):
    path = write(tmp_path / "model.gguf", decoder(hidden_size=256, intermediate_size=256), Kind[kind])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name).state_dict()
    for name, weight in opened(path).module.named_parameters():
        assert isinstance(weight, LazyWeight) == (weight.ndim > 1)
        assert dense(weight).equal(theirs[name])
        if weight.ndim > 1 and kind in ("Q8_0", "Q4_0", "Q5_0", "IQ4_NL", "MXFP4"):
            quants, scales = map(as_stored, weight.encoding.factors)
            assert quants.dtype == torch.int8
            assert (quants * scales.float()).equal(theirs[name])


def encoded(path, text, **options):
    return Tokenizer.from_str(opened(path).tokenizer_json).encode(text, **options).tokens


def test_it_brings_its_template_special_tokens_stops_and_sampling(llama, tmp_path):
    task = opened(write(tmp_path / "model.gguf", llama, metadata={"general.sampling.temp": 0.6}))
    assert (task.chat_template, task.eos_ids) == (gguf_files.TEMPLATE, (1, 2))
    assert task.special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}
    assert task.generation == {"temperature": 0.6}


@pytest.mark.parametrize(
    ("pre", "tokens"),
    [
        ("smollm", ["o", "h", "Ċ", "hell", "o", "Ġ", "1", "2"]),
        ("gpt-2", ["o", "h", "Ċ", "hell", "o", "Ġ", "12"]),
        ("llama-bpe", ["<s>", "oh", "Ċ", "hell", "o", "Ġ", "12"]),
    ],
)
def test_text_is_split_by_the_rule_that_the_file_names(pre, tokens, llama, tmp_path):
    path, mark = write(tmp_path / "model.gguf", llama, metadata={"tokenizer.ggml.pre": pre}), "<｜User｜>"  # noqa: RUF001
    assert encoded(path, f"oh\nhello 12{mark}") == [*tokens, mark]


def test_sentencepiece_joins_by_score_and_falls_back_to_bytes(llama, tmp_path):
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -2.0, "bc": -1.0, "▁a": -3.0}
    tokens = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    own = {"model": "llama", "pre": None, "merges": None, "tokens": tokens}
    own |= {"scores": [0.0] * 258 + [*pieces.values()], "token_type": [3, 3] + [6] * 256 + [1] * len(pieces)}
    path = write(tmp_path / "model.gguf", llama, metadata={f"tokenizer.ggml.{x}": own[x] for x in own})
    assert encoded(path, "abc é</s>") == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>", "</s>"]
    tokenizer = Tokenizer.from_str(opened(path).tokenizer_json)
    assert tokenizer.decode(tokenizer.encode("abc é").ids) == "abc é"


def test_an_unknown_way_to_split_text_is_not_guessed(llama, tmp_path):
    task = opened(write(tmp_path / "model.gguf", llama, metadata={"tokenizer.ggml.pre": "novel"}))
    assert task.tokenizer_json is None
    assert "tokenizer.ggml.pre is 'novel'" in task.notes[-1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"metadata": {"split.count": 3}}, "one of 3 parts of a model; join them"),
        ({"metadata": {"general.type": "adapter"}}, "it is an adapter"),
        ({"metadata": {"general.type": "mmproj"}}, "image projector"),
        ({"architecture": "internlm2"}, "its architecture is 'internlm2'"),
        ({"own": {"attention.clamp_kqv": 8.0}}, "sets llama.attention.clamp_kqv to 8.0"),
        ({"own": {"attention.causal": False}}, "sets llama.attention.causal to False"),
        ({"own": {"rope.dimension_count": 16}}, "sets llama.rope.dimension_count to 16"),
        ({"own": {"embedding_length": None}}, "lack llama.embedding_length"),
        ({"own": {"embedding_length": "wide"}}, "describe no model"),
        ({"own": {"block_count": 2**30}}, "fewer tensors than blocks"),
        ({"own": {"feed_forward_length": 96}}, r"gate_proj.weight is \[128, 64\], and .* \[96, 64\]"),
        ({"tensors": {"blk.0.ffn_up.weight": None}}, "lacks the tensor blk.0.ffn_up.weight"),
        ({"tensors": {"token_embd.weight": None}}, "it has no weights"),
        ({"tensors": {"cls.weight": np.ones(4, np.float32)}}, "no use for 1 of its tensors, such as 'cls"),
        ({"kinds": Kind.Q8_1}, "of the type Q8_1, which the gguf package cannot decode"),
    ],
)
def test_a_file_that_qplan_cannot_match_is_refused(change, cause, llama, tmp_path):
    with pytest.raises(QplanError, match=cause):
        opened(write(tmp_path / "model.gguf", llama, **change))


def _with_type(content, code):
    at = content.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 2 * 8
    return content[:at] + struct.pack("<I", code) + content[at + 4 :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content[:-1000], "cut short: its tensors need"),
        (lambda content: content[:2000], "ends inside its header"),
        (lambda content: content[:4] + struct.pack(">I", 3) + content[8:], "big-endian"),
        (lambda content: content[:4] + struct.pack("<I", 4) + content[8:], "of GGUF's version 4"),
        (lambda content: content[3000:], "does not begin as a GGUF file does"),
        (lambda content: _with_type(content, 139), "has the type 139"),
        (lambda content: _with_type(content, Kind.Q8_0), "overlaps another tensor"),
    ],
)
def test_a_damaged_file_gets_one_message(damage, cause, small_file, tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(damage(small_file.read_bytes()))
    for command in (["plan"], ["compile", "-o", tmp_path / "bundle"]):
        message = refusal(qplan(*command, path, "--target", THREE_ENGINES))
        assert message.startswith(f"{path}: ")
        assert cause in " ".join(message.split())


def test_a_folder_of_them_and_a_model_class_are_refused(small_file):
    with pytest.raises(QplanError, match=r"folder of GGUF files; give one of them, such as .*model\.gguf"):
        opened(small_file.parent)
    with pytest.raises(QplanError, match="drop --model-class"):
        opened(small_file, model_class="net.py:Net")


def test_the_header_is_read_as_the_package_reads_it(small_file):
    ours, theirs = read_header(small_file, ""), gguf.GGUFReader(small_file)
    assert ours.metadata == {key: x.contents() for key, x in theirs.fields.items() if key[:5] != "GGUF."}
    assert {name: (x.kind, x.offset, x.bytes) for name, x in ours.tensors.items()} == {
        x.name: (x.tensor_type, x.data_offset, x.n_bytes) for x in theirs.tensors
    }


@settings(max_examples=60)
@given(st.data())
def test_any_change_to_the_header_is_read_or_refused(small_file, data):
    content, path = bytearray(small_file.read_bytes()), small_file.parent.parent / "changed.gguf"
    end = min(entry.offset for entry in read_header(small_file, "").tensors.values())
    content[data.draw(st.integers(4, 600) | st.integers(end - 900, end))] = data.draw(st.integers(0, 255))
    path.write_bytes(content)
    with contextlib.suppress(QplanError):
        assert opened(path).vocabulary > 0


def test_a_file_that_changes_during_a_compile_is_noticed(llama, tmp_path):
    module = opened(path := write(tmp_path / "model.gguf", llama, Kind.Q8_0)).module
    write(path, llama, Kind.Q4_0)
    with pytest.raises(QplanError, match="changed while it was being compiled"):
        logits_of(module, IDS)
