"""Opens a Hugging Face folder or hub name, and reads from it what the model takes."""

import dataclasses
import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from qplan.data.inputs import Axis, Input
from qplan.data.request import expanded
from qplan.errors import QplanError, first_line
from qplan.passes.decoder.experts import has_experts
from qplan.passes.decoder.rope import rope_switch
from qplan.passes.load import encoder_decoder
from qplan.passes.load.formats import recognise
from qplan.passes.load.generation_config import read_settings
from qplan.passes.load.pretrained import find_file, with_weights, without_weights
from qplan.passes.model import Decoder, Model
from qplan.passes.quiet import quiet

_MOST_SEQUENCES = 32  # in one call of a text encoder, unless --input says otherwise
_MOST_CONFIG_BYTES = 16 << 20  # a classifier's labels can take a few megabytes
_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len")
_OPTIONAL_TEXT_INPUTS = {"attention_mask": 1, "token_type_ids": 0}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")


def is_config(path: Path) -> bool:
    """Whether the file is a transformers `config.json`, whatever its name."""
    try:
        content = json.loads(path.read_bytes()) if path.stat().st_size <= _MOST_CONFIG_BYTES else None
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(content, dict) and "model_type" in content


def load_pretrained(name: str, text_length: int, weights: bool, trust: bool) -> Model:
    import transformers

    path = expanded(name)
    folder = path.parent if path.is_file() else path
    if path.exists():
        _check_folder(path, name, weights)
    source = str(folder) if folder.is_dir() else name
    try:
        with quiet():
            config = transformers.AutoConfig.from_pretrained(
                str(path) if path.is_file() else source, trust_remote_code=trust
            )
            stored = str(config.dtype or "float32").removeprefix("torch.")
            if getattr(config, "quantization_config", None):
                raise QplanError(f"{name}: its weights are already quantised; give the original checkpoint")
            # A config may name a kernel for a GPU, or one on the hub, whose code would be fetched and run.
            config._attn_implementation = config._experts_implementation = None
            kind, notes = _own_class(config, trust)
            kind = kind or _model_class(config)
            if weights:
                module, unused = with_weights(kind, config, source, name, trust)
                notes += unused
            else:
                module = without_weights(kind, config, trust)
            model = describe(module.eval(), name, text_length, source)
            if model.decoder and weights:
                decoder = _with_tokenizer(model.decoder, source, trust)
                model = dataclasses.replace(model, decoder=decoder)
                if not decoder.tokenizer_json and any(find_file(source, name) for name in _TOKENIZER_FILES):
                    notes += ("its tokenizer runs only inside transformers, so the bundle takes token ids",)
            elif module.main_input_name == "input_ids":
                model = dataclasses.replace(
                    model, read_tokenizer=lambda: _tokenizer_json(source, name, trust)
                )
            elif module.main_input_name == "pixel_values":
                model = dataclasses.replace(
                    model, read_image_processor=lambda: _image_processor(source, trust)
                )
    except QplanError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise QplanError(
                f"{name}: it brings its own code; add --trust if you trust whoever made it"
            ) from error
        if "CONVERSION" in str(error):  # its message points to a report that is not shown
            raise QplanError(
                f"{name}: its weights cannot be joined into the model's, as when an expert's is missing or of"
                " another size; save or download it again"
            ) from error
        if folder.is_dir():
            for file in _weight_files(folder) if weights else ():
                recognise(file, str(file))  # a clone without Git LFS is the usual cause
            raise QplanError(
                f"{name}: transformers cannot load it: {first_line(error)}; save or download it again"
            ) from error
        raise QplanError(
            f"{name}: it is no file or folder, and loading it from the Hugging Face hub failed"
            f" ({first_line(error)}); check the path or the name"
        ) from error
    notes += () if stored == "float32" else (f"weights stored as {stored} are read as fp32",)
    return dataclasses.replace(model, notes=(*notes, *model.notes))


def _check_folder(path: Path, place: str, weights: bool) -> None:
    """`path` is a folder, or a config. Only a `config.json` speaks for the weights beside it."""
    config = path if path.is_file() else path / "config.json"
    if not config.is_file():
        raise QplanError(
            f"{place}: the folder has no config.json; give a folder written by save_pretrained,"
            " or a model file"
        )
    if weights and not (config.name == "config.json" and _weight_files(config.parent)):
        raise QplanError(
            f"{place}: it is a config with no weights; `qplan plan` needs no more,"
            " but to compile give the folder that save_pretrained wrote"
        )


def _weight_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")])


