"""The models and plans that are measured. The kit has none of these models or lengths."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import transformers as hf

from qplan.calibration.models import Family, Probe, image_encoder, llama, text_encoder
from qplan.data.formats import FormatName
from qplan.data.plan import Search
from qplan.data.target import Target
from qplan.target import load_target

ENGINES = ("onnx", "openvino", "tvm")
PRECISIONS: tuple[FormatName, ...] = ("fp32", "int8", "int4")
CONTEXT, NEW_TOKENS = 704, 11


@dataclass(frozen=True)
class Case:
    source: str | Probe  # a name on the hub, or an architecture with random weights
    lengths: tuple[int, ...] = (0,)
    precisions: tuple[FormatName, ...] = PRECISIONS
    splits: bool = False  # at int8
    tvm_only: tuple[FormatName, ...] = ()  # to spare the disk
    held_out: bool = True  # else the predictor's form was chosen on it


def _random(family: Family, architecture: type, config: object, **options: int) -> Probe:
    return Probe(family, lambda: architecture(config), **options)


_PYTHIA = hf.GPTNeoXConfig(
    vocab_size=50304, hidden_size=512, num_hidden_layers=6, num_attention_heads=8, intermediate_size=2048
)
_QWEN = hf.Qwen2Config(
    vocab_size=40000,
    hidden_size=768,
    intermediate_size=3584,
    num_hidden_layers=9,
    num_attention_heads=6,
    num_key_value_heads=2,
    tie_word_embeddings=True,
)
_OPT = hf.OPTConfig(hidden_size=512, word_embed_proj_dim=512, ffn_dim=2048, num_attention_heads=8)
_RESNET_50, _ONLY_FP32 = hf.ResNetConfig(), {"precisions": ("fp32",)}

REFERENCE = Probe("decoders", partial(llama, 768, 4, 4, 8000))
CASES: Mapping[str, Case] = {
    "qwen2-like": Case(_random("decoders", hf.Qwen2ForCausalLM, _QWEN), (56, 360), held_out=False),
    "opt-like": Case(_random("decoders", hf.OPTForCausalLM, _OPT), (72, 600), splits=True, held_out=False),
    "distilgpt2": Case("distilbert/distilgpt2", (40, 640), splits=True),
    "gpt2": Case("openai-community/gpt2", (64, 280), splits=True),
    "smollm2-135m": Case("HuggingFaceTB/SmolLM2-135M-Instruct", (64, 340), splits=True),
    "smollm2-360m": Case("HuggingFaceTB/SmolLM2-360M-Instruct", (64, 180), tvm_only=("fp32", "int4")),
    "pythia-70m": Case(_random("decoders", hf.GPTNeoXForCausalLM, _PYTHIA), (110, 560), splits=True),
    "minilm-l6": Case(Probe("encoders", partial(text_encoder, 384, 6), (256,)), (64, 256), **_ONLY_FP32),
    "vit-small": Case(Probe("encoders", partial(image_encoder, 384, 12, 224), image=224), **_ONLY_FP32),
    "resnet-50": Case(_random("convolutions", hf.ResNetModel, _RESNET_50, image=224), **_ONLY_FP32),
    "mobilenet-v2": Case(
        _random("convolutions", hf.MobileNetV2Model, hf.MobileNetV2Config(tf_padding=False), image=224),
        **_ONLY_FP32,
    ),
}


def searches(case: Case, weights: FormatName, layers: int) -> Iterator[tuple[str, Search]]:
    """By name, the pins of each plan."""
    yield from ((engine, Search(engine)) for engine in (("tvm",) if weights in case.tvm_only else ENGINES))
    if case.splits and weights == "int8":
        third, half = layers // 3, layers // 2
        yield "halves", Search(f"openvino:{half},tvm:{layers - half}")
        yield "thirds", Search(f"tvm:{third},onnx:{third},openvino:{layers - 2 * third}")
        yield "phases", Search(prefill="tvm", decode="onnx")


def target_in(work: Path, name: str = "here.yaml") -> Target:
    """Each engine as a device on every core, and again on one thread."""
    lines = [
        f"  {engine}{suffix}: {{backend: {engine}{threads}}}"
        for suffix, threads in (("", ""), ("-1", ", threads: 1"))
        for engine in ENGINES
    ]
    (work / name).write_text("\n".join(["devices:", *lines, ""]))
    return load_target(work / name)
