"""ONNX Runtime's execution providers: what they take, and the packages that hold them."""

import functools
import re

import onnx
import onnx_ir as ir
import onnxruntime

from qplan.backends.onnx import CPU, CUDA
from qplan.data.backend import Kind
from qplan.data.target import Device
from qplan.errors import QplanError

# CUDA's MaxPool, Elu and InstanceNormalization stop at this opset, and later ones would go to the CPU.
_OPSET = 21
# Missing from the kernel registry of onnxruntime-gpu 1.32, and with no definition by other operators.
_CUDA_LACKS = {
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh", "Tan"),
    *("Col2Im", "DFT", "Det", "GlobalLpPool", "Hardmax", "LpPool", "MaxUnpool", "STFT", "Unique"),
}
_NVIDIA = f"onnxruntime-gpu[cuda,cudnn]~={onnxruntime.__version__}"
# The vendors' builds keep their own pace, so these are the oldest that report where each node runs.
_PACKAGES = {
    **dict.fromkeys((CPU, "CoreMLExecutionProvider"), f"onnxruntime~={onnxruntime.__version__}"),
    **dict.fromkeys((CUDA, "TensorrtExecutionProvider"), _NVIDIA),
    "DmlExecutionProvider": "onnxruntime-directml>=1.24",
    "MIGraphXExecutionProvider": "onnxruntime-migraphx>=1.24",
    "OpenVINOExecutionProvider": "onnxruntime-openvino>=1.24",
    "QNNExecutionProvider": f"onnxruntime~={onnxruntime.__version__}",
    "WebGpuExecutionProvider": "onnxruntime-webgpu>=1.24",
}
# A plug-in for the plain build; its wheels for Linux begin here. With a hyphen, it would pass for a build.
_QNN = "onnxruntime_qnn>=2.1"
_ONLY_X86 = ("MIGraphXExecutionProvider", "OpenVINOExecutionProvider", "WebGpuExecutionProvider")
# The kinds of device that a provider does not reach, and would run on another without a word. `cpu` is in
# none, being the kind of any device that states none.
_MISSES: dict[str, tuple[Kind, ...]] = {
    **dict.fromkeys((CUDA, "TensorrtExecutionProvider", "MIGraphXExecutionProvider"), ("npu",)),
    **dict.fromkeys(("DmlExecutionProvider", "WebGpuExecutionProvider"), ("npu",)),
    **{f"{name}ExecutionProvider": ("gpu", "igpu", "npu") for name in ("OpenVINO", "Dnnl", "Xnnpack", "ACL")},
    "QNNExecutionProvider": ("gpu", "igpu"),
}


def name_of(device: Device) -> str:
    return device.runs_on.partition(":")[0]


def check(device: Device) -> None:
    known = onnxruntime.get_all_providers()
    if device.runs_on not in known and not re.fullmatch(rf"{CUDA}:[0-9]{{1,3}}", device.runs_on):
        raise QplanError(
            f"{device.place}: ONNX Runtime has no provider {device.runs_on}; set runs_on to one of"
            f" {', '.join(_PACKAGES)}, or to {CUDA}:1 for a second GPU"
        )
    provider = name_of(device)
    other = (
        "use `backend: openvino`" if provider == "OpenVINOExecutionProvider" else "choose another provider"
    )
    if device.kind in _MISSES.get(provider, ()):
        raise QplanError(
            f"{device.place}: {provider} would not run on this {device.kind}; {other}, or correct its kind"
        )
    if provider in _ONLY_X86 and (arch := device.family) != "x86_64":
        raise QplanError(f"{device.place}: {provider} has no wheel for Linux on {arch}; {other}")


def requirements(provider: str) -> tuple[str, ...]:
    """None for a provider that only its vendor ships: pip would overwrite that build."""
    plug_ins = (_QNN,) if provider == "QNNExecutionProvider" else ()
    return (_PACKAGES[provider], *plug_ins) if provider in _PACKAGES else ()


@functools.cache
def runs_here(runs_on: str) -> bool:
    """A build that has the provider may still find no device, so this starts it."""
    provider, _, index = runs_on.partition(":")
    if provider == CPU or provider not in onnxruntime.get_available_providers():
        return provider == CPU
    if provider in (CUDA, "TensorrtExecutionProvider"):
        onnxruntime.preload_dlls()
    header = f'<ir_version: 10, opset_import: ["": {_OPSET}]>'
    model = onnx.parser.parse_model(f"{header} probe (float[1] x) => (float[1] y) {{ y = Relu(x) }}")
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(),
            providers=[(provider, {"device_id": index} if index else {})],
            enable_fallback=0,
        )
    except Exception:  # it has exception types of its own
        return False
    return session.get_providers()[0] == provider


def fit(graph: ir.Graph, provider: str) -> None:
    """Declares the older opset. The later ones only add types and operators."""
    for node in graph:
        known = node.domain or onnx.defs.has(node.op_type, _OPSET)
        if not known or (provider == CUDA and node.op_type in _CUDA_LACKS):
            raise QplanError(
                f"{provider} has no operator {node.op_type} at opset {_OPSET}; put its layer on a CPU"
            )
        if provider == CUDA and node.op_type == "RNN" and "activations" in node.attributes:
            raise QplanError(f"{provider} has an RNN only with tanh, and not ReLU; put its layer on a CPU")
    graph.opset_imports[""] = _OPSET
