"""Declares the engines on ONNX Runtime."""

from ..format.manifest import StageEntry
from .onnx_providers import NVIDIA
from .spec import EngineSpec, Opener


def _engine_for(stage: StageEntry) -> Opener:
    if (stage.options.get("engine") or stage.runs_on.partition(":")[0]) == "CUDAExecutionProvider":
        from .onnx_cuda import CudaEngine

        return CudaEngine
    if stage.recurrent_states:
        from .onnx_recurrent import RecurrentOnnxEngine

        return RecurrentOnnxEngine
    from .onnx_runtime import OnnxEngine

    return OnnxEngine


SPEC = EngineSpec(
    module="onnxruntime",
    cpu="CPUExecutionProvider",
    engine_for=_engine_for,
    nvidia="|".join(NVIDIA),
    groups={"QNNExecutionProvider": "fastrpc"},
    needs_adjacent_slots=True,
)
