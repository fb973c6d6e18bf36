"""A kit's random models. They are unlike, so that each term of a layer's time weighs most in one."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import torch
import transformers
from torch import nn

from qplan.build.planning import Traced
from qplan.data.inputs import Input
from qplan.data.plan import Search
from qplan.passes.canonical import canonicalise
from qplan.passes.layers import find_layers
from qplan.passes.load import description
from qplan.passes.quiet import quiet
from qplan.passes.tasks import Task
from qplan.passes.trace import trace

CONTEXT = 1280
Family = Literal["decoders", "encoders", "convolutions"]


@dataclasses.dataclass(frozen=True)
class Probe:
    family: Family
    build: Callable[[], Any]  # a transformers model
    lengths: tuple[int, ...] = ()  # in tokens, rising
    image: int = 0  # pixels along a side

    def traced(self, name: str, context: int = CONTEXT) -> Traced:
        with quiet(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            module: nn.Module = self.build().eval()
            model: Task = description.describe(module, f"the {name} model", max(self.lengths, default=1))
        if self.image:
            pixels = Input("pixel_values", "float32", (1, 3, self.image, self.image))
            model = dataclasses.replace(model, inputs=(pixels,))
        program = canonicalise(trace(model, context))
        return Traced(model, program, find_layers(program), Search(), None)


def _sizes(width: int, blocks: int, inner: int) -> dict[str, int]:
    names = ("hidden_size", "num_hidden_layers", "intermediate_size", "num_attention_heads")
    return dict(zip(names, (width, blocks, inner, width // 64), strict=True))


def llama(width: int, blocks: int, kv_heads: int, vocabulary: int) -> Any:
    config = transformers.LlamaConfig(
        **_sizes(width, blocks, 3 * width),
        vocab_size=vocabulary,
        num_key_value_heads=kv_heads,
        max_position_embeddings=CONTEXT,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def classic(width: int, blocks: int, vocabulary: int) -> Any:
    """With biases, layer norm, GELU, and keys for every head."""
    sizes = {"n_embd": width, "n_layer": blocks, "n_head": width // 64, "n_positions": CONTEXT}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, vocab_size=vocabulary))


def text_encoder(width: int, blocks: int) -> Any:
    return transformers.BertModel(
        transformers.BertConfig(**_sizes(width, blocks, 4 * width), vocab_size=1000)
    )


def image_encoder(width: int, blocks: int, image: int) -> Any:
    return transformers.ViTModel(transformers.ViTConfig(**_sizes(width, blocks, 4 * width), image_size=image))


def residual(kind: str, widths: Sequence[int], depth: int) -> Any:
    sizes = {"hidden_sizes": [*widths], "depths": [depth] * len(widths), "embedding_size": 32}
    return transformers.ResNetModel(transformers.ResNetConfig(**sizes, layer_type=kind))


def separable(multiplier: float) -> Any:
    config = transformers.MobileNetV1Config(depth_multiplier=multiplier, tf_padding=False)
    return transformers.MobileNetV1Model(config)


# A decoder has about 80 million parameters, which even at 4 bits are more than most processors' caches hold.
PROBES: Mapping[str, Probe] = {
    "narrow": Probe("decoders", partial(llama, 448, 20, 1, 64_000), (16, 96, 400, 1024)),
    "wide": Probe("decoders", partial(llama, 1280, 4, 5, 8_000), (24, 144, 448)),
    "classic": Probe("decoders", partial(classic, 896, 5, 32_000), (32, 128, 512)),
    "text": Probe("encoders", partial(text_encoder, 640, 4), (24, 96, 384)),
    "patches": Probe("encoders", partial(image_encoder, 256, 6, 256), image=256),
    "broad": Probe("encoders", partial(image_encoder, 1024, 2, 160), image=160),
    "basic": Probe("convolutions", partial(residual, "basic", (32, 96, 192), 2), image=256),
    "deep": Probe("convolutions", partial(residual, "basic", (160, 320, 640), 1), image=128),
    "bottleneck": Probe("convolutions", partial(residual, "bottleneck", (384, 768, 1536), 2), image=160),
    "separable": Probe("convolutions", partial(separable, 1.0), image=192),
}
