"""ONNX Runtime, for a stage with recurrent state. Each state's past and present are bound to one buffer."""

from collections.abc import Mapping, Sequence
from typing import Any

from .base import Arrays, Chunk
from .onnx_runtime import OnnxEngine, _Bound


class RecurrentOnnxEngine(OnnxEngine):
    def _run(self, inputs: Arrays, chunks: Sequence[Chunk]) -> Arrays:
        if self._caches:
            return super()._run(inputs, chunks)
        bound = self._bind((chunks[0].slot, len(chunks)), inputs)
        for name, buffer in bound.inputs.items():
            buffer[...] = inputs[name]
        self._session.run_with_iobinding(bound.binding)
        results = bound.binding.get_outputs()
        return {name: results[index].numpy().copy() for index, name in enumerate(self._outputs)}

    def _bind(self, form: tuple[int, ...], given: Mapping[str, Any]) -> _Bound:
        bound, (first, count, *_) = super()._bind(form, given), form
        for index, buffer in enumerate(self._states):
            rows = buffer[first : first + count]
            where = ("cpu", 0, rows.dtype, rows.shape, rows.ctypes.data)
            bound.binding.bind_input(f"state.{index}.past", *where)
            bound.binding.bind_output(f"state.{index}.present", *where)
        return bound
