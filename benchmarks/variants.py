"""Each peer, with every setting that may be its fastest. The races find out which one is."""

import sys
from collections.abc import Sequence
from pathlib import Path

import exports
import peers
from models import Model
from race import EngineVariant

_LLAMA = {
    "flash": {"flash": True},
    # Without flash attention, a smaller chunk wastes less work above the mask's diagonal.
    "no flash": {"flash": False, "chunk": 128},
    "no flash, Q8_0 keys": {"flash": False, "chunk": 128, "keys": "Q8_0"},
    "flash, Q8_0 cache": {"flash": True, "keys": "Q8_0", "values": "Q8_0"},
    "flash, not repacked": {"flash": True, "repack": False},  # its AMX layout can be the slower
}
_IK = {
    "repacked": "-rtr 1",
    "repacked, Q8_0 cache": "-rtr 1 -ctk q8_0 -ctv q8_0",
    "not repacked": "-rtr 0",
}
PEERS = ("llama", "ort", "ov")
EVERY_PEER = ("llama", "ik", "ort", "ov")  # ik_llama.cpp is built by hand
_Q8_BLOCK = 32
_OPENVINO = (("paged", "u8"), ("paged", "f16"), ("stateful", "f16"))  # its attention, and its cache
_EXACT = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


def every_peer(model: Model, precision: str, context: int, names: Sequence[str]) -> list[EngineVariant]:
    return [
        *(llama(model, exports.GGUF_TYPES[precision], context) if "llama" in names else ()),
        *(ort_genai(model, precision) if "ort" in names else ()),
        *(ov_genai(model, precision) if "ov" in names else ()),
    ]


def of_peer(
    name: str, model: Model, precision: str, kind: str, context: int, ik_bench: Path
) -> list[EngineVariant]:
    """`kind` is the type of a GGUF file, for the peers that read one."""
    if name == "ik":
        return ik(model, kind, ik_bench)
    if name == "ort":
        return [*ort_genai(model, precision), *ort_genai(model, precision, 256)]
    return llama(model, kind, context) if name == "llama" else ov_genai(model, precision)


def ik(model: Model, kind: str, program: Path) -> list[EngineVariant]:
    path = exports.gguf(model, kind)
    return [
        EngineVariant(
            f"ik_llama.cpp {kind} ({label})",
            [sys.executable],
            "ik.Ik",
            {"program": program, "path": path, "flags": ["-fa", "1", *flags.split()]},
            path.stat().st_size,
        )
        for label, flags in _IK.items()
    ]


def llama(model: Model, kind: str, context: int, **more: object) -> list[EngineVariant]:
    path = exports.gguf(model, kind)
    return [
        EngineVariant(
            f"llama.cpp {kind} ({label})",
            peers.llama_launcher(model.work),
            "llama.Llama",
            {"path": path, "context": context, **settings, **more},
            path.stat().st_size,
        )
        for label, settings in _LLAMA.items()
        if "keys" not in settings or model.head_size % _Q8_BLOCK == 0
    ]


def ort_genai(model: Model, precision: str, chunk: int | None = None) -> list[EngineVariant]:
    """`chunk` changes only its prefill."""
    if precision not in exports.ORT_PRECISIONS:
        return []
    name = f"onnxruntime-genai (chunks of {chunk})" if chunk else "onnxruntime-genai"
    path = exports.ort_genai(model, precision)
    launcher, size = [peers.python(model.work)], _bytes(path, "model.onnx*")
    return [EngineVariant(name, launcher, "ort_genai.OrtGenai", {"path": path, "chunk": chunk}, size)]


def ov_genai(
    model: Model, precision: str, kinds: Sequence[tuple[str, str]] = _OPENVINO
) -> list[EngineVariant]:
    """At fp32 it must compute in fp32. Otherwise it chooses the fastest precisions that the CPU has."""
    path, exact = exports.ov_genai(model, precision), _EXACT if precision == "fp32" else {}
    return [
        EngineVariant(
            f"OpenVINO GenAI ({attention}, {cache} cache)",
            [peers.python(model.work)],
            "ov_genai.OvGenai",
            {
                "path": path,
                "paged": attention == "paged",
                "properties": exact | {"KV_CACHE_PRECISION": cache},
            },
            _bytes(path, "openvino_model.*"),
        )
        for attention, cache in kinds
    ]


def _bytes(folder: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in folder.glob(pattern))
