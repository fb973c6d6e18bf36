"""One engine for each back end. An engine is imported only when a stage needs it."""

import importlib
import platform
from pathlib import Path

from ..errors import BundleError
from ..format.manifest import StageEntry
from .base import Chunk, Engine, State, gist
from .conv_state import ConvStateEngine
from .plain import open_graphs

_ENGINES = {
    "onnx": ("onnx_runtime", "OnnxEngine"),
    "onnx, CUDAExecutionProvider": ("onnx_cuda", "CudaEngine"),
    "openvino": ("openvino_ir", "OpenVinoEngine"),
    "openvino, paged": ("openvino_paged", "PagedEngine"),
    "tvm": ("tvm_library", "TvmEngine"),
    "tvm, cuda": ("tvm_cuda", "TvmCudaEngine"),
}

__all__ = ["Chunk", "Engine", "State", "open_engine"]


def open_engine(stage: StageEntry, folder: Path, slots: int, max_context: int) -> Engine:
    def load(part: StageEntry) -> Engine:
        variant = part.options.get("engine") or part.runs_on.partition(":")[0]
        if variant == "paged" and platform.machine().lower() not in ("x86_64", "amd64"):
            variant = "stateful"  # the same file, built for x86 and moved: paging it here would need SVE
        module, name = _ENGINES.get(f"{part.backend}, {variant}") or _ENGINES[part.backend]
        engine = getattr(importlib.import_module(f".{module}", __package__), name)
        return engine(part, (folder / stage.file).with_name(Path(part.file).name), slots, max_context)

    def load_whole(whole: StageEntry) -> Engine:
        return open_graphs(whole, load, slots, max_context) if "graphs" in whole.options else load(whole)

    try:
        if any(cache.lags for cache in stage.caches):
            return ConvStateEngine(stage, load_whole, slots, max_context)
        return load_whole(stage)
    except BundleError:
        raise
    except Exception as error:  # each engine has exception types of its own
        raise BundleError(f"{stage.place} cannot be loaded: {gist(error)}") from error
