"""Writes tiny decoders as GGUF files, laid out as llama.cpp's converter lays them out."""

import gguf
import numpy as np
import torch
import transformers
import zoo
from gguf import GGMLQuantizationType as Kind
from tokenizers import pre_tokenizers

VOCABULARY = 320
TEMPLATE = "{% for m in messages %}{{ bos_token }}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
_SHAPE = {
    **{"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2},
    **{"num_key_value_heads": 1, "max_position_embeddings": 128, "vocab_size": VOCABULARY},
    "pad_token_id": None,
}


def decoder(family="Llama", **settings):
    config = getattr(transformers, f"{family}Config")(**_SHAPE | settings)
    return zoo.randomised(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def logits_of(module, ids):
    with torch.no_grad():
        return module(torch.tensor([ids])).logits[0].numpy()


def byte_vocabulary():
    marks, merges = ["<s>", "</s>", "<|im_end|>", "<｜User｜>"], ["h e", "l l", "he ll", "1 2", "Ġ 1"]  # noqa: RUF001
    tokens = [
        *marks,
        *sorted(pre_tokenizers.ByteLevel.alphabet()),
        *(x.replace(" ", "") for x in merges),
        "oh",
    ]
    types = [gguf.TokenType.CONTROL] * len(marks) + [gguf.TokenType.NORMAL] * (len(tokens) - len(marks))
    unused = VOCABULARY - len(tokens)
    own = {
        **{"model": "gpt2", "pre": "smollm", "bos_token_id": 0, "eos_token_id": 1, "merges": merges},
        "tokens": tokens + [f"[PAD{index}]" for index in range(unused)],
        "token_type": [int(each) for each in types + [gguf.TokenType.UNUSED] * unused],
    }
    return {f"tokenizer.ggml.{key}": item for key, item in own.items()} | {
        "tokenizer.chat_template": TEMPLATE
    }


def tensors_of(module, architecture="llama"):
    config, found = module.config, {}
    (code,) = (code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(code, config.num_hidden_layers)
    for path, weight in module.named_parameters():
        array = weight.detach().numpy()
        if ".experts." in path:
            parts = ["down"] if path.endswith("down_proj") else ["gate", "up"]
            for part, each in zip(parts, np.split(array, len(parts), 1), strict=True):
                found[f"blk.{path.split('.')[2]}.ffn_{part}_exps.weight"] = np.ascontiguousarray(each)
            continue
        if architecture in ("llama", "granite") and ("q_proj" in path or "k_proj" in path):
            half = config.hidden_size // config.num_attention_heads // 2
            array = array.reshape(-1, 2, half, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
        offset = architecture.startswith("gemma") and path.endswith("norm.weight")
        found[names.get_name(path, (".weight", ".bias"))] = array + offset
    return found


def write(path, module, kinds=Kind.F32, architecture="llama", own=None, metadata=None, tensors=None):
    """`kinds` is each matrix's type, or gives it by name. `own` has the architecture's further keys.

    None in `own`, `metadata` or `tensors` leaves that entry out.
    """
    config, writer = module.config, gguf.GGUFWriter(path, architecture)
    own = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": config.rope_parameters.get("rope_theta"),
    } | (own or {})
    entries = (
        {f"{architecture}.{key}": item for key, item in own.items()} | byte_vocabulary() | (metadata or {})
    )
    for key, item in entries.items():
        if item is not None:
            writer.add_key_value(key, item, gguf.GGUFValueType.get_type(item))
    for name, array in (tensors_of(module, architecture) | (tensors or {})).items():
        if array is not None:
            kind = Kind.F32 if array.ndim == 1 else kinds(name) if callable(kinds) else kinds
            writer.add_tensor(name, _encoded(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _encoded(array, kind):
    """The package writes only some types. Any other gets random blocks, whose scales are all small."""
    try:
        return gguf.quantize(array, kind)
    except NotImplementedError:
        shape = gguf.quant_shape_to_byte_shape(array.shape, kind)
        return np.random.default_rng(0).integers(0, 256, shape, np.uint8) & 0x9F
