"""A compile runs its bundle as a device would: in a new process, on its requirements alone."""

import dataclasses
import json
import os
from pathlib import Path

import psutil
import pytest
import torch
from harness import plant

from qplan import backends
from qplan.bundle import installed, write
from qplan.errors import EngineError, MismatchError, QplanError

ENGINE = "engines/onnx_runtime.py"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.pt"
    torch.save(torch.nn.Sequential(torch.nn.Linear(3, 2)), path)
    return path


@pytest.fixture
def build(model, compile_once):
    return lambda split="ort", **options: compile_once(model, split, ["x=float32[1,3]"], **options)


def at_each_pass(monkeypatch, statement):
    code = f"""
        import ctypes, os, signal

        def _run(self, *arguments, sound=OnnxEngine._run):
            {statement}
            return sound(self, *arguments)

        OnnxEngine._run = _run
    """
    plant(monkeypatch, ENGINE, code)


@pytest.mark.parametrize("module", ["torch", "qplan", "openvino"])
def test_a_bundle_that_imports_what_it_does_not_require_is_refused(module, build, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(torch.__file__).parents[1]))
    at_each_pass(monkeypatch, f"import {module}")
    with pytest.raises(EngineError, match=f"imports {module}, which its requirements.txt does not install"):
        build()


def test_a_back_end_that_does_not_name_its_engine_is_refused(build, monkeypatch):
    emit = backends.emit
    monkeypatch.setattr(backends, "emit", lambda *a: dataclasses.replace(emit(*a), requirements=("numpy",)))
    with pytest.raises(EngineError, match=r"imports onnxruntime, which its requirements\.txt does not"):
        build()


def test_a_function_that_only_the_compiler_of_tvm_has_is_out_of_reach(build, monkeypatch):
    import tvm

    name = "target.llvm_version_major"
    assert tvm.get_global_func(name)
    code = f"TvmEngine._run = lambda self, *_: self._ffi.get_global_func({name!r})"
    plant(monkeypatch, "engines/tvm_library.py", code)
    with pytest.raises(EngineError, match=f"Cannot find global function {name}"):
        build("tvm")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("ctypes.string_at(0)", r"in stage ort.0-1 .* crashed \(signal 11, Segmentation fault\)"),
        ("print('no such kernel', flush=True); os._exit(7)", r"\(exit status 7\): no such kernel; try"),
    ],
)
def test_a_crash_is_an_error_of_the_engine(fault, message, build, monkeypatch):
    at_each_pass(monkeypatch, fault)
    with pytest.raises(EngineError, match=message):
        build()


@pytest.mark.parametrize("fault", ["os.kill(os.getpid(), signal.SIGKILL)", "bytearray(2**62)"])
def test_a_lack_of_memory_is_not_held_against_the_engine(fault, build, monkeypatch):
    at_each_pass(monkeypatch, fault)
    with pytest.raises(QplanError, match=r"memory.*free some") as raised:
        build()
    assert not isinstance(raised.value, EngineError)


def test_a_stage_that_fails_is_held_against_its_own_device(decoder_folder, compile_once, monkeypatch):
    at_each_pass(monkeypatch, "raise RuntimeError('no such kernel.')")
    with pytest.raises(EngineError, match=r"no such kernel; try another back end for ort$") as raised:
        compile_once(decoder_folder("mpt"), "ov,ort")
    assert (raised.value.device, raised.value.backend) == ("ort", "onnx")


def test_a_tokenizer_that_the_requirements_lack_is_no_fault_of_an_engine(
    decoder_folder, compile_once, monkeypatch
):
    monkeypatch.setattr(write, "installable", lambda lines: [line for line in lines if "token" not in line])
    with pytest.raises(QplanError, match=r"imports tokenizers, .*; no bundle was written$") as raised:
        compile_once(decoder_folder("llama"), "ort")
    assert not isinstance(raised.value, EngineError)


def test_a_known_answer_that_check_would_fail_is_refused(build, monkeypatch):
    plant(monkeypatch, "check.py", "thinned = lambda array: 2 * array.reshape(-1)")
    with pytest.raises(MismatchError, match="for the known input"):
        build()


def test_one_process_does_it_all_and_leaves_nothing(build, monkeypatch, tmp_path):
    """With quantised weights, the quality report runs the stages too."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    at_each_pass(monkeypatch, f"print(os.getpid(), file=open({str(tmp_path / 'passes')!r}, 'a'))")
    folder = build(weights="fp16")
    (pid,) = set(map(int, (tmp_path / "passes").read_text().split()))
    assert pid != os.getpid() and not psutil.pid_exists(pid)
    listed = json.loads((folder / "manifest.json").read_text())["files"]
    found = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    assert found == {*listed, "manifest.json"}
    assert not list(folder.rglob("__pycache__"))


def test_openvino_keeps_no_copy_of_a_bundle_that_is_being_built(build, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    build("ov")
    assert not (tmp_path / "qplan/openvino").exists()


def modules_for(*requirements):
    return {module for package in installed.packages_for(requirements) for module in package.modules}


def test_requirements_bring_their_dependencies_and_only_the_extras_that_they_name():
    assert modules_for("Jinja2>=3", "not-installed-here") == {"jinja2", "markupsafe"}
    assert "setuptools" in modules_for("pytest[dev]") - modules_for("pytest")


def test_the_installed_build_of_onnx_runtime_stands_in_for_any_other():
    assert "onnxruntime" in modules_for("onnxruntime-qnn>=1.24,<2")
