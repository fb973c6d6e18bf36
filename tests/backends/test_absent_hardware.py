"""Compiling for GPUs and NPUs on a machine that has none."""

import json
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import zoo
from harness import ROOT, ZOO, compile_to, qplan, refusal, run_py, source, target_with
from sequences import Sequences

from qplan.compiler import compile_model
from qplan.data.plan import Search
from qplan.errors import QplanError
from qplan.runtime import Bundle, BundleError
from qplan.runtime.engines import onnx_cuda, onnx_providers
from qplan.runtime.engines.onnx_runtime import _left_to_the_cpu
from qplan.runtime.errors import WrongResultError
from qplan.runtime.format.requirements import requirements_on

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
MLP, STATIC = f"{ZOO}:Mlp", {"static_shapes": True}


def record(folder):
    return json.loads((folder / "manifest.json").read_text())


def on_the_cpu(folder, **options):
    """An ONNX bundle on the provider that verified it."""
    bundle = Bundle(folder, slots=4)
    stages = [
        replace(stage, runs_on="CPUExecutionProvider", options={**stage.options, **options})
        for stage in bundle.manifest.stages
    ]
    bundle.manifest = replace(bundle.manifest, stages=stages)
    return bundle


@pytest.mark.parametrize(
    ("pin", "weights", "built_for", "how", "instead"),
    [
        ("cuda", "fp16", "CUDAExecutionProvider:9", "same file on the CPU", "CPUExecutionProvider"),
        ("directml", "int4", "DmlExecutionProvider", "same file on the CPU", "CPUExecutionProvider"),
        ("igpu", "fp16", "GPU.9", "same file on the CPU", "finds only CPU"),
        ("npu", "int8", "NPU.9", "same file on the CPU", "finds only CPU"),
        pytest.param("tvm_cuda", "int4", "cuda sm_75", "twin", "CPU", marks=needs_nvcc),
    ],
)
def test_the_bundle_says_what_stood_in_and_the_runner_takes_no_stand_in(
    pin, weights, built_for, how, instead, built
):
    folder = built("gemma2", pin, weights)
    (stage,) = record(folder)["verification"]["stages"]
    assert (stage["device"], stage["built_for"], stage["how"]) == (pin, built_for, how)
    with pytest.raises(BundleError, match=rf"on {built_for.split()[0]}.*{instead}"):
        Bundle(folder).generate([5, 6])


def test_the_target_says_cuda_and_the_host_has_the_cpu_wheel(built):
    folder = built("llama", "cuda:3,ort")
    message = refusal(run_py(folder, "generate", "--ids", "5,6"))
    assert "on CUDAExecutionProvider" in message
    assert "has only" in message
    assert "CPUExecutionProvider" in message
    # Two builds of ONNX Runtime would overwrite each other.
    (line,) = [line for line in requirements_on(folder / "requirements.txt") if "onnxruntime" in line]
    assert line.startswith("onnxruntime-gpu")
    assert "nvidia-ml-py" in (folder / "requirements.txt").read_text()  # for --meter auto
    assert [stage["how"] for stage in record(folder)["verification"]["stages"]][1] == "itself"


def test_a_directml_bundle_installs_on_linux_and_says_that_it_needs_windows(built):
    folder = built("gemma2", "directml", "int4")
    assert [line for line in requirements_on(folder / "requirements.txt") if "onnx" in line] == [
        "onnxruntime"
    ]
    assert 'onnxruntime-directml>=1.24; sys_platform == "win32"' in (folder / "requirements.txt").read_text()
    with pytest.raises(BundleError, match="needs its build for Windows"):
        Bundle(folder).generate([5, 6])


