import copy
import json
import subprocess
import sys
import threading

import harness
import numpy as np
import pytest
import torch
import zoo
from harness import THREE_ENGINES, ZOO, assert_close, eager
from torch import nn

import qplan
from qplan.api.options import CompileOptions, PlanOptions
from qplan.cli import main

ON_ORT = {"target": THREE_ENGINES, "split": "ort"}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class InTraining(nn.Module):
    """Has all that loading undoes: a wrapper, training mode, doubles, and a tensor that autograd made."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.DataParallel(nn.Linear(6, 6)), nn.Linear(6, 6)
        self.second.weight = self.first.module.weight
        self.norm, self.drop = nn.BatchNorm1d(6), nn.Dropout()
        zoo.randomised(self).double().train()
        self.last_loss = self.second.weight.sum()

    def forward(self, x, shift):
        return self.second(self.drop(self.norm(self.first(x)))) + shift


def test_a_live_module_compiles_from_examples_and_is_left_unchanged(capfd):
    model, x, shift = InTraining(), torch.randn(4, 6).double(), torch.randn(6).double()
    before, parts, random = copy.deepcopy(model.state_dict()), [*model.modules()], torch.get_rng_state()
    result = qplan.compile(nn.DataParallel(model), (x, shift), **ON_ORT)

    assert capfd.readouterr() == ("", "")
    assert [*model.modules()] == parts and all(part.training for part in parts)
    assert torch.equal(torch.get_rng_state(), random)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with qplan.load(result) as bundle:
        found = bundle.infer(x=x.numpy(), shift=shift.numpy())["output"]
    assert_close(found, eager(model.eval(), x.numpy(), shift.numpy())[0].astype(np.float32))
    assert result.plan == {"forward": (qplan.Stage(device="ort", backend="onnx", layers=range(2)),)}
    assert result.verification.error <= result.verification.tolerance
    assert (result.quality, result.prediction.first_token_s) == (None, None)
    assert repr(result) == "<CompileResult: InTraining on ort>"


@pytest.mark.parametrize(
    "convert",
    [lambda model, x: torch.export.export(model, (x,)), torch.jit.trace],
    ids=["exported", "torchscript"],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_live_program_compiles_in_another_thread(convert):
    model, x = zoo.randomised(nn.Sequential(nn.Linear(5, 3), nn.Tanh())), torch.randn(2, 5)
    thread = threading.Thread(target=qplan.compile, args=(convert(model, x), x), kwargs=ON_ORT)
    thread.start()
    thread.join()
    assert_close(qplan.load("build").infer(input=x.numpy())["output"], eager(model, x.numpy())[0])


def test_a_live_decoder_generates_its_own_tokens():
    model, steps = zoo.decoder("llama"), []
    model.config._attn_implementation = "sdpa"
    result = qplan.compile(model, weights="fp16", output="chat", progress=steps.append, **ON_ORT)
    expected = model.generate(torch.tensor([[5, 9, 2]]), max_new_tokens=4, do_sample=False)[0, 3:]
    assert qplan.load("chat").generate([5, 9, 2], max_new_tokens=4).ids == expected.tolist()
    assert model.config._attn_implementation == "sdpa"
    assert 0 < result.quality.kl < 1e-3
    assert "verifying against PyTorch" in steps


@pytest.mark.parametrize(
    ("inputs", "read"),
    [
        (np.zeros((2, 5)), "input=float32[2,5]"),
        ({"x": torch.zeros(1, 5)}, "x=float32[1,5]"),
        ({"x": "float32[n:1..3,5]"}, "x=float32[n:1..3,5]"),
        ("x=float32[7,5]", "x=float32[7,5]"),
    ],
)
def test_inputs_come_in_each_form(inputs, read):
    result = qplan.plan(nn.Sequential(nn.Linear(5, 3)), inputs, **ON_ORT)
    assert result.as_dict()["workload"]["inputs"] == [read]


def test_the_command_prints_what_the_function_returns():
    model, (spec,) = f"{ZOO}:Mlp", zoo.Mlp.inputs
    result = qplan.plan(model, spec, target=THREE_ENGINES, split="ov,tvm")
    command = ["plan", model, "--input", spec, "--target", THREE_ENGINES, "--split", "ov,tvm"]
    printed, returned = json.loads(harness.qplan(*command, "--json").stdout), result.as_dict()
    assert {**printed, "search": None} == json.loads(json.dumps({**returned, "search": None}))
    assert result.prediction.latency_s == printed["prediction"]["latency_s"]
    assert result.layers[0] in result.explain()


@pytest.mark.parametrize(("name", "options"), [("plan", PlanOptions), ("compile", CompileOptions)])
def test_every_flag_is_a_keyword(name, options):
    flags = {each.name for each in main.commands[name].params} - {"as_json", "explain", "report"}
    assert flags == {"model", "inputs", *options.__annotations__}


@pytest.mark.parametrize(
    ("model", "inputs", "options", "message"),
    [
        ("absent.pt", None, {}, "no such file"),
        (nn.Linear(2, 2), None, {"weights": "int3"}, "weights='int3': give one of 'fp32'"),
        (nn.Linear(2, 2), None, {"seed": -1}, "seed=-1: give a whole number"),
        (nn.Linear(2, 2), None, {"max_kl": float("nan")}, "give a number from 0"),
        (nn.Linear(2, 2), None, {"target": {}}, "give text or a path"),
        (nn.Linear(2, 2), None, {"model_class": "net.py:Net"}, "drop it"),
        (nn.Linear(2, 2), None, {}, "nothing says what forward's `input` looks like"),
        (nn.Linear(2, 2), [torch.zeros(2)] * 2, {}, "forward takes only input"),
        (nn.Linear(2, 2), [[1.0, 2.0]], {}, "a list is no input"),
        (nn.Linear(2, 2, device="meta"), torch.zeros(2), {}, "meta device"),
        (nn.Linear(2, 2).state_dict(), None, {}, "OrderedDict is no model"),
        ("model.pt", torch.zeros(2), {}, "give each example under its name"),
    ],
)
def test_bad_arguments_are_refused(model, inputs, options, message):
    with pytest.raises(qplan.QplanError, match=message):
        qplan.compile(model, inputs, **{**ON_ORT, **options})


def test_each_kind_of_failure_has_its_type(tmp_path):
    (tmp_path / "edge.yaml").write_text("devices: {cpu: {}}\nlimits: {latency: 1 ns}")
    with pytest.raises(qplan.NoPlanError, match=r"edge\.yaml:2"):
        qplan.plan(nn.Linear(2, 2), torch.zeros(2), target="edge.yaml")
    with pytest.raises(TypeError, match="did you mean weights"):
        qplan.plan("model.pt", weight="int8")
    with pytest.raises(qplan.BundleError, match="name a folder that `qplan compile` wrote"):
        qplan.load(tmp_path)
    locked = nn.Linear(2, 2)
    locked.lock = threading.Lock()
    with pytest.raises(qplan.QplanError, match="copying it failed"):
        qplan.plan(locked, torch.zeros(2), **ON_ORT)


def test_the_public_names_exist_and_none_imports_an_engine_or_torch():
    code = """
import sys, qplan, qplan.cli
for arguments in (["--version"], ["--help"], *([name, "--help"] for name in qplan.cli.main.commands)):
    qplan.cli.main(arguments, standalone_mode=False)
assert "numpy" not in sys.modules
from qplan import *
heavy = {"torch", "transformers", "onnx", "onnxruntime", "openvino", "tvm"}
sys.exit(sorted(heavy & sys.modules.keys()) or 0)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert f"qplan {qplan.__version__}" in done.stdout
