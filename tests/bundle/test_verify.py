"""What verification reaches, shown by giving a sound bundle's pipeline one fault at a time."""

import functools

import numpy as np
import pytest
from harness import source, target_with

from qplan.bundle import lossy
from qplan.bundle.reference import WIDEST_TOLERANCE, Reference
from qplan.bundle.verify import verify
from qplan.compiler import compile_model, plan_model
from qplan.data.plan import Search
from qplan.errors import MismatchError
from qplan.runtime import Bundle
from qplan.runtime.check import KNOWN_ANSWER, check

STEPS = {
    "a wide prefill across 128": lambda c, phase: c[0].count >= 32 and 0 < c[0].position < 128 < c[0].end,
    "a draft": lambda c, phase: phase == "decode" and c[0].keep > 1,
    "one token past 128": lambda c, phase: len(c) == c[0].count == 1 and c[0].position > 128,
    "a batch": lambda c, phase: len(c) > 1,
}


@pytest.fixture(scope="module")
def reference(decoder_folder):
    @functools.cache
    def build(weights):
        plan = plan_model(source(decoder_folder("llama")), target_with(weights=weights), weights=True)
        narrowed = lossy.narrow_model(plan.model, plan.program, plan.target, None, 0, lambda _: None)
        return Reference(plan.model, (narrowed or plan).program, "fp32")

    return build


@pytest.mark.parametrize("fault", STEPS)
def test_a_fault_in_any_kind_of_step_is_caught(fault, reference, decoder_bundle, tmp_path):
    bundle = Bundle(decoder_bundle("llama", "ort", "fp32"), slots=2)
    step = bundle.pipeline.step
    bundle.pipeline.step = lambda ids, *how: step(ids, *how) * (1.1 if STEPS[fault](*how) else 1)
    with pytest.raises(MismatchError, match="compiled stages differ"):
        verify(reference("fp32"), bundle.manifest, bundle.pipeline, tmp_path)


def test_a_fork_that_copies_nothing_is_caught(reference, decoder_bundle, tmp_path):
    bundle = Bundle(decoder_bundle("llama", "ort", "fp32"), slots=2)
    bundle.pipeline.engines[0]._copy = lambda *_: None
    # The traced graph is right, so nothing in the model is suggested as the cause.
    with pytest.raises(MismatchError, match=r"compiled stages differ .*; try another back end$"):
        verify(reference("fp32"), bundle.manifest, bundle.pipeline, tmp_path)


def test_a_lossy_error_that_is_small_but_everywhere_is_caught(reference, decoder_bundle, tmp_path):
    bundle = Bundle(decoder_bundle("llama", "ort", "int8"), slots=2)
    sound = verify(reference("int8"), bundle.manifest, bundle.pipeline, tmp_path)
    with np.load(tmp_path / KNOWN_ANSWER) as known:
        assert known["tolerance.logits"] <= WIDEST_TOLERANCE
        offset = 0.3 * sound.tolerance * np.abs(known["out.logits"]).max()
    step = bundle.pipeline.step
    bundle.pipeline.step = lambda *call: step(*call) + offset
    with pytest.raises(MismatchError, match="root mean square"):
        verify(reference("int8"), bundle.manifest, bundle.pipeline, tmp_path)


def test_a_tiny_context_is_verified(decoder_folder, tmp_path):
    target = target_with(prompt_tokens=1, new_tokens=1, max_context=4)
    summary = compile_model(source(decoder_folder("gpt2")), target, tmp_path, Search("ort"))
    assert summary["verification"]["checked"].startswith("4 tokens")
    assert "PyTorch's answer" in list(check(Bundle(tmp_path)))[-1]
