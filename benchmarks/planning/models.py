"""The paper's range of model shapes, traced from their configs. The costs are kept in a work folder."""

import hashlib
import json
import pickle
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from qplan.backends import BACKENDS
from qplan.data.formats import FormatName
from qplan.data.profile import Layer, Profile, Scaled
from qplan.data.target import Device, Target, Workload

PRECISIONS: tuple[FormatName, ...] = ("fp16", "int4")


def _config(kind: str, *sizes: int, tied: bool = True) -> dict[str, object]:
    names = (
        "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    )
    return dict(zip(names.split(), sizes, strict=True)) | {
        "architectures": [f"{kind}ForCausalLM"],
        "model_type": kind.lower(),
        "tie_word_embeddings": tied,
        "max_position_embeddings": 8192,
    }


CONFIGS: Mapping[str, Mapping[str, object]] = {
    "GPT-2": {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"},
    "Qwen2-0.5B": _config("Qwen2", 896, 4864, 24, 14, 2, 151936),
    "Llama-3.2-1B": _config("Llama", 2048, 8192, 16, 32, 8, 128256),
    "Llama-3.2-3B": _config("Llama", 3072, 8192, 28, 24, 8, 128256),
    "Llama-3.1-8B": _config("Llama", 4096, 14336, 32, 32, 8, 128256, tied=False),
    "Llama-3.1-70B": _config("Llama", 8192, 28672, 80, 64, 8, 128256, tied=False),
}
PAPER = list(CONFIGS)[:-1]


def problems(name: str, target: Target, work: Path) -> dict[FormatName, tuple[Profile, Target]]:
    """The model on this target, at each precision. Delete `work` after changing how layers are costed."""
    folder = work / name
    kept = folder / f"{hashlib.sha256(repr((CONFIGS[name], target)).encode()).hexdigest()[:16]}.pickle"
    if not kept.exists():
        from qplan.compiler import plan_model
        from qplan.passes.costs import profile_on
        from qplan.passes.load import Source

        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
        traced, found = plan_model(Source(str(folder)), target), {}
        for weights in PRECISIONS:
            fitted = replace(traced.target, workload=replace(traced.target.workload, weights=weights))
            found[weights] = profile_on(traced.program, traced.layers, fitted), fitted
        kept.write_bytes(pickle.dumps(found))
    return pickle.loads(kept.read_bytes())


def gpu(name: str, peak_flops: float, bandwidth_bytes_s: float, memory_bytes: int, tdp_w: float) -> Device:
    """A cool one, that draws nothing while it is idle."""
    figures = dict.fromkeys(PRECISIONS, peak_flops), bandwidth_bytes_s, memory_bytes, tdp_w
    return Device(name, BACKENDS["onnx"], "gpu", *figures, 0.0, 40.0, 90.0, "CUDAExecutionProvider")


def profiles(name: str, work: Path) -> dict[FormatName, Profile]:
    """At the stated precisions, whatever an engine would hold."""
    workload = Workload(max_context=1024, weights=PRECISIONS[0])
    found = problems(name, Target({"gpu": gpu("gpu", 1e14, 1e12, 2**40, 300.0)}, workload=workload), work)
    return {weights: replace(profile, on_device={}) for weights, (profile, _) in found.items()}


def weight_bytes(profile: Profile) -> int:
    return sum({key: size for layer in profile.layers for key, size in layer.weights.items()}.values())


def scaled(profile: Profile, weights: float, flops: float = 1.0) -> Profile:
    """With so many times the bytes of weights, and the FLOPs of their products."""

    def scale(layer: Layer) -> Layer:
        return replace(
            layer,
            flops=Scaled(*(flops * part for part in (0, layer.flops.per_token, layer.flops.per_sequence))),
            bytes=replace(layer.bytes, fixed=weights * layer.bytes.fixed),
            weights={key: round(weights * size) for key, size in layer.weights.items()},
        )

    return replace(profile, layers=tuple(map(scale, profile.layers)))