def describe(module: Any, place: str, text_length: int, source: str | None = None) -> Model:
    config, prefix = module.config, f"{module.base_model_prefix}."
    if config.is_encoder_decoder:
        return encoder_decoder.describe(module, place, source)
    lengths = (getattr(config.get_text_config(), key, None) for key in _LENGTH_KEYS)
    positions = next(filter(None, lengths), None)
    if not module.can_generate():
        inputs = _default_inputs(module, source, min(text_length, positions or text_length), positions)
        return Model(place, module, lambda given: module(**given), inputs, scope_prefix=prefix)

    def logits(given: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return module(input_ids=given["ids"], use_cache=False).logits

    # Other implementations drop what they cannot do, such as a soft cap.
    config._attn_implementation = "eager"
    settings = module.generation_config
    eos = settings.eos_token_id
    eos_ids = () if eos is None else (eos,) if isinstance(eos, int) else tuple(eos)
    generation, notes = read_settings(settings)
    if (switch := rope_switch(module)) and switch[0] <= (positions or switch[0]):
        positions = switch[0]
        notes.append(switch[1])
    if has_experts(module):
        notes.append(
            "its layers are costed by their active experts, but the engines compute every expert"
            " for every token, and the prediction is for that"
        )
    decoder = Decoder(module.get_input_embeddings().num_embeddings, positions, eos_ids, generation=generation)
    return Model(place, module, logits, decoder=decoder, scope_prefix=prefix, notes=tuple(notes))


def _own_class(config: Any, trust: bool) -> tuple[Any, tuple[str, ...]]:
    """What loads the class that the model brings, or a note that it is passed over.

    transformers may have a class of the same name, and verification would not tell them apart.
    """
    import transformers

    for auto, reference in (getattr(config, "auto_map", None) or {}).items():
        if auto.startswith("AutoModel") and reference.rpartition(".")[2] in (config.architectures or ()):
            if trust:
                return getattr(transformers, auto), ()
            return None, (
                f"its own code, {reference}, is not run, and transformers' class stands in;"
                " add --trust if they differ and you trust whoever made it",
            )
    return None, ()


def _model_class(config: Any) -> Any:
    import transformers

    for architecture in config.architectures or ():
        if hasattr(transformers, architecture):
            return getattr(transformers, architecture)
    if config.is_encoder_decoder and type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        return transformers.AutoModelForSpeechSeq2Seq
    if config.is_encoder_decoder and type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForSeq2SeqLM
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(
        config, "auto_map", ()
    )
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return transformers.AutoModelForCausalLM if causal and not masked else transformers.AutoModel


def _default_inputs(module: Any, source: str | None, length: int, positions: int | None) -> tuple[Input, ...]:
    if module.main_input_name == "input_ids" and positions:
        # Some models number their positions from just after the padding id.
        embeddings = getattr(module.base_model, "embeddings", None)
        longest = positions - (getattr(embeddings, "padding_idx", -1) + 1)
        sizes = (Axis("batch", 1, _MOST_SEQUENCES, 1), Axis("length", 1, longest, min(length, longest)))
        taken = inspect.signature(module.forward).parameters
        optional = [
            Input(name, "int64", sizes, fill) for name, fill in _OPTIONAL_TEXT_INPUTS.items() if name in taken
        ]
        return Input("input_ids", "int64", sizes), *optional
    if module.main_input_name == "pixel_values" and (size := _image_size(module.config, source)):
        return (Input("pixel_values", "float32", (1, getattr(module.config, "num_channels", 3), *size)),)
    return ()


def _image_size(config: Any, source: str | None) -> tuple[int, int] | None:
    size = getattr(config, "image_size", None)
    if size is None and source and (file := find_file(source, "preprocessor_config.json")):
        processor = json.loads(Path(file).read_text(encoding="utf-8"))
        size = processor.get("crop_size") or processor.get("size")
    if isinstance(size, Mapping):
        size = (size["height"], size["width"]) if "height" in size else size.get("shortest_edge")
    return (size, size) if isinstance(size, int) else (size[0], size[1]) if size else None


def _image_processor(source: str, trust: bool) -> Any:
    import transformers

    with quiet():
        if not any(find_file(source, name) for name in ("preprocessor_config.json", "processor_config.json")):
            return None
        return transformers.AutoImageProcessor.from_pretrained(source, backend="pil", trust_remote_code=trust)


def _with_tokenizer(decoder: Decoder, source: str, trust: bool) -> Decoder:
    import transformers

    if not any(find_file(source, name) for name in _TOKENIZER_FILES):
        return decoder
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=trust)
    if not hasattr(tokenizer, "backend_tokenizer"):
        return decoder
    template = tokenizer.chat_template
    return dataclasses.replace(
        decoder,
        tokenizer_json=tokenizer.backend_tokenizer.to_str(),
        chat_template=template.get("default") if isinstance(template, dict) else template,
        special_tokens={
            key: text for key, text in tokenizer.special_tokens_map.items() if isinstance(text, str)
        },
    )


def _tokenizer_json(source: str, place: str, trust: bool) -> str | None:
    try:
        with quiet():
            return _with_tokenizer(Decoder(0, None), source, trust).tokenizer_json
    except Exception as error:
        raise QplanError(
            f"{place}: its tokenizer cannot be loaded ({first_line(error)});"
            " give --samples an .npz of token ids"
        ) from error
