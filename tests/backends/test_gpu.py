"""The CUDA engines and NVML on a real NVIDIA GPU. They need onnxruntime-gpu, and nvcc."""

import json
import os
import shutil
import subprocess
import sys
import time
from unittest import mock

import encoder_decoders
import networks
import numpy as np
import onnx
import onnxruntime
import pynvml
import pytest
import torch
import zoo
from families import ON_ENGINES
from harness import ROOT, ZOO, assert_close, compile_to, eager, qplan, refusal, run_py
from sequences import Sequences, tokens

from qplan.backends.onnx import providers
from qplan.build.emit import stage as emitting
from qplan.data.plan import Search
from qplan.passes.interpret import decoder_inputs, interpret
from qplan.runtime import Bundle
from qplan.runtime.engines.onnx_runtime import _left_to_the_cpu
from qplan.runtime.inputs import feeds
from qplan.runtime.telemetry.meters import open_meter
from qplan.runtime.telemetry.nvml import Gpu
from qplan.runtime.telemetry.sensors import SensorError, open_sensor


def count_gpus():
    try:
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError:
        return 0


GPUS = count_gpus()
pytestmark = pytest.mark.skipif(not GPUS, reason="needs an NVIDIA GPU")
needs_provider = pytest.mark.skipif(
    providers.CUDA not in onnxruntime.get_available_providers(), reason="needs onnxruntime-gpu"
)
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
each_engine = pytest.mark.parametrize(
    "gpu", [pytest.param("cuda", marks=needs_provider), pytest.param("tvm_cuda", marks=needs_nvcc)]
)
CUDA = {"backend": "onnx", "kind": "gpu", "runs_on": providers.CUDA}
TVM_CUDA = {"backend": "tvm", "kind": "gpu", "runs_on": "cuda"}
HALVES = 2e-2  # what fp16 products and caches may add, as where the CPU stands in


@pytest.fixture(scope="module")
def target(hardware):
    return lambda max_context=32, **more: hardware(max_context, cuda=CUDA | more, tvm_cuda=TVM_CUDA | more)


def verified(folder):
    """Loaded, once its own check has passed and no stand-in was used."""
    stages = json.loads((folder / "manifest.json").read_text())["verification"]["stages"]
    assert {stage["how"] for stage in stages} == {"itself"}
    list(Bundle(folder).check())
    return Bundle(folder, slots=4)


class Narrowed(Sequences):
    """Against PyTorch with the weights as stored."""

    def __init__(self, program, bundle):
        super().__init__(None, bundle, HALVES)
        self.program = program

    @torch.no_grad()
    def logits(self, ids):
        return interpret(self.program, decoder_inputs([ids]))[0].numpy()[0]


@pytest.fixture
def sequences(target, decoder_folder, tmp_path):
    """Compiles a decoder. What it returns starts new sequences on it."""

    def build(name, pin, weights="fp32", cache=None, context=32):
        with mock.patch.object(emitting, "lower_stage", wraps=emitting.lower_stage) as lower:
            compile_to(tmp_path, decoder_folder(name), pin, (), target(context), weights, cache, kl=10.0)
        if weights == "fp32" and not cache:
            return lambda: Sequences(name, verified(tmp_path))
        return lambda: Narrowed(lower.call_args.args[0], verified(tmp_path))

    return build


