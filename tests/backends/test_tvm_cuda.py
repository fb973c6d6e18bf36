"""TVM for an NVIDIA GPU, with a pretended driver: which kernels it is given, and what the plan expects."""

import dataclasses
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import zoo
from harness import ZOO, compile_to, executor_of, source, target_with

from qplan.compiler import plan_model
from qplan.data.plan import Search
from qplan.runtime import Bundle, BundleError
from qplan.runtime.engines import Chunk, tvm_cuda


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    def choose(nvcc, built_for, driver, gpu, cubin=True):
        head = f"// Cuda compilation tools, release {nvcc}, V{nvcc}.88\n.version 9.0\n.target {built_for}\n"
        (tmp_path / "s.ptx").write_text(head)
        if cubin:
            (tmp_path / "s.cubin").write_bytes(b"\x7fELF")

        def version(pointer):
            pointer._obj.value = driver

        monkeypatch.setattr(tvm_cuda.ctypes, "CDLL", lambda _: SimpleNamespace(cuDriverGetVersion=version))
        monkeypatch.setattr(tvm_cuda, "_call", lambda *_: gpu)
        code = tvm_cuda._kernels(SimpleNamespace(place="stage s", options={"gpu": 0}), tmp_path / "s.so")
        return {b"\x7fELF": "cubin", head.encode() + b"\0": "ptx"}[code]

    return choose


@pytest.mark.parametrize(
    ("given", "chosen"),
    [
        (("13.2", "sm_86", 13000, "8.6"), "cubin"),
        (("13.2", "sm_86", 13000, "8.9"), "cubin"),
        (("13.2", "sm_90a", 13000, "9.0"), "cubin"),
        (("13.2", "sm_120", 13000, "12.1"), "cubin"),
        (("13.2", "sm_75", 13020, "12.0"), "ptx"),
        (("13.2", "sm_75", 13100, "8.6"), "ptx"),
        (("13.0", "sm_75", 13000, "7.5", False), "ptx"),  # as released bundles are
    ],
)
def test_the_driver_gets_what_it_can_load(given, chosen, kernels):
    assert kernels(*given) == chosen


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (("13.2", "sm_75", 13000, "8.6"), 'CUDA 13.2, .* CUDA 13.0 at most; update .*"arch": "sm_86"'),
        (("14.0", "sm_86", 13020, "8.6"), "CUDA 14.0, .* CUDA 13.2 at most; .* nvcc of CUDA 13"),
        (("13.0", "sm_86", 13000, "8.0"), "built for sm_86, and this GPU is sm_80"),
        (("13.0", "sm_100a", 13000, "10.3"), "built for sm_100a, and this GPU is sm_103"),
    ],
)
def test_kernels_that_it_cannot_load_are_refused_with_both_versions(given, message, kernels):
    with pytest.raises(BundleError, match=message):
        kernels(*given)


def test_the_cuda_runtime_is_the_systems_or_else_the_one_from_pip(tmp_path, monkeypatch):
    loadable, loaded = [], []

    def load(name):
        if name not in loadable:
            raise OSError(f"{name}: cannot open shared object file")
        loaded.append(name)

    monkeypatch.setattr(tvm_cuda.ctypes, "CDLL", load)
    with pytest.raises(BundleError, match=r"libcudart.so.13: cannot open.*pip install -r"):
        tvm_cuda._load_cuda(SimpleNamespace(place="stage s"))
    (folder := tmp_path / "nvidia/cu13/lib").mkdir(parents=True)
    (folder / "libcudart.so.13").touch()
    monkeypatch.syspath_prepend(tmp_path)
    for name in (str(folder / "libcudart.so.13"), "libcudart.so.13"):
        loadable.append(name)
        tvm_cuda._load_cudart()
    assert loaded == loadable


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_tied_weights_are_uploaded_once_and_a_step_allocates_no_input(hardware, tmp_path, monkeypatch):
    import transformers

    sizes = {"n_embd": 64, "n_head": 1, "n_layer": 1, "n_positions": 32, "vocab_size": 301}
    zoo.randomised(transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))).save_pretrained(
        tmp_path / "m"
    )
    bundle = Bundle(compile_to(tmp_path / "build", tmp_path / "m", "tvm_cuda", target=hardware()))
    assert "nvidia-cuda-runtime" in (bundle.folder / "requirements.txt").read_text()
    twins = [dataclasses.replace(stage, runs_on="llvm") for stage in bundle.manifest.stages]
    bundle.manifest = dataclasses.replace(bundle.manifest, stages=twins)
    shapes, empty = [], tvm_cuda._Rows.empty
    monkeypatch.setattr(tvm_cuda._Rows, "empty", lambda *given: shapes.append(given[0]) or empty(*given))
    executor = executor_of(bundle)
    logits = executor.prefill(0, [*range(9)], every_row=True)
    assert shapes.count((301, 64)) == 1
    shapes.clear()
    np.testing.assert_allclose(executor.step([8], [Chunk(0, 8, 1)]), logits[8:], atol=1e-4)
    assert not shapes


@pytest.mark.parametrize(
    ("device", "weights", "used"),
    [
        ("tvm_cuda", "fp16", "fp32"),
        ("tvm_cuda", "int8", "fp32"),
        ("cuda", "fp16", "fp16"),
        ("cuda", "int8", "fp16"),
    ],
)
def test_a_gpu_is_costed_at_the_precision_that_it_multiplies_in(device, weights, used, hardware):
    target, rates = target_with(hardware(None), weights=weights), {"fp32": 1e4, "fp16": 8e4, "int8": 16e4}

    def latency_s(**changed):
        gpu = dataclasses.replace(target.devices[device], peak_flops=rates | changed)
        alone = dataclasses.replace(target, devices={device: gpu}, links=())
        return plan_model(
            source(f"{ZOO}:Mlp", zoo.Mlp.inputs), alone, Search(device)
        ).decision.prediction.latency_s

    before = latency_s()
    speed_ups = {name: before / latency_s(**{name: 1.5 * rate}) for name, rate in rates.items()}
    assert speed_ups == pytest.approx(dict.fromkeys(rates, 1) | {used: 1.5}, rel=0.02)
