"""The runner on Python 3.10, with the releases that requirements.txt gives it there."""

import ast
import json
import os
import re
import signal
import subprocess
import sys
import urllib.request

import numpy as np
import pytest
import torch
import zoo
from fleet import Fleet, loopback, write_target
from harness import ROOT, THREE_ENGINES, compile_to, run_py
from PIL import Image

import qplan
from qplan.runtime import Bundle

PYTHON = ROOT / ".venv/py310/bin/python"
pytestmark = pytest.mark.skipif(not PYTHON.exists(), reason="run scripts/setup-py310")
FIXTURES = {
    "decoder_bundle",
    "decoder_folder",
    "compile_once",
    "pair",
    "alone",
    "fleet",
    "log",
}  # of conftest.py
CHAT = [{"role": "user", "content": "Hi"}]


def install(*arguments):
    subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", "--no-compile", *arguments], check=True)


def installed(bundle):
    install("-r", bundle / "requirements.txt")
    return bundle


def answer(bundle, *arguments):
    done = run_py(bundle, *arguments, python=PYTHON)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def decoder(decoder_bundle):
    return installed(decoder_bundle("llama", "ort,ov,tvm"))


class TestBundles:
    @pytest.mark.parametrize("weights", ["fp32", "int4"])
    def test_a_decoder_on_every_engine(self, weights, decoder, decoder_bundle):
        assert "gives PyTorch's answer" in answer(decoder_bundle("llama", "ort,ov,tvm", weights), "check")

    def test_chat_best_of_and_bench(self, decoder):
        found = json.loads(answer(decoder, "generate", "--prompt", "Hi", "--chat", "--json"))
        assert found["ids"] == Bundle(decoder).generate(CHAT).ids
        options = ["--ids", "5,6", "--best-of", 2, "--max-new-tokens", 4, "--json"]
        assert json.loads(answer(decoder, "generate", *options))["selection"]
        assert json.loads(answer(decoder, "bench", "--runs", 1, "--json"))["per_token_s"] > 0

    def test_the_server_answers_streams_and_ends_cleanly(self, decoder):
        command = [PYTHON, decoder / "run.py", "serve", "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                url = next(
                    found[0] for line in server.stderr if (found := re.search(r"http://[\d.:]+", line))
                )

                def post(**more):
                    body = json.dumps({"messages": CHAT, "max_tokens": 6, "temperature": 0, **more}).encode()
                    headers = {"content-type": "application/json"}
                    request = urllib.request.Request(f"{url}/v1/chat/completions", body, headers)
                    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
                        return reply.read()

                text = json.loads(post())["choices"][0]["message"]["content"]
                assert text == Bundle(decoder).generate(CHAT, max_new_tokens=6).text
                assert post(stream=True).strip().endswith(b"data: [DONE]")
            finally:
                server.send_signal(signal.SIGTERM)
            assert "Traceback" not in server.stderr.read()

    def test_a_cnn_classifies_a_photo(self, decoder, tmp_path):
        layers = torch.nn.Conv2d(3, 4, 3, 2), torch.nn.ReLU(), torch.nn.Conv2d(4, 4, 3), torch.nn.Flatten()
        model = zoo.randomised(torch.nn.Sequential(*layers, torch.nn.Linear(100, 3)))
        options = {
            "target": THREE_ENGINES,
            "split": "ort,ov,tvm",
            "lock": None,
            "preprocess": "resize=19 crop=16",
        }
        qplan.compile(model, ["input=float32[1,3,16,16]"], output=tmp_path / "build", **options)
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)).save(
            tmp_path / "a.png"
        )
        found = json.loads(
            answer(installed(tmp_path / "build"), "classify", tmp_path / "a.png", "--top", 3, "--json")
        )
        expected = Bundle(tmp_path / "build").classify(tmp_path / "a.png")
        assert [each["score"] for each in found["classes"]] == pytest.approx(
            [g.score for g in expected], abs=1e-4
        )

    def test_installed_workers_answer_over_keyed_links_and_fail_over(self, decoder, decoder_folder, tmp_path):
        devices = {name: {"host": name, "backend": "onnx"} for name in ("left", "right")}
        target = write_target(tmp_path / "t.yaml", loopback(*devices), devices, survive_failures=1)
        bundle = installed(
            compile_to(tmp_path / "build", decoder_folder("llama"), "left,right", target=target)
        )
        answer(bundle, "keygen", keys := tmp_path / "keys")
        answer(bundle, "pack", tmp_path / "parts")
        for host in devices:
            script = tmp_path / f"parts/host-{host}/install.py"
            subprocess.run([PYTHON, script, "--prefix", tmp_path / "opt", "--this-python"], check=True)

        def command(host):
            return [tmp_path / f"opt/host-{host}/current" / name for name in ("venv/bin/python", "run.py")]

        options = ["generate", "--ids", "3", "--max-new-tokens", 6, "--keys", keys, "--json"]
        with Fleet(bundle, "--keys", keys, command=command) as fleet:
            both = json.loads(answer(bundle, *options))
            fleet.kill("right")
            one = json.loads(answer(bundle, *options, "--wait", 1))
        assert both["ids"] == one["ids"] == Bundle(decoder).generate([3], max_new_tokens=6).ids
        assert (both["devices"], one["devices"]) == (["left", "right"], ["left"])


def needs_no_compiler(file):
    """Whether a test file stands without PyTorch, which has no small build for Python 3.10."""
    nodes = [*ast.walk(ast.parse(file.read_text(encoding="utf-8")))]
    modules = {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    modules |= {node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)}
    known = {*sys.stdlib_module_names, "hypothesis", "numpy", "psutil", "pytest", "heat"}
    fixtures = {node.arg for node in nodes if isinstance(node, ast.arg)} & FIXTURES
    return not fixtures and all(
        m.startswith("qplan.runtime") or m.partition(".")[0] in known for m in modules
    )


class TestTheRunnersOwnTests:
    def test_every_module_imports(self, decoder):
        code = (
            "import importlib, pkgutil, run\n"
            "for each in pkgutil.walk_packages(run.runtime.__path__, run.runtime.__name__ + '.'):\n"
            "    print(importlib.import_module(each.name).__name__)"
        )
        install("pynacl", "pyzmq", "pillow", "soundfile", "soxr", "python-multipart")
        printed = subprocess.check_output([PYTHON, "-B", "-c", code], cwd=decoder, text=True)
        assert len(printed.split()) == len([*(decoder / "runtime").rglob("*.py")]) - 1

    def test_those_that_need_no_compiler_pass(self, decoder):
        install("pytest", "hypothesis", "psutil", "nvidia-ml-py", "pynacl", "pyzmq")
        folders = ("hosts", "runtime", "selection", "serving", "supervision", "telemetry")
        files = [
            f for name in folders for f in (ROOT / "tests" / name).glob("test_*.py") if needs_no_compiler(f)
        ]
        assert len(files) >= 7
        options = [
            "-q",
            "--noconftest",
            "-p",
            "telemetry.conftest",
            "-p",
            "no:cacheprovider",
            "--hypothesis-seed=0",
        ]
        paths = os.pathsep.join(str(ROOT / name) for name in ("src", "tests"))
        done = subprocess.run(
            [PYTHON, "-B", "-m", "pytest", *options, *files],
            env=os.environ | {"PYTHONPATH": paths},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout[-4000:]