@each_engine
class TestDecoder:
    @pytest.mark.parametrize("weights", ["fp32", "fp16"])
    @pytest.mark.parametrize("name", ON_ENGINES)
    def test_each_family(self, name, weights, gpu, sequences):
        sequences(name, gpu, weights)().wander()

    @pytest.mark.parametrize(
        ("name", "weights", "cache"),
        [
            ("llama", "fp32", None),
            ("llama", "fp32", "fp16"),
            ("gemma2", "fp16", None),
            ("mistral", "int8", "fp32"),
            ("llama", "int8", None),
            ("gpt2", "int4", None),
            ("llama3", "int4", None),
        ],
    )
    def test_each_precision_to_the_end_of_the_context(self, name, weights, cache, gpu, sequences):
        start = sequences(name, gpu, weights, cache, zoo.POSITIONS)
        start().wander()
        start().outlive_nan()
        long = start()
        long.step((3, 0, tokens(zoo.POSITIONS - 2, 0)), (2, 0, tokens(3, 1)))
        long.step((2, 3, [1]), (3, zoo.POSITIONS - 2, [1]))
        long.step((3, zoo.POSITIONS - 1, [2]))

    @pytest.mark.parametrize("weights", ["fp32", "fp16"])
    @pytest.mark.parametrize("way", ["split", "prefill", "decode"])
    def test_beside_a_cpu(self, way, weights, gpu, sequences):
        pins = {
            "split": f"ort:1,{gpu}:3,tvm",
            "prefill": Search(prefill=gpu, decode="ort"),
            "decode": Search(prefill="ort", decode=gpu),
        }
        sequences("llama", pins[way], weights)().wander()

    @pytest.mark.parametrize("weights", ["fp32", "int4"])
    def test_a_bundle_from_a_machine_without_a_gpu(self, weights, gpu, target, decoder_folder, tmp_path):
        folder = tmp_path / "build"
        command = [sys.executable, "-m", "qplan", "compile", decoder_folder("llama"), "--target", target()]
        command += ["--split", gpu, "--weights", weights, "--max-kl", "10", "-o", folder, "--json"]
        blind = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(command, env=blind, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)["verification"]["stages"][0]["how"] != "itself"
        done = run_py(folder, "check")
        assert (done.returncode, done.stderr) == (0, "")
        done = run_py(folder, "generate", "--ids", "5,6", "--max-new-tokens", 8, "--ignore-eos", "--json")
        assert (len(json.loads(done.stdout)["ids"]), done.stderr) == (8, "")
        with mock.patch.dict(os.environ, blind):
            assert "CUDA finds no GPU 0" in refusal(run_py(folder, "generate", "--ids", "5,6"))

    @pytest.mark.parametrize("weights", ["fp32", "fp16"])
    @pytest.mark.parametrize("name", ["t5", "whisper", "bart"])
    def test_after_an_encoder(self, name, weights, gpu, target, tmp_path):
        model = encoder_decoders.save(name, tmp_path / name)
        verified(compile_to(tmp_path / "build", model, gpu, (), target(None), weights, kl=10.0))


@needs_provider
@needs_nvcc
def test_both_engines_share_a_gpu(sequences):
    sequences("llama", Search(prefill="cuda:3,tvm_cuda", decode="tvm_cuda:2,cuda"))().wander()


NETS = {net.__name__: (ZOO, net) for net in (*zoo.NETS, zoo.Residual, zoo.Lookups, zoo.bert)} | {
    name: (ROOT / "tests/networks.py", getattr(networks, name))
    for name in ("AnySize", "Pools", "Recurrent", "Unrolled", "Denoiser", "Messages", "vit", "speech")
}


@each_engine
class TestNetwork:
    @pytest.mark.parametrize("name", NETS)
    def test_it_matches_at_every_size(self, name, gpu, target, tmp_path):
        if name == "Recurrent":
            pytest.skip(
                "TVM takes no recurrent layer of dynamic length, and CUDA's provider no RNN with ReLU"
            )
        file, net = NETS[name]
        bundle = verified(
            compile_to(tmp_path, f"{file}:{name}", gpu, getattr(net, "inputs", ()), target(None))
        )
        for extra in (0, 1, 6, 13):
            sizes = {axis: min(span.low + extra, span.high) for axis, span in bundle.manifest.axes.items()}
            arrays = feeds.sample(bundle.manifest, sizes, seed=100 + extra)
            for found, expected in zip(bundle.infer(arrays).values(), eager(net(), **arrays), strict=True):
                assert_close(found, expected)

    @pytest.mark.parametrize("weights", ["fp16", "int8", "int4"])
    @pytest.mark.parametrize("name", ["Convolutions", "bert"])
    def test_narrow_weights(self, name, weights, gpu, target, tmp_path):
        given = getattr(NETS[name][1], "inputs", ())
        verified(compile_to(tmp_path, f"{ZOO}:{name}", gpu, given, target(None), weights))

    def test_static_shapes(self, gpu, target, decoder_folder, tmp_path):
        static = target(static_shapes=True, chunk=8)
        Sequences("llama", verified(compile_to(tmp_path, decoder_folder("llama"), gpu, (), static))).wander()


