"""A model compiled by OpenVINO with the plan's precisions: what its two engines share."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..cpus import usable_cpus
from ..errors import BundleError, require
from ..format.manifest import StageEntry
from .base import Arrays

_EXACT_INTEGERS = 2**24  # it does integer arithmetic in float32


class Compiled:
    def __init__(self, stage: StageEntry, model: Any, cache: Path | None = None) -> None:
        core, properties = _core(), {**stage.options["properties"], "PERFORMANCE_HINT": "LATENCY"}
        if stage.runs_on == "CPU":
            # Pinned threads would stay pinned while another engine's stage runs.
            properties |= {
                "INFERENCE_NUM_THREADS": stage.threads or usable_cpus(),
                "ENABLE_CPU_PINNING": False,
            }
        elif stage.runs_on not in {alias for name in core.available_devices for alias in _aliases(name)}:
            raise BundleError(
                f"{stage.place}: OpenVINO finds only {', '.join(core.available_devices)}; check its drivers,"
                " or compile with `runs_on: CPU` to run it without that device"
            )
        try:
            self.model = core.compile_model(
                model, stage.runs_on, {**properties, "CACHE_DIR": str(cache or "")}
            )
        except RuntimeError:
            if cache is None:
                raise
            self.model = core.compile_model(model, stage.runs_on, properties)  # a full disk must not stop it
        self._ports = {  # a name begins with its graph's, where a file holds several
            name.rpartition("/")[2]: port for port in self.model.inputs for name in port.get_names()
        }
        self._stage = stage

    def request(self) -> "InferRequest":
        return InferRequest(self.model.create_infer_request(), self._ports, self._stage)


@functools.cache
def _core() -> Any:
    """One for the process. Each sets a signal stack, and freeing two out of order leaves a dangling one."""
    return require("openvino").Core()


def _aliases(name: str) -> tuple[str, ...]:
    """The only GPU is listed as GPU, and the first of several as GPU.0."""
    return name, name.partition(".")[0], f"{name}.0"


class InferRequest:
    """Copies inputs into tensors that stay set, since OpenVINO's `infer(inputs)` is slow to dispatch."""

    def __init__(self, raw: Any, ports: Mapping[str, Any], stage: StageEntry) -> None:
        self.raw, self._ports = raw, ports
        self._outputs = [tensor.name for tensor in stage.outputs]
        # A decoder's ids and positions are known to be in range.
        self._checked = {t.name for t in stage.inputs if not stage.caches or t.name.startswith("cut.")}
        self._tensor = require("openvino").Tensor
        self._buffers: Arrays = {}

    def share(self, name: str, array: np.ndarray) -> None:
        if self._buffers.get(name) is not array:
            self._buffers[name] = array
            self.raw.set_tensor(self._ports[name], self._tensor(array, shared_memory=True))

    def infer(self, inputs: Arrays, states: Sequence[np.ndarray] = (), slots: Sequence[int] = ()) -> Arrays:
        """`states` are the stage's recurrent ones, which it updates for the sequences in `slots`."""
        for name, array in inputs.items():
            if (
                name in self._checked
                and array.dtype.kind == "i"
                and not -_EXACT_INTEGERS <= array.min() <= array.max() <= _EXACT_INTEGERS
            ):
                raise ValueError(
                    f"{name} passes {_EXACT_INTEGERS}, beyond which OpenVINO rounds integers;"
                    " use another back end"
                )
            if name in self._buffers and self._buffers[name].shape == array.shape:
                self._buffers[name][...] = array
            elif name in self._ports:  # OpenVINO drops the inputs that it folds away
                self.share(name, np.array(array, order="C"))
        if not states:
            return dict(zip(self._outputs, self.raw.infer().to_tuple(), strict=True))
        rows: Any = list(slots) if slots[1:] else slice(slots[0], slots[0] + 1)  # a slice copies nothing
        for index, buffer in enumerate(states):
            self.share(f"state.{index}.past", buffer[rows])
        results = self.raw.infer(share_outputs=True).to_tuple()
        for buffer, present in zip(states, results[len(self._outputs) :], strict=True):
            buffer[rows] = present
        return {name: result.copy() for name, result in zip(self._outputs, results, strict=False)}
