"""A compile changes its folder only when it succeeds, and only if the folder is a bundle."""

import json
import signal
import subprocess
import sys

import pytest
import torch
import zoo
from harness import THREE_ENGINES, ZOO, compile_to, qplan, refusal, run_py

from qplan.backends.onnx import fused
from qplan.build import publish
from qplan.errors import QplanError

COMPILE = ["compile", f"{ZOO}:Mlp", "--input", zoo.Mlp.inputs[0], "--target", THREE_ENGINES, "--split", "ort"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def previous(tmp_path):
    return compile_to(tmp_path / "build", f"{ZOO}:Skips", "ov", zoo.Skips.inputs)


def test_stages_that_differ_from_pytorch_are_never_shipped(previous, monkeypatch):
    before = contents(previous.parent)
    monkeypatch.setitem(fused.CPU_RULES, "Activation", lambda e, node: e.op("LeakyRelu", node.inputs[0]))
    assert "differ from PyTorch in `output`" in refusal(qplan(*COMPILE, "-o", previous), status=4)
    assert contents(previous.parent) == before


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM], ids=lambda s: s.name)
def test_an_interrupted_compile_leaves_the_previous_bundle_whole(previous, interruption):
    before = contents(previous)
    code = (
        "import os, signal; from qplan import cli; from qplan.build import evidence;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        f"evidence.verified = lambda *_: os.kill(os.getpid(), {int(interruption)}); cli.main()"
    )
    result = subprocess.run(
        [sys.executable, "-c", code, *map(str, COMPILE), "-o", previous], capture_output=True, text=True
    )
    assert result.returncode == 130
    assert "Traceback" not in result.stderr
    assert contents(previous) == before
    assert qplan(*COMPILE, "-o", previous).exit_code == 0
    assert list(previous.parent.iterdir()) == [previous]


@pytest.mark.parametrize("atomic", [True, False])
def test_recompiling_drops_old_stages_and_keeps_the_users_files(previous, atomic, monkeypatch):
    if not atomic:
        monkeypatch.setattr(publish, "_RENAME_EXCHANGE", -1)
    (previous / "notes/empty").mkdir(parents=True)
    (previous / "notes/mine.txt").write_text("mine")
    assert qplan(*COMPILE, "-o", previous).exit_code == 0
    assert [path.name for path in (previous / "stages").iterdir()] == ["onnx"]
    assert (previous / "notes/mine.txt").read_text() == "mine"
    assert (previous / "notes/empty").is_dir()
    assert run_py(previous, "check").returncode == 0


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_a_folder_that_is_not_a_bundle_is_left_alone(name, tmp_path):
    (tmp_path / name).write_text('{"files": [], "format": "web app"}')
    before = contents(tmp_path)
    for output in (tmp_path, tmp_path / name):
        assert "not a bundle" in refusal(qplan(*COMPILE, "-o", output))
    assert contents(tmp_path) == before


def test_a_full_disk_is_one_message(previous):
    before = contents(previous.parent)
    with pytest.raises(QplanError, match="No space left"), publish.publishing(previous) as staging:
        (staging / "weights").symlink_to("/dev/full")
        (staging / "weights").write_bytes(b"x")
    assert contents(previous.parent) == before


def test_a_name_stays_text_and_no_path_enters_the_bundle(tmp_path):
    model = tmp_path / '<b>\'"""; exit(7) #\n.pt'
    torch.save(torch.nn.Sequential(torch.nn.Linear(2, 2)), model)
    bundle = compile_to(tmp_path / "build", model, "ov", ["x=float32[1,2]"])
    assert not [path for path, content in contents(bundle).items() if str(tmp_path).encode() in content]
    assert json.loads((bundle / "manifest.json").read_text())["model"] == model.name
    assert "<b>" not in (bundle / "report.html").read_text()
    assert run_py(bundle, "check").returncode == 0


def test_a_bundle_that_a_killed_compile_had_moved_aside_is_put_back(previous):
    before, abandoned = contents(previous), previous.with_name(".build.qplan-0123456789ab")
    (abandoned / "new").mkdir(parents=True)
    previous.rename(abandoned / "old")
    publish.tidy(previous)
    assert contents(previous.parent) == before
