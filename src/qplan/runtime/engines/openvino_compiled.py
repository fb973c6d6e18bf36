"""A model compiled by OpenVINO with the plan's precisions: what its two engines share."""

from typing import Any

import numpy as np

from ..errors import BundleError, require
from ..manifest import Stage
from .base import Arrays, usable_cpus


class Compiled:
    def __init__(self, stage: Stage, model: Any) -> None:
        ov = require("openvino")
        core, properties = ov.Core(), {**stage.options["properties"], "PERFORMANCE_HINT": "LATENCY"}
        if stage.runs_on == "CPU":
            # Pinned threads would stay pinned while another engine's stage runs.
            properties |= {
                "INFERENCE_NUM_THREADS": stage.threads or usable_cpus(),
                "ENABLE_CPU_PINNING": False,
            }
        elif stage.runs_on.partition(".")[0] not in {
            name.partition(".")[0] for name in core.available_devices
        }:
            raise BundleError(
                f"{stage.place}: OpenVINO finds only {', '.join(core.available_devices)}; check its drivers"
            )
        self.model = core.compile_model(model, stage.runs_on, properties)
        self._tensor = ov.Tensor
        self._ports = {name: port for port in self.model.inputs for name in port.get_names()}
        self._outputs = [tensor.name for tensor in stage.outputs]

    def infer(self, request: Any, inputs: Arrays) -> Arrays:
        """Sets the tensors itself: `request.infer(inputs)` spends a third of a millisecond on dispatch."""
        shared = {
            name: np.require(array, requirements="CW")
            for name, array in inputs.items()
            if name in self._ports
        }
        for name, array in shared.items():
            request.set_tensor(self._ports[name], self._tensor(array, shared_memory=True))
        return dict(zip(self._outputs, request.infer().to_tuple(), strict=True))
