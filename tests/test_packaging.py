"""The wheel, and a bundle on a machine that has nothing else."""

import json
import shutil
import subprocess
import sys
import venv
import zipfile

from harness import ROOT, run_py

from qplan.runtime import Bundle


def test_the_wheel_holds_every_source_file(tmp_path):
    tree = tmp_path / "tree"
    for name in ("src", "passes", "planner", "backends", "templates"):
        shutil.copytree(
            ROOT / name,
            tree / name,
            symlinks=True,
            ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"),
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tree)
    expected = {
        f"qplan/{path.relative_to(tree)}".replace("src/qplan/", "")
        for pattern in ("*.py", "*.j2", "*.txt")
        for path in tree.rglob(pattern)
    }
    subprocess.run(
        [sys.executable, "-m", "build", "--outdir", tmp_path, tree], check=True, capture_output=True
    )
    assert expected <= set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())


def test_a_moved_bundle_runs_on_its_requirements_alone(decoder_bundle, tmp_path):
    original = decoder_bundle("llama", "ort,ov,tvm")
    moved, python = shutil.copytree(original, tmp_path / "another place"), tmp_path / "venv/bin/python"
    venv.create(tmp_path / "venv", with_pip=True)
    assert "pip install -r" in run_py(moved, "check", python=python).stderr
    subprocess.run([python, "-m", "pip", "install", "-q", "-r", moved / "requirements.txt"], check=True)
    installed = subprocess.run(
        [python, "-m", "pip", "list", "--format=json"], capture_output=True, check=True
    ).stdout
    assert not {package["name"] for package in json.loads(installed)} & {
        "torch",
        "transformers",
        "qplan",
        "onnx",
    }

    assert run_py(moved, "check", python=python).returncode == 0
    found = json.loads(run_py(moved, "generate", "--prompt", "Hi", "--chat", "--json", python=python).stdout)
    assert found["ids"] == Bundle(original).generate([{"role": "user", "content": "Hi"}]).ids