@needs_provider
@pytest.mark.parametrize("operator", ["Sin", "Tan", "Acos", "Sinh", "Atanh", "Hardmax", "GlobalLpPool"])
def test_an_operator_is_refused_if_the_provider_leaves_it_to_the_cpu(operator):
    header = '<ir_version: 10, opset_import: ["": 21]>'
    model = onnx.parser.parse_model(
        f"{header} one (float[n,2,1] x) => (float[n,2,1] y) {{ y = {operator}(x) }}"
    )
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    assert providers.runs_here(providers.CUDA)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=[providers.CUDA])
    assert _left_to_the_cpu(session) == {operator} & providers._CUDA_LACKS


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch for CUDA")
@pytest.mark.parametrize("form", ["module", "state", "program"])
def test_a_file_saved_on_the_gpu_compiles_without_one(form, hardware, tmp_path):
    net, x = zoo.Mlp().cuda(), np.ones((3, 12), np.float32)
    path = tmp_path / ("model.pt2" if form == "program" else "model.pt")
    options = ["--model-class", f"{ZOO}:Mlp", "--input", *zoo.Mlp.inputs] * (form != "program")
    if form == "program":
        torch.export.save(torch.export.export(net, (torch.tensor(x).cuda(),)), path)
    else:
        torch.save(net if form == "module" else net.state_dict(), path)
    command = [sys.executable, "-m", "qplan", "compile", path, "--target", hardware(None), "--split", "ort"]
    blind = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([*command, *options, "-o", tmp_path / "build"], env=blind, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert_close(Bundle(tmp_path / "build").infer(x=x)["output"], eager(zoo.Mlp(), x)[0])


class TestNvml:
    def test_the_sensor_reads_a_temperature(self):
        assert 5 < open_sensor("nvml:0")() < 110

    def test_a_missing_gpu_is_named(self):
        for read in (open_sensor(f"nvml:{GPUS}"), lambda: open_meter(f"nvml:{GPUS}")):
            with pytest.raises(SensorError, match=f"nvml:{GPUS}: .*nvidia-smi"):
                read()

    def test_the_meter_agrees_with_the_readings_of_power(self):
        gpu, meter, watts = Gpu(0), open_meter("nvml:0"), []
        start_j, start_s = meter.joules(), time.monotonic()
        while time.monotonic() < start_s + 3:
            watts.append(gpu.watts())
            time.sleep(0.02)
        assert (meter.joules() - start_j) / (time.monotonic() - start_s) == pytest.approx(np.mean(watts), 0.2)

    def test_no_short_spell_is_free(self):
        meter, readings = open_meter("nvml:0"), []
        for _ in range(30):
            readings.append(meter.joules())
            time.sleep(0.005)
        assert np.diff(readings).min() > 0

    @needs_provider
    def test_best_of_and_eval_are_metered(self, target, decoder_folder, tmp_path):
        folder = compile_to(tmp_path / "build", decoder_folder("llama"), "cuda", (), target())
        options = ["--max-new-tokens", 8, "--meter", "nvml:0", "--json"]
        done = run_py(folder, "generate", "--ids", "5,6", "--best-of", 2, *options)
        chosen = json.loads(done.stdout)["selection"]
        assert (chosen["energy_basis"], chosen["energy_source"]) == ("metered", "nvml:0")
        (data := tmp_path / "data").write_text('{"prompt": "1", "answer": 2}\n' * 3)
        summary = json.loads(
            qplan("eval", folder, "--task", "jsonl", "--data", data, "--no-chat", *options).stdout
        )
        assert summary["energy_basis"] == "metered"
        assert summary["mean_watts"] > 1

    @needs_provider
    def test_the_governor_leaves_a_hot_gpu(self, target, decoder_folder, tmp_path, log):
        limit = round(open_sensor("nvml:0")() / 0.98)
        hot = target(sensor="nvml:0", max_temperature=limit, temperature=limit // 2)
        hot.write_text(json.dumps(only(json.loads(hot.read_text()), "cuda", "ort")))
        bundle = Bundle(compile_to(tmp_path, decoder_folder("llama"), "cuda", (), hot))
        bundle.generate([5, 6], max_new_tokens=4)
        assert list(bundle.pipeline.devices) == ["ort"]
        assert "cuda is at" in log[0]


def only(target, *names):
    return target | {"devices": {name: target["devices"][name] for name in names}}
