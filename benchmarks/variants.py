"""Each peer, with every setting that may be its fastest. The races find out which one is."""

from pathlib import Path

import exports
import peers
from models import Model
from race import Contestant

_LLAMA = {
    "flash": {"flash": True},
    "no flash": {"flash": False},
    "no flash, chunks of 128": {"flash": False, "chunk": 128},
    "flash, Q8_0 cache": {"flash": True, "keys": "Q8_0", "values": "Q8_0"},
}
_EXACT = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


def every_peer(model: Model, precision: str, context: int) -> list[Contestant]:
    return [*llama(model, precision, context), *ort_genai(model, precision), *ov_genai(model, precision)]


def llama(model: Model, precision: str, context: int, **more: object) -> list[Contestant]:
    path = exports.gguf(model, precision)
    return [
        Contestant(
            f"llama.cpp {exports.GGUF_TYPES[precision]} ({label})",
            peers.llama_launcher(model.work),
            "llama.Llama",
            {"path": path, "context": context, **settings, **more},
            path.stat().st_size,
        )
        for label, settings in _LLAMA.items()
    ]


def ort_genai(model: Model, precision: str) -> list[Contestant]:
    if precision not in exports.ORT_PRECISIONS:
        return []
    path = exports.ort_genai(model, precision)
    launcher, size = [peers.python(model.work)], _bytes(path, "model.onnx*")
    return [Contestant("onnxruntime-genai", launcher, "ort_genai.OrtGenai", {"path": path}, size)]


def ov_genai(model: Model, precision: str, cache: str | None = None) -> list[Contestant]:
    """At fp32 it must compute in fp32. Otherwise it chooses its own precisions, as it does for its cache."""
    path = exports.ov_genai(model, precision)
    properties = (_EXACT if precision == "fp32" else {}) | ({"KV_CACHE_PRECISION": cache} if cache else {})
    return [
        Contestant(
            f"OpenVINO GenAI ({label})",
            [peers.python(model.work)],
            "ov_genai.OvGenai",
            {"path": path, "paged": label == "paged", "properties": properties},
            _bytes(path, "openvino_model.*"),
        )
        for label in ("paged", "stateful")
    ]


def _bytes(folder: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in folder.glob(pattern))