def test_qnn_is_a_plug_in_that_is_given_the_npu(hardware, tmp_path, monkeypatch, request):
    npu = {"backend": "onnx", "kind": "npu", "arch": "aarch64", "runs_on": "QNNExecutionProvider", **STATIC}
    folder = compile_to(tmp_path / "build", MLP, "qnn", zoo.Mlp.inputs, hardware(qnn=npu))
    lines = [line for line in requirements_on(folder / "requirements.txt") if "onnx" in line]
    assert lines == ["onnxruntime_qnn>=2.1", f"onnxruntime~={onnxruntime.__version__}"]
    (stage,) = Bundle(folder).manifest.stages
    with pytest.raises(BundleError, match="install its plug-in"):
        onnx_providers.runtime_for(stage)

    (tmp_path / "onnxruntime_qnn.py").write_text(
        "get_library_path, get_qnn_htp_path = lambda: 'ep', lambda: 'htp'"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(onnx_providers, "_registered", onnx_providers._registered.__wrapped__)
    request.addfinalizer(lambda: sys.modules.pop("onnxruntime_qnn", None))
    calls, kinds = [], onnxruntime.OrtHardwareDeviceType
    devices = [
        SimpleNamespace(ep_name=stage.runs_on, device=SimpleNamespace(type=k)) for k in (kinds.CPU, kinds.NPU)
    ]
    monkeypatch.setattr(
        onnxruntime, "register_execution_provider_library", lambda *given: calls.append(given)
    )
    monkeypatch.setattr(onnxruntime, "get_ep_devices", lambda: devices)
    options = SimpleNamespace(add_provider_for_devices=lambda *given: calls.append(given))
    assert onnx_providers.runtime_for(stage) and onnx_providers.added_plug_in(stage, options)
    assert calls == [(stage.runs_on, "ep"), (devices[1:], {"backend_path": "htp"})]
    devices.pop()
    with pytest.raises(BundleError, match="QNN finds no NPU"):
        onnx_providers.added_plug_in(stage, options)


def test_the_gpu_wheel_without_a_gpu_says_so_and_prints_nothing_as_the_answer(built, monkeypatch, capsys):
    def start(*_, providers, **__):
        ((_, settings),) = providers
        assert settings["use_tf32"] == "0" and not int(settings["sdpa_kernel"]) & 8  # which is cuDNN's
        raise RuntimeError("CUDA failure 101: invalid device ordinal ; expr=cudaSetDevice(info_.device_id);")

    folder = built("gemma2", "cuda", "fp16")
    capsys.readouterr()
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Failed to load libcublas.so.13"))
    monkeypatch.setattr(onnxruntime, "InferenceSession", start)
    with pytest.raises(BundleError, match="CUDA finds no GPU 9 here"):
        Bundle(folder).generate([5, 6])
    assert tuple(capsys.readouterr()) == ("", "Failed to load libcublas.so.13\n")


@pytest.mark.parametrize(("name", "pin"), [("llama", "cuda:3,ort"), ("gemma2", "directml")])
def test_a_growing_cache_in_plain_operators_matches_pytorch(name, pin, built):
    Sequences(name, on_the_cpu(built(name, pin))).wander()
    Sequences(name, on_the_cpu(built(name, pin))).outlive_nan()


@pytest.mark.parametrize(
    ("name", "pin", "weights", "tolerance"),
    [("llama", "cuda:3,ort", "fp32", 1e-4), ("gemma2", "cuda", "fp16", 2e-2)],
)
def test_the_cuda_engine_addresses_its_caches_rightly(name, pin, weights, tolerance, built, host_as_gpu):
    bundle = on_the_cpu(built(name, pin, weights), engine="CUDAExecutionProvider")
    assert isinstance(engine := bundle.pipeline.engines[-1], onnx_cuda.CudaEngine)
    Sequences(name, bundle, tolerance).wander()
    # A GPU's attention reads past the length, where the CPU's does not.
    (sequences := Sequences(name, bundle, tolerance)).outlive_nan()
    sequences.spoil(0)
    sequences.fork(0, 1)
    sequences.step((0, 0, [1, 2]), (1, 0, [3]))
    assert all(np.isfinite(np.asarray(buffer)).all() for pair in engine._caches for buffer in pair)


def test_a_provider_may_leave_the_sizes_of_a_resize_to_the_cpu_but_not_its_work():
    nodes = [SimpleNamespace(op_type=name) for name in ("Shape", "Cast", "Greater", "Where", "Resize")]
    part = SimpleNamespace(ep_name="CPUExecutionProvider", get_nodes=lambda: nodes)
    session = SimpleNamespace(
        get_inputs=lambda: [SimpleNamespace(shape=["height"])],
        get_provider_graph_assignment_info=lambda: [part],
    )
    assert _left_to_the_cpu(session) == {"Resize"}


def test_an_rnn_that_cuda_would_leave_to_the_cpu_is_refused_as_it_is_compiled(hardware, tmp_path):
    torch.save(torch.nn.RNN(3, 4, nonlinearity="relu"), tmp_path / "rnn.pt")
    with pytest.raises(QplanError, match="RNN only with tanh"):
        compile_to(
            tmp_path / "build", tmp_path / "rnn.pt", "cuda", ["input=float32[n:1..9,2,3]"], hardware(None)
        )


def graphs(folder, device):
    return [onnx.load(path, load_external_data=False) for path in folder.rglob(f"{device}.*.onnx")]


def test_a_provider_gets_only_operators_and_types_that_it_has(built):
    def own(folder, device):
        assert {model.opset_import[0].version for model in graphs(folder, device)} == {21}
        return {node.op_type for model in graphs(folder, device) for node in model.graph.node if node.domain}

    assert own(built("llama", "cuda:3,ort"), "cuda") == {"FusedMatMul"}  # its attention takes no fp32
    assert own(built("gemma2", "cuda", "fp16"), "cuda") == {"FusedMatMul", "GroupQueryAttention"}
    assert own(built("gemma2", "directml", "int4"), "directml") == set()
    (model,) = graphs(built("gemma2", "cuda", "fp16"), "cuda")
    types = {weight.name: weight.data_type for weight in model.graph.initializer}
    products = [node for node in model.graph.node if node.op_type == "FusedMatMul"]
    assert {types[node.input[1]] for node in products} == {onnx.TensorProto.FLOAT16}


@needs_nvcc
def test_tvm_ships_its_kernels_compiled(built):
    folder = built("gemma2", "tvm_cuda", "int4")
    (stage,) = record(folder)["stages"]
    libraries = [(folder / stage["file"]).with_name(g["file"]) for g in stage["options"]["graphs"].values()]
    texts = [library.with_suffix(".ptx").read_text() for library in libraries]  # where the engine looks
    assert len(texts) == 2
    assert all(".target sm_75" in text and ".entry" in text for text in texts)


class Sums(zoo.Net):
    """TVM's own pipeline for CUDA builds neither."""

    def __init__(self):
        super().__init__(first=torch.nn.Linear(4, 4))

    def forward(self, x):
        return self.first(x[:, 0]).mean(), x.cumsum(1)


@needs_nvcc
def test_tvm_builds_a_mean_of_everything_and_a_scan_of_an_inner_axis(hardware, tmp_path):
    compile_to(tmp_path, f"{__file__}:Sums", "tvm_cuda", ["x=float32[batch:1..4,length:3..9,4]"], hardware())


@pytest.mark.parametrize(("weights", "hint"), [("fp32", "f32"), ("fp16", "f16")])
def test_a_gpu_computes_in_fp16_only_beside_narrow_weights(weights, hint, hardware, tmp_path):
    (stage,) = record(compile_to(tmp_path, MLP, "igpu", zoo.Mlp.inputs, hardware(), weights))["stages"]
    assert stage["options"]["properties"]["INFERENCE_PRECISION_HINT"] == hint


@pytest.fixture
def loud(tmp_path):
    """Its activations pass 65,504 between the two products."""
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    for layer, gain in zip(net, (6e4, 1e-4), strict=True):
        torch.nn.init.constant_(layer.weight, gain)
    torch.save(net, tmp_path / "loud.pt")
    return tmp_path / "loud.pt"


@pytest.mark.parametrize(("pin", "weights"), [("npu", "fp32"), ("igpu", "fp16"), ("cuda", "fp16")])
def test_activations_past_fp16_are_refused_on_a_device_that_computes_in_it(pin, weights, loud, hardware):
    with pytest.raises(QplanError, match=f"devices.{pin}: it computes in fp16, which ends at 65,504"):
        compile_to(loud.parent / "build", loud, pin, ["input=float32[8,4]"], hardware(), weights)


def test_they_stay_fp32_on_a_gpu_with_fp32_weights_and_on_a_link(loud, hardware):
    model, target = source(loud, ["input=float32[8,4]"]), target_with(hardware())
    summary = compile_model(model, target, loud.parent / "build", Search("cuda,igpu")).as_dict()
    assert summary["verification"]["error"] < 1e-5


def test_an_overflow_at_run_time_names_the_stage(hardware, tmp_path):
    folder = compile_to(tmp_path / "build", f"{ZOO}:Skips", "ort,cuda", zoo.Skips.inputs, hardware(), "fp16")
    with pytest.raises(WrongResultError, match=r"stage cuda\..* it computes in fp16"):
        on_the_cpu(folder).infer(x=np.full((1, 12), 3e38, np.float32))


@pytest.mark.parametrize(
    ("device", "cure"),
    [
        ({"backend": "onnx", "runs_on": "CudaProvider"}, "set runs_on to one of"),
        (
            {"backend": "onnx", "kind": "npu", "runs_on": "OpenVINOExecutionProvider", **STATIC},
            "backend: openvino",
        ),
        ({"backend": "onnx", "kind": "igpu", "runs_on": "OpenVINOExecutionProvider"}, "backend: openvino"),
        ({"backend": "onnx", "kind": "npu", "runs_on": "TensorrtExecutionProvider"}, "not run on this npu"),
        (
            {"backend": "onnx", "kind": "gpu", "runs_on": "QNNExecutionProvider", **STATIC},
            "not run on this gpu",
        ),
        (
            {"backend": "onnx", "arch": "aarch64", "runs_on": "MIGraphXExecutionProvider"},
            "no wheel for Linux",
        ),
        ({"backend": "openvino", "runs_on": "AUTO"}, "set runs_on to CPU, GPU, NPU"),
        ({"backend": "openvino", "kind": "npu"}, "add `static_shapes: true`"),
        ({"backend": "tvm", "runs_on": "opencl"}, "a runtime for llvm and cuda only"),
        ({"backend": "tvm", "runs_on": "cuda9"}, "set runs_on to llvm, cuda"),
    ],
)
def test_what_nothing_could_run_is_refused(device, cure, hardware, tmp_path):
    with pytest.raises(QplanError, match=f"devices.odd: .*{cure}"):
        compile_to(tmp_path, MLP, "odd", zoo.Mlp.inputs, hardware(odd=device))


def test_a_device_that_is_only_planned_for_is_refused_before_the_model_is_read(tmp_path):
    target = tmp_path / "board.yaml"
    target.write_text("devices:\n  cpu: {backend: onnx}\n  npu: {preset: orange-pi-5-pro-npu}")
    with pytest.raises(QplanError, match=r"devices.npu: it can only be planned for: .*compile for cpu"):
        compile_to(tmp_path / "build", "no such model.pt", "cpu,npu", target=target)
    result = qplan("compile", MLP, "--input", *zoo.Mlp.inputs, "--target", target, "-o", tmp_path / "build")
    assert (result.exit_code, "devices.npu: left out" in result.stdout) == (0, True)


@pytest.mark.parametrize("device", ["cpu", "igpu", "npu", "gpu"])
def test_each_device_of_the_laptop_compiles(device, decoder_folder, tmp_path):
    target = ROOT / "examples/ai-laptop.yaml"
    folder = compile_to(tmp_path, decoder_folder("gpt2"), device, target=target, kl=10.0)
    assert [stage["device"] for stage in record(folder)["verification"]["stages"]] == [device]
