"""Turns a GGUF file's metadata into the config of the transformers class that computes the same.

transformers has such a table too, but it passes over keys that change the answer, such as the scaling of
rope. Here a key that nothing reads is refused.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from qplan.errors import QplanError
from qplan.passes.load.formats import AGAIN
from qplan.passes.load.gguf_file.header import OTHER_FILE
from qplan.passes.load.gguf_file.tensors import Tensors

EMBEDDING, HEAD, ROPE_FACTORS = "token_embd.weight", "output.weight", "rope_freqs.weight"
_REQUIRED: Any = object()
# The tensors' shapes say the same, or they describe training.
_HARMLESS = {"vocab_size", "attention.value_length", "feed_forward_length", "rope.scaling.finetuned"}
_YARN = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow", "truncate": "yarn_truncate"}

Config = dict[str, Any]


class Metadata(dict[str, Any]):
    """The metadata, which remembers what was read of it."""

    def __init__(self, metadata: Mapping[str, Any], architecture: str, place: str) -> None:
        super().__init__(metadata)
        self.place, self._prefix = place, f"{architecture}."
        self._read = {self._prefix + key for key in _HARMLESS}

    def __getitem__(self, key: str) -> Any:
        self._read.add(key)
        if key not in self:
            raise QplanError(f"{self.place}: its metadata lack {key}; {AGAIN}")
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (that would not be remembered)

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        """One of the architecture's own keys."""
        return self[self._prefix + key] if default is _REQUIRED else self.get(self._prefix + key, default)

    def refuse(self, key: str) -> QplanError:
        stated = f"{self._prefix}{key}"[:100] + f" to {self(key)!r}"[:100]
        return QplanError(f"{self.place}: it sets {stated}, which qplan cannot apply; {OTHER_FILE}")

    def check_all_read(self) -> None:
        if self("attention.causal", True) is not True:
            raise self.refuse("attention.causal")
        for key, setting in self.items():
            if key.startswith(self._prefix) and key not in self._read and setting:
                raise self.refuse(key.removeprefix(self._prefix))


@dataclass(frozen=True)
class Architecture:
    config: Callable[[Metadata, Tensors], Config]
    pairs_neighbours: bool = False  # for rope, so its converter has reordered the rows of queries and keys
    norms_plus_one: bool = False  # the file has what a norm multiplies by, where the class adds 1 itself


