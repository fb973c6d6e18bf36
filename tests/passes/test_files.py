"""Files as training leaves them. Each must give the weights that were trained, or say what is wrong."""

import collections
import copy
import json
import pathlib
import pickle
import random
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import zoo
from harness import ZOO, assert_close, compile_to, eager, planned, source
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from qplan.errors import QplanError
from qplan.passes.load import load
from qplan.runtime import Bundle

X = np.random.default_rng(0).standard_normal((3, 12), np.float32)
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")
INPUTS, CLASS = zoo.Mlp.inputs, f"{__file__}:Net"


class Net(nn.Module):
    """Its weights differ each time that it is built. Two are tied, and its answer depends on its mode."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(12, 12), nn.BatchNorm1d(12), nn.Dropout())
        self.head = nn.Linear(12, 12)
        self.head.weight = self.body[0].weight
        self.body[1].running_mean.normal_()

    def forward(self, x):
        return self.head(self.body(x).reshape(x.shape[0], -1).tanh())


@pytest.fixture
def net():
    torch.manual_seed(1)
    return Net()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


def opened(path, inputs=INPUTS, **options):
    return load(source(path, inputs, **options), 16)


def assert_is(model, net):
    with torch.no_grad():
        assert_close(model.eager({"x": torch.tensor(X)}).numpy(), eager(net.float().eval(), X)[0], 1e-6)


def prefixed(net, prefix):
    return {prefix + name: tensor for name, tensor in net.state_dict().items()}


def optimiser_state(net):
    optimiser = torch.optim.Adam((other := copy.deepcopy(net)).parameters())
    other(torch.tensor(X)).sum().backward()
    optimiser.step()
    return optimiser.state_dict()


def with_compiled_body(net):
    other = copy.deepcopy(net)
    other.body = torch.compile(other.body)
    return other


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    changed = {name: change(name, content) for name, content in entries.items()}
    assert changed != entries
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in changed.items():
            archive.writestr(name, content)


def export(module, path, dtype=torch.float32):
    shapes = ({0: torch.export.Dim("batch", max=8)},)
    with path.open("wb") as file:
        program = torch.export.export(module, (torch.tensor(X, dtype=dtype),), dynamic_shapes=shapes)
        torch.export.save(program, file)


CHECKPOINTS = {
    "optimiser": lambda net: {"epoch": 3, "optimizer": optimiser_state(net), "model": net.state_dict()},
    "own key": lambda net: {"run": {"generator": net.state_dict()}, "best": torch.tensor(0.9)},
    "tuple": lambda net: (net.state_dict(), optimiser_state(net), 3),
    "flat": lambda net: {**net.state_dict(), "epoch": 3, "note": "best"},
    "compiled and parallel": lambda net: prefixed(net, "module._orig_mod."),
    "compiled part": lambda net: with_compiled_body(net).state_dict(),
    "averaged": lambda net: torch.optim.swa_utils.AveragedModel(net).state_dict(),
    "lightning": lambda net: {"state_dict": prefixed(net, "net.") | {"loss.weight": torch.ones(12)}},
    "records": lambda net: {
        "model": net.state_dict(),
        "random": (np.random.get_state(), random.getstate(), torch.get_rng_state()),
        "folder": pathlib.Path("runs"),
        "history": collections.defaultdict(list, loss=[np.float16(1)]),
        "torch": torch.__version__,
    },
    "loss": lambda net: {"model": net.state_dict(), "criterion": nn.AdaptiveLogSoftmaxWithLoss(8, 4, [2])},
    "module": lambda net: {"model": net, "optimizer": optimiser_state(net), "loss": nn.MSELoss()},
    "parallel module": nn.DataParallel,
}


@pytest.mark.parametrize("content", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_a_checkpoint_gives_the_trained_weights_without_trust(content, net, path):
    torch.save(content(net), path)
    assert_is(opened(path, model_class=CLASS), net)


@pytest.mark.parametrize("name", ["optimiser", "records", "lightning"])
def test_without_its_class_a_checkpoint_asks_for_that_alone(name, net, path):
    torch.save(CHECKPOINTS[name](net), path)
    with pytest.raises(QplanError, match="add --model-class") as raised:
        opened(path)
    assert "--trust" not in str(raised.value)


@pytest.mark.parametrize("part", [nn.Module.state_dict, lambda module: module], ids=["weights", "modules"])
def test_of_two_models_the_usual_one_is_taken_and_else_neither(part, net, path):
    torch.save({"ema": part(Net()), "model": part(net)}, path)
    model = opened(path, model_class=CLASS)
    assert_is(model, net)
    assert "under `ema`; qplan took those under `model`" in model.notes[0]
    torch.save({"teacher": part(Net()), "student": part(net)}, path)
    with pytest.raises(QplanError, match="several models, under `teacher`, `student`"):
        opened(path, model_class=CLASS)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"head.bias": None}, "does not fit.*Missing.*head.bias"),
        ({"head.lora": torch.ones(1)}, "does not fit.*Unexpected.*head.lora"),
        ({"head.bias": torch.ones(5)}, "does not fit.*size mismatch"),
        ({"head.bias": torch.ones(12, dtype=torch.int8)}, "already quantised"),
        ({"head.bias": torch.ones(12).to(torch.float8_e4m3fn)}, "already quantised"),
        ({"head.bias": torch.ones(12, device="meta")}, "meta device"),
    ],
)
def test_no_weight_is_left_random_dropped_or_misread(change, cause, net, path):
    torch.save({"model": net.state_dict() | change}, path)
    with pytest.raises(QplanError, match=cause):
        opened(path, model_class=CLASS)


def test_training_mode_and_wrappers_come_off_a_whole_module(net, path):
    torch.save(torch.compile(with_compiled_body(net.train())), path)
    model = opened(path, trust=True)
    assert type(model.module.body) is nn.Sequential
    assert_is(model, net)
    assert model.notes == ("it was saved in training mode, and runs in eval mode",)


def test_a_program_exported_in_training_mode_is_refused(net, path):
    export(net.train(), path)
    with pytest.raises(QplanError, match="eval"):
        planned(path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("form", ["state", "module", "exported"])
def test_narrow_floats_are_converted_and_budgeted_as_they_run(form, dtype, net, path):
    def weight_bytes(dtype):
        net.to(dtype).eval()
        if form == "exported":
            export(net, path, dtype)
        else:
            torch.save(net.state_dict() if form == "state" else net, path)
        plan = planned(path, INPUTS, model_class=CLASS)
        assert_is(plan.model, net)
        return sum(sum(layer.weights.values()) for layer in plan.costs.layers), plan.model.notes

    quantised, notes = weight_bytes(dtype)
    assert notes == (f"weights stored as {str(dtype)[6:]} are read as fp32",)
    assert weight_bytes(torch.float32) == (quantised, ())


def test_cuda_tensors_open_on_a_cpu(net, path, monkeypatch):
    net.device, net.scale = torch.device("cuda:1"), torch.ones(1).half()
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
    torch.save(net, path)
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load(path, weights_only=False)
    model = opened(path, model_class=CLASS)
    assert_is(model, net)
    assert (model.module.device.type, model.module.scale.dtype) == ("cpu", torch.float32)


def test_a_program_exported_in_fp16_on_a_gpu_compiles(net, path, tmp_path):
    export(net.half().eval(), path, torch.float16)
    rewritten(path, lambda _, text: text.replace(b'"cpu", "index": null', b'"cuda", "index": 0'))
    found = Bundle(compile_to(tmp_path / "build", path, "ort")).infer(x=X)["output"]
    assert_close(found, eager(net.float(), X)[0])


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_shards_open_by_their_folder_their_index_or_any_one(suffix, net, tmp_path):
    weights = {name: tensor for name, tensor in net.state_dict().items() if name != "head.weight"}
    files = {name: f"model-{index % 2}.{suffix}" for index, name in enumerate(weights)}
    for file in set(files.values()):
        save = torch.save if suffix == "bin" else safetensors.torch.save_file
        save({name: weights[name] for name in files if files[name] == file}, tmp_path / file)
    (tmp_path / "model.index.json").write_text(json.dumps({"weight_map": files}))
    for name in ("", "model.index.json", f"model-1.{suffix}"):
        assert_is(opened(tmp_path / name, model_class=CLASS), net)

    (tmp_path / f"model-0.{suffix}").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(QplanError, match=r"model-0.* Git LFS pointer"):
        opened(tmp_path, model_class=CLASS)
    (tmp_path / f"model-0.{suffix}").unlink()
    with pytest.raises(QplanError, match=r"model-0.* download every shard"):
        opened(tmp_path, model_class=CLASS)


def test_safetensors_under_any_name(net, path):
    safetensors.torch.save_model(net, path)
    assert_is(opened(path, model_class=CLASS), net)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(QplanError, match="safetensors cannot read it"):
        opened(path, model_class=CLASS)


def test_a_transformers_model_in_shards_or_in_a_pickle(path, tmp_path):
    original, ids = zoo.decoder("llama"), torch.tensor([[1, 2, 3]])
    original.save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    assert len(list(tmp_path.glob("shards/*.safetensors"))) > 1
    torch.save(original, path)
    with pytest.raises(QplanError, match=r"pickled transformers\..*save_pretrained.*--trust"):
        opened(path, ())
    with pytest.raises(QplanError, match="or give its folder"):
        opened(next(tmp_path.glob("shards/*.safetensors")), ())
    for model in (opened(tmp_path / "shards", ()), opened(path, (), trust=True)):
        torch.testing.assert_close(model.eager({"ids": ids}), original(ids).logits, atol=1e-4, rtol=0)
    assert Bundle(compile_to(tmp_path / "build", path, "ort", trust=True)).generate([1, 2, 3]).ids


def test_remote_code_runs_only_with_trust(tmp_path):
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    for name in (tmp_path, tmp_path / "config.json"):
        with pytest.raises(QplanError, match=r"its own code.*--trust"):
            load(source(name), 16, weights=False)
    assert not (tmp_path / "ran").exists()


def test_torchscript_that_takes_more_than_tensors_is_refused(path):
    class Gain(nn.Module):
        def forward(self, x, gain: float = 3.0):
            return x * gain

    torch.jit.save(torch.jit.script(Gain()), path)
    with pytest.raises(QplanError, match="`gain` is not a plain tensor"):
        opened(path, trust=True)


@pytest.mark.parametrize("how", ["traced", "scripted", "frozen"])
def test_torchscript_compiles_with_trust_whatever_its_name(how, net, tmp_path):
    net.train(how == "scripted")
    script = torch.jit.trace(net, torch.tensor(X)) if how == "traced" else torch.jit.script(net)
    torch.jit.save(torch.jit.freeze(script) if how == "frozen" else script, path := tmp_path / "model.pt2")
    with pytest.raises(QplanError, match=r"it is TorchScript.*--trust"):
        opened(path)
    bundle = Bundle(compile_to(tmp_path / "build", path, "ort", INPUTS, trust=True))
    for x in (X, X[:1]):
        assert_close(bundle.infer(x=x)["output"], eager(net.eval(), x)[0])


def test_a_traced_network_keeps_its_inputs_and_their_axes(path, tmp_path):
    def arrays(batch, length):
        return {"ids": np.arange(batch * length).reshape(batch, -1), "x": np.ones((batch, length, 6), "f")}

    torch.jit.save(torch.jit.trace(zoo.Assorted(), tuple(map(torch.tensor, arrays(2, 4).values()))), path)
    bundle = Bundle(compile_to(tmp_path / "build", path, "ort", zoo.Assorted.inputs, trust=True))
    for found, expected in zip(
        bundle.infer(arrays(3, 5)).values(), eager(zoo.Assorted(), **arrays(3, 5)), strict=True
    ):
        assert_close(found, expected)


def test_a_class_that_cannot_be_imported_is_named(net, path):
    torch.save(net, path)
    lost = "x" * len(__name__)
    rewritten(path, lambda _, content: content.replace(__name__.encode(), lost.encode()))
    for trust in (False, True):
        with pytest.raises(QplanError, match=f"{lost}.*--model-class"):
            opened(path, trust=trust)


@pytest.mark.parametrize("form", ["beside weights", "in a record", "plain", "legacy", "protocol 4"])
def test_a_pickle_runs_nothing_wherever_it_hides(form, net, path, tmp_path):
    class Payload:
        def __reduce__(self):
            return exec, (f"open({str(tmp_path / 'ran')!r}, 'w')",)

    if form == "plain":
        path.write_bytes(pickle.dumps(Payload(), 2))
    else:
        hidden = np.array([Payload()]) if form == "in a record" else Payload()
        options = {
            "_use_new_zipfile_serialization": form != "legacy",
            "pickle_protocol": 4 if "4" in form else 2,
        }
        torch.save({"model": net.state_dict(), "extra": hidden}, path, **options)
    with pytest.raises(QplanError, match="--trust"):
        opened(path, model_class=CLASS)
    assert not (tmp_path / "ran").exists()


@given(st.floats(0, 1, exclude_max=True), st.integers(0, 255), st.booleans())
def test_a_damaged_archive_is_refused_or_unharmed(tmp_path_factory, where, flip, cut):
    net, path = zoo.Mlp(), tmp_path_factory.getbasetemp() / "damaged.pt"
    net.third.bias.data += 1
    torch.save(net.state_dict(), path)
    content = bytearray(path.read_bytes())
    content[at := int(where * len(content))] ^= flip
    path.write_bytes(content[:at] if cut else content)
    try:
        model = opened(path, model_class=f"{ZOO}:Mlp")
    except QplanError as error:
        assert "--trust" not in str(error)
    else:
        assert_is(model, net)
