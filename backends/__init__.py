"""Turns a stage graph into an artifact for one engine. A back end is imported only when a plan names it."""

import importlib
from pathlib import Path
from typing import Protocol

from qplan.data.stage import Artifact, StageGraph
from qplan.data.target import Device
from qplan.errors import QplanError

_MODULES = {"onnx": "onnx_runtime", "openvino": "openvino_ir", "tvm": "tvm"}


class Backend(Protocol):
    def check(self, device: Device) -> None:
        """Raises, before any slow work, if this machine cannot build and verify a stage for the device."""

    def emit(self, stage: StageGraph, device: Device, folder: Path) -> Artifact:
        """Writes the stage into `folder`, which all of this back end's stages share. Consumes the graph."""


def backend_for(device: Device) -> Backend:
    try:
        return importlib.import_module(f"{__name__}.{_MODULES[device.backend]}")
    except ModuleNotFoundError as error:
        package = {"tvm": "apache-tvm"}.get(str(error.name), error.name)
        raise QplanError(
            f"{device.place}: the {device.backend} back end is not installed; pip install {package}"
        ) from error
