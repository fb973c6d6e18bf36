"""Finds a stage's execution provider in the installed ONNX Runtime, or in a plug-in beside it."""

import functools
import importlib.util
import platform
import sys
from types import ModuleType
from typing import Any

from ..errors import BundleError, require
from ..format.manifest import StageEntry

_QNN, _QNN_MODULE = "QNNExecutionProvider", "onnxruntime_qnn"
NVIDIA = ("CUDAExecutionProvider", "TensorrtExecutionProvider")
_SYSTEMS = {"DmlExecutionProvider": "Windows", "CoreMLExecutionProvider": "macOS"}


def runtime_for(stage: StageEntry) -> ModuleType:
    """Raises unless it has the stage's provider."""
    provider = stage.runs_on.partition(":")[0]
    on_jetpack_6 = provider in NVIDIA and platform.machine() == "aarch64" and sys.version_info[:2] == (3, 10)
    jetson = "on JetPack 6, install NVIDIA's own build of onnxruntime-gpu, from the Jetson AI Lab's index"
    if on_jetpack_6 and not importlib.util.find_spec("onnxruntime"):
        raise BundleError(f"{stage.place}: onnxruntime is not installed; {jetson}")
    ort = require("onnxruntime")
    if provider in (available := ort.get_available_providers()) or _is_plugged(stage):
        return ort
    cure = f"uninstall it, then install a build with {provider}: pip install -r requirements.txt"
    if provider in _SYSTEMS:
        cure = f"{provider} needs its build for {_SYSTEMS[provider]}, and no other system has one"
    elif provider == _QNN:
        cure = "install its plug-in: pip install -r requirements.txt"
    elif on_jetpack_6:
        cure = f"uninstall it, and {jetson}"
    raise BundleError(f"{stage.place}: this onnxruntime has only {', '.join(available)}; {cure}")


def added_plug_in(stage: StageEntry, options: Any) -> bool:
    """Whether its provider is a plug-in. That goes into the session's options: by name, the CPU would run."""
    if not _is_plugged(stage):
        return False
    ort, plug_in = require("onnxruntime"), _registered()
    wanted = _QNN, ort.OrtHardwareDeviceType.NPU
    if not (found := [each for each in ort.get_ep_devices() if (each.ep_name, each.device.type) == wanted]):
        raise BundleError(f"{stage.place}: QNN finds no NPU here; check its driver, or compile for a CPU")
    options.add_provider_for_devices(found[:1], {"backend_path": plug_in.get_qnn_htp_path()})
    return True


def _is_plugged(stage: StageEntry) -> bool:
    return stage.runs_on == _QNN and importlib.util.find_spec(_QNN_MODULE) is not None


@functools.cache
def _registered() -> ModuleType:
    plug_in = require(_QNN_MODULE)
    require("onnxruntime").register_execution_provider_library(_QNN, plug_in.get_library_path())
    return plug_in
