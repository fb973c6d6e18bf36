import argparse
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
import zoo
from harness import ZOO, assert_close, compile_to, eager, source

from qplan.errors import QplanError
from qplan.passes.load import load
from qplan.passes.load.guards import check_guards
from qplan.runtime import Bundle

X = np.random.default_rng(0).standard_normal((3, 12), np.float32)


def trained():
    """Its weights differ from those that the class starts with."""
    module = zoo.Mlp()
    module.third.bias.data += 1
    return module


def export(path, **bounds):
    with path.open("wb") as file:
        shapes = ({0: torch.export.Dim("batch", **bounds)},)
        torch.export.save(torch.export.export(trained(), (torch.tensor(X),), dynamic_shapes=shapes), file)


def opened(path, inputs=zoo.Mlp.inputs, **options):
    return load(source(path, inputs, **options), 16)


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


@pytest.mark.parametrize(
    ("save", "options"),
    [
        (lambda path: torch.save(trained().state_dict(), path), {"model_class": f"{ZOO}:Mlp"}),
        (
            lambda path: torch.save({"epoch": 3, "state_dict": trained().state_dict()}, path),
            {"model_class": f"{ZOO}:Mlp"},
        ),
        (lambda path: torch.save(trained().train(), path), {"model_class": f"{ZOO}:Mlp"}),
        (lambda path: torch.save(trained(), path), {"trust": True}),
        (lambda path: torch.save(trained().double(), path), {"trust": True}),
        (lambda path: export(path, max=8), {"inputs": ()}),
        (export, {}),
    ],
    ids=[
        "state dict",
        "checkpoint",
        "module and class",
        "trusted module",
        "float64",
        "exported",
        "exported, unbounded",
    ],
)
def test_each_way_of_saving_compiles(save, options, tmp_path):
    save(tmp_path / "model.pt")
    bundle = Bundle(
        compile_to(tmp_path / "build", tmp_path / "model.pt", "ort", **{"inputs": zoo.Mlp.inputs, **options})
    )
    for x in (X, X[:1]):
        assert_close(bundle.infer(x=x)["output"], eager(trained(), x)[0])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04 and no more", "cut short"),
        (b"<html>404</html>", "a web page"),
        (b"GGUF\x03", "cut short"),
        (b"tjgg\x03", "from before GGUF"),
        (b"\x08\x0a\x12\x07pytorch", "an ONNX model"),
        (b"weights", "neither torch.save nor"),
        (b"\x80\x02 not a pickle", "cannot read it"),
    ],
)
def test_a_file_that_is_no_model_says_what_it_is(content, cause, tmp_path):
    (tmp_path / "model.pt").write_bytes(content)
    with pytest.raises(QplanError, match=cause) as raised:
        opened(tmp_path / "model.pt")
    assert "--trust" not in str(raised.value)


@pytest.mark.parametrize(
    ("content", "options", "cure"),
    [
        (lambda: trained().state_dict(), {}, "add --model-class"),
        (lambda: trained().state_dict(), {"model_class": f"{ZOO}:Skips"}, "does not fit.*f1.weight"),
        (lambda: trained().state_dict(), {"model_class": f"{ZOO}:Nothing"}, "no callable `Nothing`"),
        (lambda: trained().state_dict(), {"model_class": "absent.py:Net"}, "there is no file"),
        (trained, {}, "zoo.Mlp.*--model-class.*--trust"),
        (trained, {"trust": True, "inputs": ()}, "--input 'x="),
        (trained, {"trust": True, "inputs": ["x=float32[1,12]", "y=float32[1]"]}, "no parameter `y`"),
        (trained, {"trust": True, "inputs": ["x=int64[1,12]"]}, "cannot run it on x=int64.*correct the type"),
        (lambda: torch.nn.Sequential(torch.nn.Conv1d(1, 1, 1)), {"inputs": ["x=uint8[1,1,4]"]}, "x=uint8"),
        (lambda: [1, 2], {}, "neither a module nor a state dict"),
    ],
)
def test_what_is_missing_is_named(content, options, cure, tmp_path):
    torch.save(content(), tmp_path / "model.pt")
    with pytest.raises(QplanError, match=cure):
        opened(tmp_path / "model.pt", **options)


