import os
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
import zoo
from harness import source, target_with
from hypothesis import given
from hypothesis import strategies as st

from qplan.build.frontend import trace_model
from qplan.data.formats import FORMATS
from qplan.data.weights import compact, from_compact
from qplan.errors import QplanError
from qplan.passes.lazy import LazyWeight, WriteError, dense, linear
from qplan.passes.load import load
from qplan.passes.quantise.feedback import PANEL, feedback_for
from qplan.passes.quantise.hessians import Hessian
from qplan.passes.quantised_weight import rotate
from qplan.target import system

MOVES = [
    lambda x: x.T,
    lambda x: x.reshape(-1, 2),
    lambda x: x[1:] if len(x) > 2 else x,
    lambda x: torch.cat([x, x]),
    lambda x: torch.stack([x, x]).permute(1, 0, 2).flatten(1),
    lambda x: x.chunk(2, 1)[-1],
    lambda x: x.contiguous().detach(),
]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@given(st.lists(st.sampled_from(MOVES), max_size=5))
def test_rearranging_a_lazy_weight_reads_nothing_and_gives_the_same_values(moves):
    stored, reads = normal(64, 64).bfloat16(), []
    lazy, plain = LazyWeight(stored.shape, lambda: reads.append(1) or stored), stored.float()
    for move in moves:
        if plain.numel() % 2 == 0:
            lazy, plain = move(lazy), move(plain)
    assert not reads
    assert torch.equal(dense(lazy), plain)


@pytest.mark.parametrize("rows", [5, 1100])
def test_a_lazy_linear_layer_has_pytorchs_result_and_gradient(rows):
    stored, bias, x = normal(rows, 600).half(), normal(rows), normal(2, 70, 600, seed=1).requires_grad_()
    results = [linear(x, LazyWeight(stored.shape, lambda: stored), bias), F.linear(x, stored.float(), bias)]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)
    slopes = [torch.autograd.grad(y, x, normal(*y.shape, seed=2))[0] for y in results]
    torch.testing.assert_close(*slopes, atol=1e-3, rtol=1e-4)


def test_a_change_to_a_lazy_weight_is_never_lost():
    with pytest.raises(WriteError):
        LazyWeight((2, 2), lambda: torch.ones(2, 2))[0].mul_(2)


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2"])
def test_a_checkpoint_in_shards_and_mixed_types_gives_what_transformers_reads(name, tmp_path):
    module = zoo.decoder(name).bfloat16()
    module.get_input_embeddings().weight.data = normal(*module.get_input_embeddings().weight.shape)
    module.generation_config.eos_token_id = 17
    module.save_pretrained(tmp_path, max_shard_size="20KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    model, ids = load(source(tmp_path), 8), torch.arange(9)[None]
    whole = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, attn_implementation="eager"
    )
    assert all(isinstance(x, LazyWeight) for x in model.module.parameters() if x.ndim > 1)
    assert model.eos_ids == (17,)
    with torch.no_grad():
        torch.testing.assert_close(model.eager({"ids": ids}), whole(ids).logits)


def test_a_checkpoint_that_changes_during_a_compile_is_refused(tmp_path):
    zoo.decoder("llama").save_pretrained(tmp_path)
    model = load(source(tmp_path), 8)
    os.utime(tmp_path / "model.safetensors", ns=(0, 0))
    with pytest.raises(QplanError, match=r"model\.safetensors: it changed"):
        model.eager({"ids": torch.arange(9)[None]})


def test_weights_that_must_be_read_whole_and_do_not_fit_are_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "usable_memory_bytes", lambda: 1000)  # as in a container
    monkeypatch.setattr("psutil.swap_memory", lambda: SimpleNamespace(free=0))
    zoo.decoder("llama").config.save_pretrained(tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(b"never read")
    with pytest.raises(QplanError, match=r"must be read whole, which takes .* safetensors"):
        trace_model(source(tmp_path), target_with(), weights=True)


@given(
    st.integers(1, 9),
    st.integers(1, 9),
    st.sampled_from([name for name, row in FORMATS.items() if row.integer]),
    st.integers(0, 99),
)
def test_codes_come_back_from_their_compact_form(rows, columns, precision, seed):
    low, high = FORMATS[precision].limits
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(low, high + 1, (rows, columns), generator=generator, dtype=torch.int8).numpy()
    assert (from_compact(lambda: compact(codes, precision), codes.shape, precision).load() == codes).all()


@pytest.mark.parametrize("rotated", [False, True])
def test_the_panels_of_the_feedback_factor_the_damped_hessian(rotated):
    columns = 2 * PANEL + 64
    x = normal(300, columns) * torch.logspace(0, -1, columns) + normal(300, 1, seed=1)
    feedback = feedback_for(Hessian(x, len(x)), rotated)
    lower = torch.cat([F.pad(panel, (0, columns - panel.shape[1])) for panel in feedback.shares])
    lower += torch.eye(columns)
    back = feedback.order.argsort()
    found = (lower.T @ (feedback.importance[:, None] * lower))[back][:, back]
    found = rotate(rotate(found, back=True).T, back=True) if rotated else found
    damping = found - x.T @ x / x.square().sum(0).mean()
    assert damping.diagonal().min() > 1
    assert (damping - damping.diagonal().diag()).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("file", "damage", "told"),
    [
        ("generation_config.json", lambda text: text[:-3], r"generation_config\.json: it is not valid JSON"),
        ("model.safetensors.index.json", lambda text: text[:-9], r"index\.json: it is not a JSON index"),
        ("model-00002-*", lambda text: text[:-9], r"model-00002-of-\d+\.safetensors: it is damaged"),
        (
            "config.json",
            lambda text: text.replace(b'"vocab_size": ', b'"vocab_size": 1'),
            "config.json makes it",
        ),
    ],
)
def test_a_damaged_file_of_a_checkpoint_is_named(file, damage, told, tmp_path):
    zoo.decoder("llama").save_pretrained(tmp_path, max_shard_size="40KB")
    (path,) = tmp_path.glob(file)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(QplanError, match=told):
        load(source(tmp_path), 8)
