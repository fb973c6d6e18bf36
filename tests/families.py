"""The configs of tiny transformers decoders, by name, and what each family brings that is new."""

from typing import NamedTuple

VOCABULARY, POSITIONS, WINDOW, SWITCH = 301, 640, 8, 48


class Family(NamedTuple):
    config: str  # its class, without `Config`
    features: str  # as docs/models.md words them
    settings: dict


def _family(config, features, **settings):
    shape = {
        "hidden_size": 32,
        "intermediate_size": 72,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": POSITIONS,
    }
    return Family(config, features, {k: v for k, v in (shape | settings).items() if v is not ...})


def _gpt(config, features, **settings):
    return Family(
        config, features, {"n_embd": 36, "n_head": 3, "n_layer": 2, "n_positions": POSITIONS} | settings
    )


_ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_UNGROUPED = {"num_key_value_heads": ...}
_ONE_BLOCK = {"num_hidden_layers": 1}  # quicker to trace
_EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 24}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 32,
}

# Each runs on every back end, and split across them.
ON_ENGINES = {
    # A head size that no vector width divides.
    "gpt2": _gpt("GPT2", "learned positions"),
    "llama3": _family(
        "Llama",
        "grouped heads, scaled rope, tied weights",
        tie_word_embeddings=True,
        rope_parameters={
            "rope_type": "llama3",
            "rope_theta": 1e4,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    ),
    "qwen2": _family(
        "Qwen2", "biased projections, a window on some layers", use_sliding_window=True, **_ALTERNATING
    ),
    "qwen3": _family(
        "Qwen3",
        "normalised queries and keys, YaRN",
        head_dim=16,
        rope_parameters={
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 4.0,
            "original_max_position_embeddings": 160,
        },
    ),
    # More heads to a KV head than one tile has rows.
    "mistral": _family(
        "Mistral",
        "a sliding window",
        hidden_size=48,
        num_attention_heads=10,
        head_dim=16,
        sliding_window=WINDOW,
    ),
    "gemma2": _family(
        "Gemma2",
        "alternating windows, soft caps",
        hidden_size=40,
        num_attention_heads=4,
        head_dim=8,
        attn_logit_softcapping=2.0,
        query_pre_attn_scalar=4,
        **_ALTERNATING,
    ),
    "gemma3": _family(
        "Gemma3Text", "a rope for each kind of layer", head_dim=16, query_pre_attn_scalar=8, **_ALTERNATING
    ),
    "phi": _family("Phi", "attention beside the MLP, partial rope"),
    "phi3": _family(
        "Phi3",
        "joined projections; longrope, up to its switch",
        sliding_window=WINDOW,
        original_max_position_embeddings=SWITCH,
        rope_parameters={"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8},
    ),
    "neox": _family("GPTNeoX", "interleaved projections, partial rope", hidden_size=64, **_UNGROUPED),
    "opt": _family(
        "OPT", "offset positions, a narrow embedding", ffn_dim=72, word_embed_proj_dim=24, **_UNGROUPED
    ),
    "granite": _family(
        "Granite",
        "multipliers",
        embedding_multiplier=3.0,
        residual_multiplier=0.5,
        attention_multiplier=0.2,
        logits_scaling=4.0,
    ),
    "mixtral": _family(
        "Mixtral", "a mixture of experts", num_local_experts=4, sliding_window=WINDOW, **_EXPERTS
    ),
    "lfm2": _family(
        "Lfm2",
        "convolution state",
        layer_types=["conv", "full_attention", "conv"],
        num_hidden_layers=3,
        conv_bias=True,
    ),
    # Heads that are no power of two have slopes of two kinds.
    "bloom": Family("Bloom", "ALiBi", {"hidden_size": 36, "n_layer": 2, "n_head": 3}),
}

# Each has recurrent state, and runs with a layer of it on every back end.
RECURRENT = {
    "qwen3_5": _family(
        "Qwen3_5Text",
        "gated delta nets, gated attention, multimodal rope",
        rope_parameters={
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.5,
            "mrope_section": [3, 3, 2],
            "mrope_interleaved": True,
        },
        **_DELTA_NET,
    ),
    "nemotron_h": _family(
        "NemotronH",
        "Mamba-2 in groups, blocks of one part",
        hybrid_override_pattern="MM*-M",
        num_hidden_layers=...,
        head_dim=16,
        mamba_num_heads=6,
        mamba_head_dim=10,
        ssm_state_size=7,
        n_groups=2,
        chunk_size=16,
    ),
    "mamba": Family(
        "Mamba", "Mamba, and no attention", {"hidden_size": 16, "num_hidden_layers": 3, "state_size": 4}
    ),
}

# Each runs split across the back ends, with an attention on each.
SPLIT = {
    # The last two blocks attend to the keys and values of the first two.
    "gemma4": _family(
        "Gemma4Text",
        "keys and values shared between layers, per-layer embeddings, two head sizes",
        num_hidden_layers=4,
        layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=WINDOW,
        head_dim=16,
        global_head_dim=32,
        num_kv_shared_layers=2,
        hidden_size_per_layer_input=8,
        vocab_size_per_layer_input=VOCABULARY,
    ),
    "gpt_oss": _family(
        "GptOss",
        "attention sinks, biased experts",
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=4,
        head_dim=16,
        sliding_window=WINDOW,
        rope_parameters={"rope_type": "default", "rope_theta": 1e4},
        **_EXPERTS,
    ),
}

# Each runs on ONNX Runtime, which is the quickest to build for.
ON_ONE_ENGINE = {
    "cohere2": _family("Cohere2", "interleaved rope, on some layers", **_ALTERNATING),
    "deepseek3": _family(
        "DeepseekV3",
        "latent attention, grouped routing, shared experts",
        num_key_value_heads=2,
        kv_lora_rank=8,
        q_lora_rank=8,
        qk_rope_head_dim=4,
        qk_nope_head_dim=8,
        v_head_dim=8,
        n_routed_experts=8,
        n_group=2,
        topk_group=1,
        moe_intermediate_size=8,
        first_k_dense_replace=0,
        **_ONE_BLOCK,
        **_EXPERTS,
    ),
    "gpt_neo": _family(
        "GPTNeo",
        "attention of its own, alternating windows",
        attention_types=[[["global", "local"], 1]],
        window_size=WINDOW,
        **_UNGROUPED,
    ),
    "granite4": _family(
        "GraniteMoeHybrid",
        "Mamba-2, attention without positions, shared and routed experts",
        layer_types=["linear_attention", "full_attention"],
        position_embedding_type="nope",
        num_local_experts=4,
        shared_intermediate_size=24,
        mamba_n_heads=4,
        mamba_d_head=16,
        mamba_d_state=8,
        mamba_chunk_size=16,
        **_EXPERTS,
    ),
    # Its tied weights are large enough for a file of their own.
    "llama": _family(
        "Llama",
        "plain rope",
        hidden_size=96,
        num_attention_heads=6,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    ),
    "llama_dynamic": _family(
        "Llama",
        "dynamic rope, up to its switch",
        max_position_embeddings=SWITCH,
        rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0},
        **_ONE_BLOCK,
    ),
    "llama4": _family(
        "Llama4Text",
        "attention in chunks, layers without rope",
        no_rope_layers=[1, 0],
        head_dim=16,
        attention_chunk_size=2 * WINDOW,
        floor_scale=16,
        moe_layers=[1],
        num_local_experts=4,
        intermediate_size_mlp=24,
    ),
    "mpt": Family(
        "Mpt", "ALiBi from a table", {"d_model": 32, "n_heads": 4, "n_layers": 1, "max_seq_len": POSITIONS}
    ),
    "qwen3_moe": _family(
        "Qwen3Moe",
        "normalised queries and keys, renormalised routing",
        head_dim=16,
        num_experts=8,
        moe_intermediate_size=8,
        norm_topk_prob=True,
        **_ONE_BLOCK,
        **_EXPERTS,
    ),
}

# `features` is the part of the refusal that names the module and the cause.
REFUSED = {
    "falcon_alibi": _family(
        "Falcon",
        "computes with its attention mask, as if to add a bias to it",
        alibi=True,
        intermediate_size=...,
        **_UNGROUPED,
    ),
    "rwkv": Family(
        "Rwkv", "blocks.0.attention loops over its tokens", {"hidden_size": 16, "num_hidden_layers": 2}
    ),
}

FAMILIES = ON_ENGINES | RECURRENT | SPLIT | ON_ONE_ENGINE | REFUSED