def test_a_pickle_runs_nothing_without_trust(tmp_path):
    torch.save(Payload(tmp_path / "ran"), tmp_path / "model.pt")
    with pytest.raises(QplanError, match="mkdir.*--trust"):  # noqa: RUF043
        opened(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("entry", ["sample_inputs/model.pt", "models/model.json"])
def test_an_exported_program_runs_nothing_without_trust(entry, tmp_path):
    export(tmp_path / "clean.pt2", max=8)
    torch.save(Payload(tmp_path / "ran"), tmp_path / "payload")
    call = f"__import__('os').mkdir('{tmp_path}/ran') or Symbol(".encode()
    with (
        zipfile.ZipFile(tmp_path / "clean.pt2") as clean,
        zipfile.ZipFile(tmp_path / "model.pt2", "w") as changed,
    ):
        for name in clean.namelist():
            content = clean.read(name)
            if name.endswith(entry):
                content = (
                    content.replace(b"Symbol(", call)
                    if entry.endswith("json")
                    else (tmp_path / "payload").read_bytes()
                )
            changed.writestr(name, content)
    with pytest.raises(QplanError, match="--trust"):
        opened(tmp_path / "model.pt2")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("bounds", "inputs", "cure"),
    [
        ({}, (), "no upper bound"),
        ({"max": 4}, zoo.Mlp.inputs, "narrow the range"),
        ({"max": 8}, ["x=float32[2,13]"], "exported for"),
    ],
)
def test_an_exported_program_keeps_its_own_shapes(bounds, inputs, cure, tmp_path):
    export(tmp_path / "model.pt2", **bounds)
    with pytest.raises(QplanError, match=cure):
        opened(tmp_path / "model.pt2", inputs)


def test_a_checkpoint_that_lacks_weights_is_refused(tmp_path):
    model = zoo.decoder("neox")
    model.save_pretrained(
        tmp_path, state_dict={k: v for k, v in model.state_dict().items() if "final_layer_norm" not in k}
    )
    with pytest.raises(QplanError, match="final_layer_norm"):
        opened(tmp_path, ())


def test_a_bf16_checkpoint_is_converted_and_says_so(tmp_path):
    zoo.decoder("llama").bfloat16().save_pretrained(tmp_path)
    model = opened(tmp_path, ())
    assert model.module.dtype == torch.float32
    assert model.notes == ("weights stored as bfloat16 are read as fp32",)


def test_an_exported_programs_guards_bound_its_sizes(tmp_path):
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x * 2 if x.shape[0] == 10 else x + 1

    program = torch.export.export(
        Branching(), (torch.tensor(X),), dynamic_shapes=({0: torch.export.Dim.AUTO},)
    )
    torch.export.save(program, tmp_path / "model.pt2")
    assert str(opened(tmp_path / "model.pt2", ["x=float32[b:1..9,12]"]).inputs[0]) == "x=float32[b:1..9,12]"
    with pytest.raises(QplanError, match="fails for b=10"):
        opened(tmp_path / "model.pt2", ["x=float32[b:2..32,12]"])


def test_a_guard_is_never_run_as_code(tmp_path):
    with pytest.raises(QplanError, match="cannot check"):
        check_guards(
            [f"__import__('os').mkdir('{tmp_path}/ran')"], source("", zoo.Mlp.inputs).inputs, "model.pt2"
        )
    assert not (tmp_path / "ran").exists()


def test_a_training_checkpoint_opens_as_it_was_saved(tmp_path):
    weights = torch.nn.DataParallel(trained()).state_dict()
    torch.save(
        {"net": weights, "loss": np.float64(0.5), "args": argparse.Namespace(lr=1)}, tmp_path / "model.pt"
    )
    assert torch.equal(
        opened(tmp_path / "model.pt", model_class=f"{ZOO}:Mlp").module.third.bias, trained().third.bias
    )


@pytest.mark.parametrize(("activation", "trust"), [("functional.silu", False), ("functional.softsign", True)])
def test_a_module_saved_by_its_training_script(activation, trust, tmp_path):
    script = tmp_path / f"train_{trust}.py"
    script.write_text(
        f"import torch\nclass Net(torch.nn.Module):\n def forward(self, x): return self.act(x)\n"
        f"if __name__ == '__main__':\n net = Net(); net.act = torch.nn.{activation}; torch.save(net,"
        " 'model.pt')\n"
    )
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True)
    model = opened(tmp_path / "model.pt", model_class=f"{script}:Net", trust=trust)
    assert model.module.act.__name__ == activation.partition(".")[2]


def test_padding_in_torchs_own_encoder_is_computed_as_under_no_grad(tmp_path):
    bundle = Bundle(compile_to(tmp_path, f"{ZOO}:Padded", "ort", zoo.Padded.inputs))
    x, at_the_ends = torch.randn(2, 6, 8), torch.arange(6) >= torch.tensor([[3], [6]])
    for padding in (at_the_ends, at_the_ends.flip(1)):  # PyTorch zeroes only the first kind
        with torch.no_grad():
            assert_close(bundle.infer(x=x, padding=padding)["output"], zoo.Padded()(x, padding).numpy())


def test_a_tokenizer_that_only_transformers_runs_is_left_out_with_a_note(tmp_path):
    import transformers

    zoo.decoder("llama").save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").touch()
    model = load(source(tmp_path), 8, True)
    assert model.tokenizer_json is None
    assert any("takes token ids" in note for note in model.notes)


def test_a_lack_of_memory_is_not_blamed_on_the_files(tmp_path, monkeypatch):
    zoo.decoder("llama").save_pretrained(tmp_path)
    monkeypatch.setattr("qplan.passes.load.hugging_face._build", lambda *_: torch.empty(2**60))
    with pytest.raises(QplanError, match="ran out of disk or memory"):
        load(source(tmp_path), 8, True)
