"""The back ends. Each is a spec, which says what it can do, and an emitter, which writes its stages.

Importing this imports no engine: an emitter is loaded only when a plan needs it.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from qplan.backends import onnx, openvino, tvm
from qplan.data.target import Device
from qplan.errors import QplanError

if TYPE_CHECKING:  # it imports onnx, which reading a target does not need
    from qplan.data.stage import Artifact, StageGraph

# The one place where a back end is registered. `auto` prefers the earlier.
BACKENDS = {spec.name: spec for spec in (onnx.SPEC, openvino.SPEC, tvm.SPEC)}


class Emitter(Protocol):
    """The module that a spec's `emitter` names."""

    def check(self, device: Device) -> None:
        """Raises, before any slow work, if this machine cannot build and verify a stage for the device."""

    def with_checks(self, stage: StageGraph) -> StageGraph:
        """Adds the outputs by which the stage reports an input that this engine alone cannot answer."""

    def attends(self, stage: StageGraph, device: Device) -> bool:
        """Whether its engine has a kernel for the stage's cached attention on this device.

        If not, attention is spelt out in stateless graphs of plain operators, and the runtime has the cache.
        """

    def emit(self, stage: StageGraph, device: Device, folder: Path) -> Artifact:
        """Writes the stage into `folder`, which all of this back end's stages share. Consumes the graph."""

    def emit_graphs(
        self, name: str, graphs: Sequence[StageGraph], device: Device, folder: Path
    ) -> list[Artifact]:
        """Likewise for the stateless graphs of the stage `name`. It stores their weights once."""


def emitter_for(device: Device) -> Emitter:
    spec = device.backend_spec
    try:
        return importlib.import_module(spec.emitter)
    except ModuleNotFoundError as error:
        raise QplanError(
            f"{device.place}: the {spec.name} back end is not installed; pip install {spec.packages[0]}"
        ) from error
