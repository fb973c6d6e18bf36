"""Opens a GGUF file as the transformers module that computes the same, with its tokenizer."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qplan.data.request import Source
from qplan.errors import QplanError, first_line, raise_if_exhausted
from qplan.passes.load.adapter import adapters_of
from qplan.passes.load.description import describe
from qplan.passes.load.formats import AGAIN
from qplan.passes.load.gguf_file.architectures import ARCHITECTURES, Metadata, config_of
from qplan.passes.load.gguf_file.header import OTHER_FILE, read_header
from qplan.passes.load.gguf_file.tensors import Tensors
from qplan.passes.load.gguf_file.tokenizer import UnknownTokenizerError, Vocabulary, build_tokenizer
from qplan.passes.load.gguf_file.weights import fill
from qplan.passes.load.merge import with_adapter
from qplan.passes.load.pretrained import without_weights
from qplan.passes.quiet import quiet
from qplan.passes.tasks import CausalLM, Task

# The keys under `general.sampling`, by their names in a generation config.
_SAMPLING = {"temperature": "temp", "repetition_penalty": "penalty_repeat"} | {
    name: name for name in ("top_k", "top_p", "min_p")
}


def load_gguf(path: Path, source: Source, text_length: int, weights: bool, free_bytes: float) -> Task:
    """Without `weights` it reads only the header, and the model can only be planned."""
    place = source.name
    if source.model_class:
        raise QplanError(f"{place}: it is a GGUF file, which says what model it is; drop --model-class")
    header = read_header(path, place)
    architecture, vocabulary = _architecture(header.metadata, place), Vocabulary(header.metadata)
    tensors = Tensors(path, place, header.tensors, hollow=not weights)
    try:
        with quiet():
            module = _build(architecture, Metadata(header.metadata, architecture, place), tensors)
            module.generation_config = _generation_config(header.metadata, vocabulary)
            adapters = adapters_of(source, None)
            for adapter in adapters if weights else ():
                module = with_adapter(module, adapter, free_bytes)
            task = describe(module.eval(), place, text_length)
            assert isinstance(task, CausalLM)
            task = dataclasses.replace(task, notes=(*(each.note for each in adapters), *task.notes))
            return _with_tokenizer(task, vocabulary) if weights else task
    except QplanError:
        raise
    except Exception as error:  # a setting may be of any type, and of any size
        raise_if_exhausted(error, place)
        raise QplanError(f"{place}: its metadata describe no model ({first_line(error)}); {AGAIN}") from error


def _architecture(metadata: Mapping[str, Any], place: str) -> str:
    name, kind = str(metadata.get("general.architecture")), metadata.get("general.type", "model")
    if kind == "adapter":
        raise QplanError(
            f"{place}: it is an adapter; give the model, with --adapter and the adapter's PEFT folder"
        )
    if kind != "model" or name == "clip":
        raise QplanError(
            f"{place}: it is a model's image projector or importance matrix; give the model's own file"
        )
    if name not in ARCHITECTURES:
        raise QplanError(
            f"{place}: its architecture is {name[:100]!r}, and qplan reads GGUF files of"
            f" {', '.join(sorted(ARCHITECTURES))}; {OTHER_FILE}"
        )
    return name


def _build(architecture: str, settings: Metadata, tensors: Tensors) -> Any:
    import transformers

    config = config_of(ARCHITECTURES[architecture], settings, tensors)
    module = without_weights(transformers.AutoModelForCausalLM, config, False)
    fill(module, architecture, settings, tensors)
    return module


def _generation_config(metadata: Mapping[str, Any], vocabulary: Vocabulary) -> Any:
    from transformers import GenerationConfig

    config = GenerationConfig(eos_token_id=[*vocabulary.stop_ids] or None)
    for name, key in _SAMPLING.items():
        if (setting := metadata.get(f"general.sampling.{key}")) is not None:
            setattr(config, name, round(setting, 6))  # float32 has made 0.6 a little more
    return config


def _with_tokenizer(task: CausalLM, vocabulary: Vocabulary) -> CausalLM:
    try:
        tokenizer = build_tokenizer(vocabulary)
    except UnknownTokenizerError as error:
        note = (
            f"qplan has no rule for its tokenizer ({str(error)[:100]}), so the bundle takes token ids (--ids)"
        )
        return dataclasses.replace(task, notes=(*task.notes, note))
    return dataclasses.replace(
        task,
        tokenizer_json=tokenizer.to_str(),
        chat_template=vocabulary.chat_template,
        special_tokens=vocabulary.special_tokens,
    )
