"""Verification's sizes, hard values and real inputs: they catch a planted fault, and pass a sound model."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from any_size import Function, Resized, Together
from harness import THREE_ENGINES, plant, target_with

import qplan
from qplan.build.verify import cases
from qplan.build.verify.plans import verify
from qplan.build.verify.reference import Reference
from qplan.compiler import plan_model
from qplan.data.inputs import parse_inputs
from qplan.data.request import Source
from qplan.errors import MismatchError, TraceError
from qplan.passes import lower
from qplan.passes.interface import interface
from qplan.passes.ops import aten

X = "x=float32[1,4,n:8..500]"


class Standing:
    """A function in the place of a bundle."""

    def __init__(self, function):
        self._function = function

    def forward(self, arrays):
        return {"output": self._function(torch.tensor(arrays["x"])).numpy()}


def verified(function, engine, folder, spec=X):
    plan = plan_model(Source("net", parse_inputs([spec], ""), module=Function(function)), target_with())
    return verify(
        Reference(plan.model, plan.program, "fp32"), interface(plan.program), Standing(engine), folder
    )


def compiled(module, inputs, folder, split="ort", **options):
    given = {"target": THREE_ENGINES, "split": split, "output": folder / "build"}
    return qplan.compile(module, inputs, **given, **options).verification


def one_pass_norm(x):
    mean = x.mean((1, 2), keepdim=True)
    return (x - mean) * (((x * x).mean((1, 2), keepdim=True) - mean * mean).abs() + 1e-5).rsqrt()


def last_of_ties(x):
    return x.shape[2] - 1 - x.flip(2).argmax(2) if x.any() else x.argmax(2)


FAULTS = {
    "values of mean 1000": (lambda x: F.group_norm(x, 1), one_pass_norm),
    "zeros": (lambda x: torch.where(x >= 0, 1.0, 2.0), lambda x: torch.where(x > 0, 1.0, 2.0)),
    "ties": (lambda x: x.argmax(2), last_of_ties),
    "large values": (lambda x: x.clamp(min=-200), lambda x: x.clamp(min=-500)),
    r"a random input of x\[1, 4, 333\]": (lambda x: x + 1, lambda x: x + 1 + (x.shape[2] == 333)),
}


@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_that_usual_inputs_miss_is_caught(kind, tmp_path):
    with pytest.raises(MismatchError, match=f"compiled stages differ .* for {kind}"):
        verified(*FAULTS[kind], tmp_path)


SOUND = {
    "a norm of a constant": lambda x: F.layer_norm(x * 1.1, [4, 8]),
    "a difference of large numbers": lambda x: (
        (x * 1.1 * x).sum(1) - (x * x * 1.1).sum(1) * 0.9999 + x.sin().sum(1)
    ),
    "a saturated score": lambda x: (-x.abs().mean()).sigmoid().reshape(1),
    "an angle": lambda x: (x * x * 1.1).sin(),
    "the best of equals": lambda x: (x * 1.1).softmax(2).topk(3).indices,
}


@pytest.mark.parametrize("split", ["ort", "ov", "tvm"])
def test_an_ill_conditioned_model_is_no_miscompile(split, tmp_path):
    functions = {name.replace(" ", "_"): function for name, function in SOUND.items()}
    assert "7 hard inputs" in compiled(Together(functions), "x=float32[1,4,8]", tmp_path, split).checked


def test_more_exact_arithmetic_passes_as_ill_conditioned(tmp_path):
    angle = SOUND["an angle"]
    done = verified(angle, lambda x: angle(x.double()).float(), tmp_path, "x=float32[1,4,8]")
    assert "ill-conditioned" in done.checked and done.error <= done.tolerance == 1e-3


def test_a_branch_that_tracing_cannot_see_is_caught(tmp_path):
    def function(x):
        return x * 2 if type(x) is torch.Tensor and x.shape[2] == 77 else x + 1  # tracing uses a subclass

    with pytest.raises(TraceError, match=r"traced graph differs .*\[1, 4, 77\]"):
        verified(function, lambda x: x + 1, tmp_path)


@pytest.mark.parametrize("sweeps", [True, False], ids=["a small model", "a large model"])
def test_a_resize_that_is_wrong_at_a_few_sizes_is_caught(sweeps, monkeypatch, tmp_path):
    def by_reciprocal(b, node):
        left, right = (b.get(operand, torch.float32) for operand in node.args)
        return b.op("Mul", left, b.op("Reciprocal", right))

    monkeypatch.setattr(cases, "_SWEEP_WORK", cases._SWEEP_WORK * sweeps)
    assert compiled(Resized(), Resized.inputs, tmp_path).error == 0
    monkeypatch.setitem(lower.RULES, aten.div.Tensor, by_reciprocal)
    with pytest.raises(MismatchError, match=r"for a random input of x\[1, 1, \d+, 3\]"):
        compiled(Resized(), Resized.inputs, tmp_path)


def test_a_large_model_gets_few_further_cases(monkeypatch, tmp_path):
    monkeypatch.setattr(cases, "_PASS_WORK", 1e11)
    assert verified(torch.neg, torch.neg, tmp_path).checked == "3 random and 1 hard inputs"


@pytest.mark.parametrize("given", ["example", "samples", "quantised"])
def test_a_fault_that_only_the_users_inputs_show_is_caught(given, monkeypatch, tmp_path):
    code = """
        def _run(self, inputs, *rest, sound=OnnxEngine._run):
            factor = 2 if (inputs["in.x"] == 77).any() else 1
            return {name: y * factor for name, y in sound(self, inputs, *rest).items()}

        OnnxEngine._run = _run
    """
    plant(monkeypatch, "engines/onnx_runtime.py", code)
    module, x = torch.nn.Sequential(torch.nn.Linear(4, 4)), np.random.default_rng(0).normal(size=(6, 4))
    x[:, 0] = 77
    np.savez(tmp_path / "samples.npz", x=x)
    options = {"weights": "fp16"} if given == "quantised" else {}
    assert "real" not in compiled(module, {"x": torch.full((1, 4), torch.nan)}, tmp_path, **options).checked
    options |= {} if given == "example" else {"samples": tmp_path / "samples.npz"}
    with pytest.raises(MismatchError, match=r"for a sample of x\[1, 4\]"):
        compiled(
            module, {"x": torch.tensor(x[:1]) if given == "example" else "float32[1,4]"}, tmp_path, **options
        )


def test_a_decoder_that_treats_one_token_otherwise_is_refused(tmp_path):
    from handwritten import Fused, Gpt

    class Odd(Gpt):
        def forward(self, ids):
            return super().forward(ids + 1 if ids.shape[1] == 1 else ids)

    with pytest.raises(TraceError, match="one token alone"):
        compiled(Odd(Fused), None, tmp_path, task="generate")


def test_an_answer_that_is_only_pytorchs_own_rounding_refuses_nothing(tmp_path):
    model = Together({"norm": F.instance_norm})
    assert "7 hard inputs" in compiled(model, "x=float32[1,1,12,6]", tmp_path, "ort").checked
