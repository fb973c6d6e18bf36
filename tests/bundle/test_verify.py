"""What verification reaches, shown by giving a sound bundle's executor one fault at a time."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import engines_of, executor_of, source, target_with
from transformers import MixtralConfig, MixtralForCausalLM

from qplan.build import quantisation
from qplan.build.verify.logits import Expected, LogitsRow
from qplan.build.verify.plans import verify
from qplan.build.verify.reference import WIDEST_TOLERANCE, Reference
from qplan.compiler import compile_model, plan_model
from qplan.data.plan import Search
from qplan.errors import MismatchError
from qplan.runtime import Bundle
from qplan.runtime.check import KNOWN_ANSWER

STEPS = {
    "a wide prefill across 128": lambda c, phase: c[0].count >= 32 and 0 < c[0].position < 128 < c[0].end,
    "a draft": lambda c, phase: phase == "decode" and c[0].keep > 1,
    "one token past 128": lambda c, phase: len(c) == c[0].count == 1 and c[0].position > 128,
    "a batch": lambda c, phase: len(c) > 1,
}


def as_it_is(bundle):
    return bundle.manifest, executor_of(bundle)


def stepping(bundle, change):
    """The manifest, and an executor whose logits are `change(logits, ids, chunks, phase)`."""
    sound = executor_of(bundle)
    faulty = SimpleNamespace(step=lambda *call: change(sound.step(*call).copy(), *call), fork=sound.fork)
    return bundle.manifest, faulty


@pytest.fixture(scope="module")
def reference(decoder_folder):
    @functools.cache
    def build(weights):
        plan = plan_model(source(decoder_folder("llama")), target_with(weights=weights), weights=True)
        prepared = quantisation.prepare(plan, None)
        program = quantisation.quantise_model(plan, prepared).program if prepared else plan.program
        return Reference(plan.model, program, "fp32")

    return build


@pytest.mark.parametrize("fault", STEPS)
def test_a_fault_in_any_kind_of_step_is_caught(fault, reference, decoder_bundle, tmp_path):
    bundle = Bundle(decoder_bundle("llama", "ort", "fp32"), slots=2)
    given = stepping(bundle, lambda y, _, *how: y * (1.1 if STEPS[fault](*how) else 1))
    with pytest.raises(MismatchError, match="compiled stages differ"):
        verify(reference("fp32"), *given, tmp_path)


def test_a_fork_that_copies_nothing_is_caught(reference, decoder_bundle, tmp_path):
    bundle = Bundle(decoder_bundle("llama", "ort", "fp32"), slots=2)
    engines_of(bundle)[0]._copy = lambda *_: None
    # The traced graph is right, so nothing in the model is suggested as the cause.
    with pytest.raises(MismatchError, match=r"compiled stages differ .*; try another back end$"):
        verify(reference("fp32"), *as_it_is(bundle), tmp_path)


def test_a_quantised_error_that_is_small_but_everywhere_is_caught(reference, decoder_bundle, tmp_path):
    bundle = Bundle(decoder_bundle("llama", "ort", "int8"), slots=2)
    sound = verify(reference("int8"), *as_it_is(bundle), tmp_path)
    with np.load(tmp_path / KNOWN_ANSWER) as known:
        assert known["tolerance.logits"] <= WIDEST_TOLERANCE
        offset = 0.3 * sound.tolerance * np.abs(known["out.logits"]).max()
    with pytest.raises(MismatchError, match="root mean square"):
        verify(reference("int8"), *stepping(bundle, lambda y, *_: y + offset), tmp_path)


def test_a_tiny_context_is_verified(decoder_folder, tmp_path):
    target = target_with(prompt_tokens=1, new_tokens=1, max_context=4)
    summary = compile_model(source(decoder_folder("gpt2")), target, tmp_path, Search("ort")).as_dict()
    assert summary["verification"]["checked"].startswith("4 tokens")
    assert "PyTorch's answer" in list(Bundle(tmp_path).check())[-1]


@pytest.mark.parametrize("fault", STEPS)
def test_a_wrong_kernel_in_any_kind_of_step_is_caught_at_int4(fault, reference, decoder_bundle, tmp_path):
    bundle = Bundle(decoder_bundle("llama", "ort", "int4"), slots=2)
    given = stepping(bundle, lambda y, _, *how: np.roll(y, 1, -1) if STEPS[fault](*how) else y)
    with pytest.raises(MismatchError, match=r"compiled stages differ .*; try another back end$"):
        verify(reference("int4"), *given, tmp_path)


def test_a_small_error_in_decode_steps_alone_is_caught(reference, decoder_bundle, tmp_path):
    bundle = Bundle(decoder_bundle("llama", "ort", "int8"), slots=2)
    sound = verify(reference("int8"), *as_it_is(bundle), tmp_path)
    offset = 0.3 * sound.tolerance * np.abs(bundle.infer(input_ids=[[5]])["logits"]).max()
    given = stepping(bundle, lambda y, ids, *_: y + offset * (len(ids) == 1))
    with pytest.raises(MismatchError, match=r"most tokens \(a decode step\)"):
        verify(reference("int8"), *given, tmp_path)


def test_a_fault_that_only_real_text_shows_is_caught(reference, decoder_bundle, tmp_path):
    bundle, text = Bundle(decoder_bundle("llama", "ort", "int8"), slots=2), {"ids": np.full((1, 60), 7)}
    assert "60 of held-out" in verify(reference("int8"), *as_it_is(bundle), tmp_path, own=[text]).checked
    given = stepping(bundle, lambda y, ids, *_: -y if ids[:3] == [7, 7, 7] else y)
    verify(reference("int8"), *given, tmp_path)
    with pytest.raises(MismatchError, match="on held-out samples, the compiled stages differ"):
        verify(reference("int8"), *given, tmp_path, own=[text])


@pytest.mark.parametrize("ill_conditioned", [True, False])
def test_only_a_row_that_rounding_moves_as_far_may_be_far_off(
    ill_conditioned, reference, decoder_bundle, tmp_path
):
    class Touchy(Reference):
        """Its first row is ruined by every rounding but the one that is simulated first."""

        def redrawn(self, arrays):
            found = super().redrawn(arrays)
            return -found if ill_conditioned and arrays["ids"].shape[1] == 1 else found

    def first_row_off(y, ids, chunks, phase):
        y[0] *= -1 if chunks[0].position == 0 else 1
        return y

    bundle, touchy = (
        Bundle(decoder_bundle("llama", "ort", "int8"), slots=2),
        Touchy(**vars(reference("int8"))),
    )
    sound = verify(touchy, *as_it_is(bundle), tmp_path)
    if ill_conditioned:
        done = verify(touchy, *stepping(bundle, first_row_off), tmp_path)
        assert "token 0: ill-conditioned" in done.checked
        assert done.tolerance == sound.tolerance  # no other row gains by it
    else:
        with pytest.raises(MismatchError, match=r"logits of token 0 \(a prefill\)"):
            verify(touchy, *stepping(bundle, first_row_off), tmp_path)


@pytest.mark.parametrize(("noise", "cure"), [(0.8, "10 of 100 tokens .* more bits$"), (0.01, "back end$")])
def test_a_refusal_blames_the_model_only_if_simulated_rounding_fails_too(noise, cure):
    due, touchy = np.ones((1, 100, 4), np.float32), (np.arange(100) % 10 == 5)[:, None]
    reference = SimpleNamespace(
        model=SimpleNamespace(place="model"),
        name="PyTorch",
        stored=lambda *_: {"logits": due},
        rounded=lambda *_: {"logits": due + noise * touchy},
    )
    rows = [LogitsRow(0, position, "a prefill", row) for position, row in enumerate(due[0] - 0.8 * touchy)]
    with pytest.raises(MismatchError, match=cure):
        Expected(reference, [{}], "random tokens").judge(rows)


def test_a_routers_near_ties_neither_refuse_a_sound_bundle_nor_hide_a_fault(tmp_path):
    torch.manual_seed(2)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = MixtralConfig(vocab_size=512, num_hidden_layers=2, max_position_embeddings=512, **sizes)
    MixtralForCausalLM(config).bfloat16().save_pretrained(tmp_path / "model")
    given = source(tmp_path / "model"), target_with(weights="int4")
    done = compile_model(*given, tmp_path / "build", Search("ort")).as_dict()["verification"]
    assert done["tolerance"] < 0.1  # another expert moves a row by more

    plan = plan_model(*given, Search("ort"), weights=True)
    quantised_model = quantisation.quantise_model(plan, quantisation.prepare(plan, None))
    reference, bundle = (
        Reference(plan.model, quantised_model.program, "fp32"),
        Bundle(tmp_path / "build", slots=2),
    )
    verify(reference, *as_it_is(bundle), tmp_path)
    faulty = stepping(bundle, lambda y, ids, *_: y * (1.1 if len(ids) == 1 else 1))
    with pytest.raises(MismatchError, match="a decode step"):
        verify(reference, *faulty, tmp_path)
