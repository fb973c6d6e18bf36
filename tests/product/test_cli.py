import json
import shutil
import subprocess
import sys

import pytest
import zoo
from click.testing import CliRunner
from harness import ROOT, THREE_ENGINES, ZOO, qplan, refusal, run_py

from qplan.cli import main

MLP = [f"{ZOO}:Mlp", "--input", zoo.Mlp.inputs[0]]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_example_compiles_and_matches_pytorch(tmp_path):
    example = [sys.executable, ROOT / "examples/classifier.py"]
    shutil.copy(ROOT / "examples/edge.yaml", tmp_path)
    subprocess.run([*example, "save"], check=True)
    result = qplan("compile", "model.pt", "--target", "edge.yaml")
    assert "predicted, not measured" in result.stdout
    assert "verifying" in result.stderr
    assert run_py(tmp_path / "build", "infer", "--input", "in.npz", "--output", "out.npz").returncode == 0
    assert subprocess.run([*example, "compare"]).returncode == 0


def test_plan_needs_no_weights_and_decides_as_compile_does(decoder_folder, tmp_path):
    (tmp_path / "config").mkdir()
    shutil.copy(decoder_folder("llama") / "config.json", tmp_path / "config")
    options = ["--target", THREE_ENGINES, "--split", "ort:2,tvm", "--json"]
    planned = json.loads(qplan("plan", "config", *options).stdout)
    assert not (tmp_path / "build").exists()
    compiled = json.loads(qplan("compile", decoder_folder("llama"), *options).stdout)
    for key in ("plan", "prediction", "single_device", "layers"):
        assert planned[key] == compiled[key]
    stages = [
        {"device": "ort", "backend": "onnx", "layers": [0, 2]},
        {"device": "tvm", "backend": "tvm", "layers": [2, 6]},
    ]
    assert planned["plan"] == {"prefill": stages, "decode": stages}
    assert planned["prediction"]["basis"] == "datasheet"
    assert planned["layers"][1]["decode"]["dasi"]["ov"] < planned["layers"][1]["prefill"]["dasi"]["ov"]


def test_this_machine_is_the_default_target_and_probe_writes_it(tmp_path):
    assert qplan("probe", "-o", "here.yaml").exit_code == 0
    assert "exists" in refusal(qplan("probe", "-o", "here.yaml"))
    default, probed = (
        json.loads(qplan("plan", *MLP, "--json", *more).stdout) for more in ([], ["--target", "here.yaml"])
    )
    assert (
        default["plan"]
        == probed["plan"]
        == {"forward": [{"device": "cpu", "backend": "onnx", "layers": [0, 3]}]}
    )


def test_a_missed_limit_emits_nothing_and_says_what_would_pass(tmp_path):
    (tmp_path / "edge.yaml").write_text("devices: {cpu: {}}\nlimits:\n  latency: 1 us\n")
    assert "edge.yaml:3" in refusal(qplan("compile", *MLP, "--target", "edge.yaml"), status=3)
    assert not (tmp_path / "build").exists()


@pytest.mark.parametrize(
    ("arguments", "target", "message"),
    [
        (["absent.pt"], None, "absent.pt: no such file"),
        (["."], None, "no config.json"),
        ([*MLP, "--target", "absent.yaml"], None, "absent.yaml"),
        ([*MLP, "--split", "gpu"], None, "gpu"),
        (MLP, "devices: {cpu: {}}\nworkload: {cache: int4}", "edge.yaml:2: workload.cache: no engine"),
        ([f"{ZOO}:Mlp", "--input", "x=float32[1,13]"], None, "tracing failed at zoo.py"),
        (MLP, "devices:\n  cpu: {bandwith: 1 GB/s}", "edge.yaml:2"),
        (
            [f"{ZOO}:Mlp"],
            "devices: {cpu: {}}\nworkload: {inputs: ['x=float32(1)']}",
            "edge.yaml:2: workload.inputs",
        ),
    ],
)
def test_bad_input_gets_one_message(arguments, target, message, tmp_path):
    if target:
        (tmp_path / "edge.yaml").write_text(target)
    assert message in refusal(qplan("compile", *arguments, *(["--target", "edge.yaml"] if target else [])))
    assert not (tmp_path / "build").exists()


def test_without_a_terminal_it_is_quiet_and_plain_unless_asked():
    command = ["plan", *MLP, "--target", str(THREE_ENGINES)]
    quiet, asked = (CliRunner().invoke(main, [*command, *more], color=True) for more in ([], ["--progress"]))
    assert (quiet.exit_code, quiet.stderr) == (0, "")
    assert "] tracing" in asked.stderr
    assert asked.stdout == quiet.stdout
    assert not {"\x1b", "\r"} & set(asked.output)


def test_bash_completes_commands_choices_and_files(tmp_path):
    (tmp_path / "qplan").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m qplan "$@"\n')
    (tmp_path / "qplan").chmod(0o755)
    script = f"""{qplan("completion", "bash").stdout}
compopt() {{ echo "$2"; }}
try() {{ COMP_WORDS=(qplan "$@") COMP_CWORD=$# COMPREPLY=()
  _qplan_completion ./qplan; echo "${{COMPREPLY[*]}}"; }}
try di; try compile model.pt --weights int; try compile model.pt --target ed"""
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["diff", "int8", "int4", "default"], done.stderr
    assert all("_QPLAN_COMPLETE" in qplan("completion", shell).stdout for shell in ("zsh", "fish"))


def test_presets_lists_the_catalogue_and_gives_each_figures_origin():
    every, table = json.loads(qplan("presets", "--json").stdout), qplan("presets").stdout
    assert [line.split()[0] for line in table.splitlines()[1:-2]] == list(every)
    name = next(name for name, preset in every.items() if preset["plan_only"])
    origins = qplan("presets", name).stdout
    assert every[name]["plan_only"] in origins
    for figure in every[name]["figures"].values():
        assert figure["origin"] in origins
        assert figure["origin"].startswith("estimate") == figure["estimate"]
    assert "did you mean" in refusal(qplan("presets", name[:-1] + "x"))
