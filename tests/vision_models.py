"""Tiny random vision-language models, saved as they are published, and transformers' answers for them."""

import functools
import io
from typing import NamedTuple

import numpy as np
import torch
import transformers as hf
import zoo
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from qplan.runtime.inputs.pictures import made_up

_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "vocab_size": 288,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_PATCHES = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "patch_size": 4}
_PATCHES |= {"out_hidden_size": 32, "num_position_embeddings": 25}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
IMAGE = 4  # the id of the first of a family's own special tokens


def _tokenizer(names, **roles):
    """Of bytes, with one merge, so that an image's own line ends can join the text's."""
    special = ["<s>", "</s>", "<pad>", "<turn>", *names]
    vocabulary = {x: i for i, x in enumerate([*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"])}
    backend = Tokenizer(models.BPE(vocabulary, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        extra_special_tokens=roles,
    )


def _template(image, opening="{{ bos_token }}"):
    parts = "{% for p in m.content %}{{ p.text if p.type == 'text' else '" + image + "' }}{% endfor %}"
    return (
        opening + "{% for m in messages %}<turn>{{ m.role }}\n"
        "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}</s>{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
    )


def _smolvlm():
    tower = _TOWER | {"image_size": 16, "patch_size": 4}
    text = _TEXT | {"model_type": "llama"}
    config = hf.Idefics3Config(text_config=text, vision_config=tower, image_token_id=IMAGE, pad_token_id=2)
    cells = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    names = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *cells]
    images = hf.Idefics3ImageProcessorPil(size={"longest_edge": 48}, max_image_size={"longest_edge": 16})
    return config, hf.Idefics3Processor(images, _tokenizer(names), 4, chat_template=_template("<image>"))


def _gemma3():
    text = _TEXT | {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
    config = hf.Gemma3Config(
        text_config=text,
        vision_config=_TOWER | {"image_size": 32, "patch_size": 4, "vision_use_head": False},
        mm_tokens_per_image=16,
        image_token_index=IMAGE,
        boi_token_index=IMAGE + 1,
        eoi_token_index=IMAGE + 2,
    )
    roles = {"image_token": "<soft>", "boi_token": "<image>", "eoi_token": "</image>"}
    images = hf.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    images.do_convert_rgb = False
    return config, hf.Gemma3Processor(images, _tokenizer(roles.values(), **roles), _template("<image>"), 16)


def _llava():
    config = hf.LlavaConfig(
        text_config=hf.LlamaConfig(**_TEXT),
        vision_config=hf.CLIPVisionConfig(**_TOWER, image_size=12, patch_size=4),
        image_token_index=IMAGE,
        image_seq_length=9,
    )
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 12}, crop_size={"height": 12, "width": 12})
    settings = {
        "patch_size": 4,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
    }
    template = _template("<image>\n", opening="")
    return config, hf.LlavaProcessor(images, _tokenizer(["<image>"]), chat_template=template, **settings)


def _qwen(kind, processor, text, tower):
    names = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    ids = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    config = kind(text_config=_TEXT | text, vision_config=tower, **{x: IMAGE + i for i, x in enumerate(ids)})
    size = {"shortest_edge": 16 * 16, "longest_edge": 96 * 96}
    images = hf.Qwen2VLImageProcessorPil(size=size, patch_size=4)
    # Its part for video needs torchvision.
    parts = classmethod(lambda _: ["image_processor", "tokenizer"])
    template = _template("<|vision_start|><|image_pad|><|vision_end|>")
    whole = type(processor.__name__, (processor,), {"get_attributes": parts})
    return config, whole(images, _tokenizer(names), chat_template=template)


def _qwen3_vl():
    text = {"rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]}, "num_hidden_layers": 3}
    return _qwen(hf.Qwen3VLConfig, hf.Qwen3VLProcessor, text, _PATCHES | {"deepstack_visual_indexes": [0, 1]})


def _qwen3_5():
    text = {
        "rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5},
        "layer_types": ["linear_attention", "full_attention"],
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 2},
        **{"linear_key_head_dim": 8, "linear_value_head_dim": 8},
    }
    return _qwen(hf.Qwen3_5Config, hf.Qwen3VLProcessor, text, _PATCHES)


def _qwen2_vl():
    text = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
    tower = {"depth": 2, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 4}
    return _qwen(hf.Qwen2VLConfig, hf.Qwen2VLProcessor, text, tower)


def _qwen2_5_vl():
    text = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
    tower = {key: size for key, size in _PATCHES.items() if key != "num_position_embeddings"}
    tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
    return _qwen(hf.Qwen2_5_VLConfig, hf.Qwen2_5_VLProcessor, text, tower)


FAMILIES = {
    "smolvlm": _smolvlm,
    "gemma3": _gemma3,
    "qwen3_vl": _qwen3_vl,
    "qwen3_5": _qwen3_5,
    "qwen2_vl": _qwen2_vl,
    "qwen2_5_vl": _qwen2_5_vl,
    "llava": _llava,
}


@functools.cache
def built(family):
    """The model and its processor."""
    config, processor = FAMILIES[family]()
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    return zoo.randomised(model), processor


def saved(family, folder):
    for part in built(family):
        part.save_pretrained(folder)
    return folder


def picture(height, width, seed=0):
    """The bytes of a PNG file."""
    made_up(height, width, seed).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def chat(*parts):
    """One turn of the user. A part is text, or the bytes of an image's file."""
    content = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts
    ]
    return [{"role": "user", "content": content}]


class Answer(NamedTuple):
    prompt: list[int]
    ids: list[int]
    logits: np.ndarray


def answer(family, messages, count, **settings):
    """transformers' own, by its processor and greedy `generate`. The `settings` are the processor's."""
    model, processor = built(family)
    spelt = [
        {**each, "content": [*map(_opened, each["content"])]} if isinstance(each["content"], list) else each
        for each in messages
    ]
    given = processor.apply_chat_template(
        spelt,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=settings,
    )
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": []}
    done = model.generate(**given, max_new_tokens=count, pad_token_id=2, **options)
    prompt = given["input_ids"][0].tolist()
    return Answer(prompt, done.sequences[0, len(prompt) :].tolist(), np.concatenate(done.logits))


def _opened(part):
    return {**part, "image": Image.open(io.BytesIO(part["image"]))} if "image" in part else part