def _decoder(model_type: str, key: Metadata, **own: Any) -> Config:
    heads, width = key("attention.head_count"), key("embedding_length")
    size = key("attention.key_length", width // heads)
    if key("rope.dimension_count", size) != size and model_type != "phi3":
        raise key.refuse("rope.dimension_count")
    return {
        "model_type": model_type,
        "max_position_embeddings": key("context_length"),
        "hidden_size": width,
        "intermediate_size": key("feed_forward_length", 0),
        "num_hidden_layers": key("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": key("attention.head_count_kv", heads),
        "head_dim": size,
        "rms_norm_eps": key("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(key),
    } | own


def _rope(key: Metadata) -> Config:
    plain = _plain_rope(key("rope.freq_base", 1e4))
    kind, factor = key("rope.scaling.type", "linear"), key("rope.scaling.factor", key("rope.scale_linear", 1))
    trained = key("rope.scaling.original_context_length", key("context_length"))
    if kind in ("none", "longrope") or factor in (0, 1):  # the second comes with tensors of its own
        return plain
    if kind == "linear":
        return plain | {"rope_type": kind, "factor": factor}
    if kind != "yarn":
        raise key.refuse("rope.scaling.type")
    stated = {name: key(f"rope.scaling.{own}", None) for name, own in _YARN.items()}
    scaling = {"rope_type": kind, "factor": factor, "original_max_position_embeddings": trained}
    return plain | scaling | {name: setting for name, setting in stated.items() if setting is not None}


def _plain_rope(base: float) -> Config:
    return {"rope_type": "default", "rope_theta": base}


def _windows(key: Metadata, period: int, default: int = 0) -> Config:
    """The last layer of every `period` sees the whole context."""
    window, pattern = (
        key("attention.sliding_window", default),
        key("attention.sliding_window_pattern", period),
    )
    if isinstance(pattern, int):
        pattern = [not pattern or (layer + 1) % pattern for layer in range(key("block_count"))]
    kinds = ["sliding_attention" if window and slides else "full_attention" for slides in pattern]
    return {"sliding_window": window or key("context_length"), "layer_types": kinds}


def _biases(tensors: Tensors) -> Config:
    return {"attention_bias": "blk.0.attn_q.bias" in tensors, "mlp_bias": "blk.0.ffn_up.bias" in tensors}


def _llama(key: Metadata, tensors: Tensors) -> Config:
    if experts := key("expert_count", 0):
        return _decoder(
            "mixtral", key, num_local_experts=experts, num_experts_per_tok=key("expert_used_count")
        )
    return _decoder("llama", key, **_biases(tensors))


def _granite(key: Metadata, tensors: Tensors) -> Config:
    if not key("rope.scaling.finetuned", True):  # for this architecture, it means that there is no rope
        raise key.refuse("rope.scaling.finetuned")
    config = _decoder("granite", key, **_biases(tensors))
    return config | {
        "logits_scaling": key("logit_scale"),
        "residual_multiplier": key("residual_scale", 1.0),
        "embedding_multiplier": key("embedding_scale", 1.0),
        "attention_multiplier": key("attention.scale", config["head_dim"] ** -0.5),
    }


def _smollm3(key: Metadata, tensors: Tensors) -> Config:
    turned = key("attention.rope_pattern", [(layer + 1) % 4 for layer in range(key("block_count"))])
    return _decoder("smollm3", key, no_rope_layers=[int(bool(each)) for each in turned], **_biases(tensors))


def _qwen_experts(model_type: str, key: Metadata, **own: Any) -> Config:
    return _decoder(
        model_type,
        key,
        num_experts=key("expert_count"),
        num_experts_per_tok=key("expert_used_count"),
        moe_intermediate_size=key("expert_feed_forward_length"),
        **own,
    )


def _qwen2_experts(key: Metadata, _: Tensors) -> Config:
    shared = key("expert_shared_feed_forward_length")
    return _qwen_experts("qwen2_moe", key, norm_topk_prob=False, shared_expert_intermediate_size=shared)


def _gemma(model_type: str, key: Metadata, largest: int, **own: Any) -> Config:
    """No key has the scale of its queries. As in llama.cpp, the model of `largest` blocks has its own."""
    config = _decoder(model_type, key, **own)
    is_largest = config["num_hidden_layers"] == largest
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_largest else config["head_dim"]
    return config | {"query_pre_attn_scalar": scalar}


def _gemma2(key: Metadata, _: Tensors) -> Config:
    caps = {f"{name}_logit_softcapping": cap for name, cap in (("attn", 50.0), ("final", 30.0))}
    return _gemma("gemma2", key, 46, **_windows(key, 2, 4096), **{x: key(x, cap) for x, cap in caps.items()})


def _gemma3(key: Metadata, _: Tensors) -> Config:
    ropes = {"full_attention": _rope(key), "sliding_attention": _plain_rope(key("rope.freq_base_swa", 1e4))}
    cap = key("final_logit_softcapping", None) or None
    return _gemma(
        "gemma3_text", key, 62, **_windows(key, 6), rope_parameters=ropes, final_logit_softcapping=cap
    )


def _gemma4(key: Metadata, tensors: Tensors) -> Config:
    """Some keys have a value for each layer, and the layers that have a window have keys of their own."""
    config, size = _decoder("gemma4_text", key, **_windows(key, 6)), key("attention.key_length_swa")
    if key("rope.dimension_count_swa", size) != size:
        raise key.refuse("rope.dimension_count_swa")
    key("attention.value_length_swa", None)
    kinds, heads, widths = (
        each if isinstance(each, list) else [each] * config["num_hidden_layers"]
        for each in (config[name] for name in ("layer_types", "num_key_value_heads", "intermediate_size"))
    )
    whole = kinds.index("full_attention")
    turned = float((tensors.settings(ROPE_FACTORS) == 1).float().mean())  # the other frequencies stay at rest
    rope = config["rope_parameters"] | {"rope_type": "proportional", "partial_rotary_factor": turned}
    return config | {
        "head_dim": size,
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": heads[kinds.index("sliding_attention")],
        "num_global_key_value_heads": heads[whole],
        "attention_k_eq_v": f"blk.{whole}.attn_v.weight" not in tensors,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": key("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": key("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": tensors.shape(EMBEDDING)[0],
        "final_logit_softcapping": key("final_logit_softcapping", None) or None,
        "rope_parameters": {
            "full_attention": rope,
            "sliding_attention": _plain_rope(key("rope.freq_base_swa", 1e4)),
        },
    }


def _phi3(key: Metadata, tensors: Tensors) -> Config:
    trained = key("rope.scaling.original_context_length", key("context_length"))
    window = key("attention.sliding_window", 0) or None
    config = _decoder("phi3", key, original_max_position_embeddings=trained, sliding_window=window)
    rope = config["rope_parameters"]
    rope["partial_rotary_factor"] = key("rope.dimension_count", config["head_dim"]) / config["head_dim"]
    if all(f"rope_factors_{name}.weight" in tensors for name in ("short", "long")):
        rope |= {
            f"{x}_factor": tensors.settings(f"rope_factors_{x}.weight").tolist() for x in ("short", "long")
        }
        rope |= {"rope_type": "longrope", "attention_factor": key("rope.scaling.attn_factor", 1.0)}
        rope |= {"original_max_position_embeddings": trained}
    return config


def _gpt_oss(key: Metadata, _: Tensors) -> Config:
    config = _decoder(
        "gpt_oss",
        key,
        **_windows(key, 2),
        intermediate_size=key("expert_feed_forward_length"),
        num_local_experts=key("expert_count"),
        num_experts_per_tok=key("expert_used_count"),
    )
    if config["rope_parameters"]["rope_type"] == "yarn":  # its first files predate that key
        config["rope_parameters"].setdefault("truncate", False)
    return config


def _by_transformers(key: Metadata, tensors: Tensors) -> Config:
    from transformers.integrations.gguf import get_gguf_config

    key.setdefault("tokenizer.ggml.tokens", [])  # it takes the vocabulary's size from there
    config = get_gguf_config(key, tensors.names)
    if recurrent := key("attention.recurrent_layers", None):
        kinds = ["linear_attention" if each else "full_attention" for each in recurrent]
        config["layer_types"] = kinds[: config["num_hidden_layers"]]
    return config


ARCHITECTURES = {  # by the file's `general.architecture`
    "llama": Architecture(_llama, pairs_neighbours=True),
    "granite": Architecture(_granite, pairs_neighbours=True),
    "smollm3": Architecture(_smollm3, pairs_neighbours=True),
    "qwen2": Architecture(lambda key, _: _decoder("qwen2", key)),
    "qwen3": Architecture(lambda key, _: _decoder("qwen3", key)),
    "qwen2moe": Architecture(_qwen2_experts),
    "qwen3moe": Architecture(lambda key, _: _qwen_experts("qwen3_moe", key, norm_topk_prob=True)),
    "qwen35": Architecture(_by_transformers, norms_plus_one=True),
    "qwen35moe": Architecture(_by_transformers, norms_plus_one=True),
    "gemma": Architecture(lambda key, _: _decoder("gemma", key), norms_plus_one=True),
    "gemma2": Architecture(_gemma2, norms_plus_one=True),
    "gemma3": Architecture(_gemma3, norms_plus_one=True),
    "gemma4": Architecture(_gemma4),
    "phi3": Architecture(_phi3),
    "olmo2": Architecture(lambda key, _: _decoder("olmo2", key)),
    "gpt-oss": Architecture(_gpt_oss),
    "lfm2": Architecture(_by_transformers),
}


def config_of(architecture: Architecture, settings: Metadata, tensors: Tensors) -> Any:
    import transformers

    if EMBEDDING not in tensors:
        raise QplanError(
            f"{settings.place}: it has no weights, such as {EMBEDDING}; give the model's own file"
        )
    if settings("block_count") > len(tensors.names):
        raise QplanError(f"{settings.place}: it has fewer tensors than blocks; {AGAIN}")
    config = architecture.config(settings, tensors) | {
        "vocab_size": tensors.shape(EMBEDDING)[0],
        "tie_word_embeddings": HEAD not in tensors,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    }
    settings.check_all_read()
    return transformers.AutoConfig.for_model(**config)
