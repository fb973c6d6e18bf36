"""`backend: auto` on a CPU that is not this machine's: TVM for a decoder, in instructions that it has."""

import json
import platform
import shutil
import subprocess
import sys

import pytest
import zoo
from harness import ZOO, compile_to, source, target_with

from qplan.backends.common import weights
from qplan.backends.tvm.isa import builds_for, isa_for
from qplan.compiler import plan_model
from qplan.runtime import Bundle
from qplan.runtime.engines.tvm_library import cpu_mismatch

SHEET = "peak_flops: 50 GFLOP/s, bandwidth: 10 GB/s, memory: 2 GiB"


@pytest.fixture
def edge(tmp_path):
    def write(keys):
        (tmp_path / "edge.yaml").write_text(f"devices: {{d: {{{keys}}}}}\nworkload: {{max_context: 32}}")
        return tmp_path / "edge.yaml"

    return write


def engine_and_notes(model, file):
    summary = plan_model(model, target_with(file)).summary.as_dict()
    (backend,) = {stage["backend"] for stages in summary["plan"].values() for stage in stages}
    return backend, "\n".join(summary["notes"])


@pytest.mark.parametrize("keys", ["preset: raspberry-pi-5", SHEET])
def test_a_decoder_gets_tvm_and_another_model_does_not(keys, edge, decoder_folder):
    assert engine_and_notes(source(decoder_folder("llama")), edge(keys))[0] == "tvm"
    assert engine_and_notes(source(f"{ZOO}:Mlp", zoo.Mlp.inputs), edge(keys))[0] == "onnx"


def test_it_passes_to_onnx_with_the_reason_where_tvm_has_no_kernels(edge, decoder_folder):
    backend, notes = engine_and_notes(source(decoder_folder("llama")), edge(f"{SHEET}, arch: aarch64-v9"))
    assert backend == "onnx"
    assert "skipped tvm: the tvm back end has no kernels for aarch64-v9" in notes


@pytest.mark.parametrize(
    ("keys", "level"),
    [
        ("preset: raspberry-pi-5", "aarch64-v8.2-dotprod"),
        ("preset: jetson-nano-cpu", "aarch64-v8"),
        ("preset: intel-n100", "x86-64-v3-vnni"),
        (f"{SHEET}, arch: x86-64-v4", "x86-64-v4"),
        (f"{SHEET}, arch: arm64", "aarch64-v8"),
        (f"{SHEET}, arch: amd64", "x86-64-v3"),
    ],
)
def test_its_level_is_the_stated_one_or_has_a_twin_that_asks_for_nothing(keys, level, edge):
    device = target_with(edge(keys)).devices["d"]
    assert isa_for(device).name == level
    if device.arch != level:
        assert any(not isa.flags and isa.machine == device.arch for isa in builds_for(device))


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu")
def test_an_x86_cpu_with_no_avx_runs_the_twin_and_says_so(edge, decoder_folder, tmp_path, monkeypatch):
    stored, store = [], weights.store
    monkeypatch.setattr(weights, "INLINE_BYTES", 1024)
    monkeypatch.setattr(weights, "store", lambda *given: stored.append(store(*given)) or stored[-1])
    bundle = compile_to(
        tmp_path / "out", decoder_folder("llama"), None, target=edge(SHEET), weights="int4", kl=10
    )
    (stage,) = Bundle(bundle).manifest.stages
    assert stored == [each["file"] for each in stage.options["weights"]]  # once, for both libraries
    assert json.loads((bundle / "manifest.json").read_text())["verification"]["stages"][0]["built_for"] == (
        "x86-64-v3"
    )

    (tmp_path / "root/proc").mkdir(parents=True)  # the emulator would show this machine's
    (tmp_path / "root/proc/cpuinfo").write_text("flags : sse2 ssse3 sse4_1 sse4_2 popcnt\n")
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)  # it would name this machine's kernels
    emulator = ["qemu-x86_64", "-cpu", "Nehalem", "-L", tmp_path / "root"]
    done = subprocess.run(
        [*emulator, sys.executable, bundle / "run.py", "check"], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert "built for a CPU with avx2" in done.stderr


def test_another_operating_system_is_named(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    assert cpu_mismatch({"machine": platform.machine(), "cpu_flags": []}) == (
        "was built for Linux, and this is Darwin"
    )
