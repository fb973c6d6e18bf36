"""Installs the peers in a virtual environment of their own, and exports a model with each one's own tool."""

import os
import subprocess
import sys
from pathlib import Path

_PACKAGES = [
    "onnxruntime-genai",
    "openvino-genai",
    "onnx",
    "onnx-ir",
    "nncf",
    "optimum~=2.3",
    "transformers<5.6",
    "huggingface-hub<1.22",
    "requests",
    "setuptools",
]
_QUIET = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def install(work: Path) -> Path:
    """Returns the environment's Python."""
    python, done = work / "peers/bin/python", work / "peers/installed"
    if not done.exists():
        _run(sys.executable, "-m", "venv", work / "peers")
        # Without its dependencies, since optimum-intel asks for torchvision, which text models do not need.
        for packages in (["torch==2.13.0"], _PACKAGES, ["--no-deps", "optimum-intel~=2.2"]):
            _run(python, "-m", "pip", "install", "--quiet", *packages)
        done.touch()
    return python


def export(python: Path, model: Path, work: Path) -> tuple[Path, Path]:
    """At fp32. Returns the folders for onnxruntime-genai and for OpenVINO GenAI."""
    ort, ov = work / "onnxruntime-genai", work / "openvino-genai"
    if not (ort / "genai_config.json").exists():
        _run(
            python,
            "-m",
            "onnxruntime_genai.models.builder",
            "-i",
            model,
            "-o",
            ort,
            "-p",
            "fp32",
            "-e",
            "cpu",
            "-c",
            work / "cache",
        )
    if not (ov / "openvino_tokenizer.xml").exists():
        task = ["--task", "text-generation-with-past", "--weight-format", "fp32"]
        _run(python, "-m", "optimum.commands.optimum_cli", "export", "openvino", "-m", model, *task, ov)
    return ort, ov


def _run(*command: object) -> None:
    subprocess.run(
        [str(part) for part in command], check=True, stdout=sys.stderr, env={**_QUIET, **os.environ}
    )
