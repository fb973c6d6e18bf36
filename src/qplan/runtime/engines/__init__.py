"""One engine for each back end. An engine is imported only when a stage needs it."""

import importlib
from pathlib import Path

from ..errors import BundleError
from ..manifest import Stage
from .base import Chunk, Engine, State, gist

_ENGINES = {
    "onnx": ("onnx_runtime", "OnnxEngine"),
    "openvino": ("openvino_ir", "OpenVinoEngine"),
    "openvino, paged": ("openvino_paged", "PagedEngine"),
    "tvm": ("tvm_library", "TvmEngine"),
}

__all__ = ["Chunk", "Engine", "State", "open_engine"]


def open_engine(stage: Stage, folder: Path, slots: int, max_context: int) -> Engine:
    try:
        module, name = _ENGINES[f"{stage.backend}, paged" if stage.options.get("paged") else stage.backend]
        engine = getattr(importlib.import_module(f".{module}", __package__), name)
        return engine(stage, folder / stage.file, slots, max_context)
    except BundleError:
        raise
    except Exception as error:  # each engine has exception types of its own
        raise BundleError(f"{stage.place} cannot be loaded: {gist(error)}") from error
