"""Opens a Hugging Face folder or hub name as a whole: checkpoint, adapters, modules and processors."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qplan.data.model_folder import ADAPTER_CONFIG, CHECKPOINTS, MODULES, base_of, has_checkpoint
from qplan.data.request import Source, expanded
from qplan.errors import QplanError, first_line, raise_if_exhausted
from qplan.passes.load import (
    accounting,
    generation_config,
    processors,
    text_heads,
    timm_models,
    towers,
    vision_language,
)
from qplan.passes.load.adapter import Adapter, adapters_of
from qplan.passes.load.description import describe, describe_sentence
from qplan.passes.load.files import find_file, read_json
from qplan.passes.load.formats import recognise
from qplan.passes.load.merge import with_adapter
from qplan.passes.load.pretrained import with_weights, without_weights
from qplan.passes.load.quantised_folder import QuantisedFolder
from qplan.passes.load.sentence import Sentence, read_sentence, transformer_class
from qplan.passes.quiet import quiet
from qplan.passes.tasks import CausalLM, Forward, Task

_MOST_CONFIG_BYTES = 16 << 20  # a classifier's labels can take a few megabytes


@dataclasses.dataclass(frozen=True)
class _Parts:
    """Where a model's files are. Each place is a folder, or a name on the hub."""

    checkpoint: str
    config: str  # the checkpoint's place, or a file
    adapters: Sequence[Adapter]
    sentence: Sentence | None

    def place_of(self, *names: str) -> str:
        """Where these files are. Training saves beside an adapter what it changed, such as the tokenizer."""
        return _latest(self.adapters, names, self.checkpoint)


def is_config(path: Path) -> bool:
    """Whether the file is a `config.json` of transformers or timm, whatever its name."""
    try:
        content = json.loads(path.read_bytes()) if path.stat().st_size <= _MOST_CONFIG_BYTES else None
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(content, dict) and ("model_type" in content or "pretrained_cfg" in content)


def load_pretrained(source: Source, text_length: int, weights: bool, free_bytes: float) -> Task:
    name, path = source.name, expanded(source.name)
    folder = path.parent if path.is_file() else path
    try:
        with quiet():
            parts = _find_parts(source, weights)
            module, notes, found = _build(parts, source, weights, free_bytes)
            model = _described(module, parts, source, text_length, weights)
            if found and isinstance(model, CausalLM):
                model = vision_language.with_tower(model, found, checked=weights)
    except QplanError:
        raise
    except Exception as error:
        raise_if_exhausted(error, name)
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
    return dataclasses.replace(model, notes=(*notes, *model.notes))


def _find_parts(source: Source, weights: bool) -> _Parts:
    name, path = source.name, expanded(source.name)
    if path.is_file() and path.name != "config.json":  # only that name speaks for the files beside it
        _check_folder(path, name, weights)
        return _Parts(str(path.parent), str(path), adapters_of(source, None), None)
    place = str(path.parent if path.is_file() else path) if path.exists() else name
    adapters = adapters_of(source, place)
    if find_file(place, ADAPTER_CONFIG) and not _has_checkpoint(place):
        place = _base(adapters[0])
    sentence = read_sentence(_latest(adapters, [MODULES], place), name, weights)
    if sentence and sentence.folder:
        if not Path(place).is_dir():
            raise QplanError(f"{name}: its transformer is in a subfolder; download it, and give the folder")
        place = str(Path(place, sentence.folder))
    if Path(place).is_dir():
        _check_folder(Path(place), name, weights)
    return _Parts(place, place, adapters, sentence)


def _latest(adapters: Sequence[Adapter], names: Sequence[str], default: str) -> str:
    holders = (each.source for each in reversed(adapters) if any(find_file(each.source, x) for x in names))
    return next(holders, default)


def _has_checkpoint(place: str) -> bool:
    if Path(place).is_dir():
        return has_checkpoint(Path(place))
    return bool(find_file(place, "config.json")) and any(find_file(place, name) for name in CHECKPOINTS)


def _base(adapter: Adapter) -> str:
    """The place of the model that a PEFT folder names."""
    cure = f"give that model's folder, with --adapter {adapter.place}"
    if not (name := base_of(adapter.folder)):
        raise QplanError(f"{adapter.place}: it is an adapter, and names no base model; {cure}")
    if not (local := expanded(name).is_dir()) and adapter.settings.get("revision") not in (None, "main"):
        raise QplanError(f"{adapter.place}: it is an adapter for one revision of {name}; {cure}")
    place = str(expanded(name)) if local else name
    try:
        found = find_file(place, "config.json") and not find_file(place, ADAPTER_CONFIG)
    except (OSError, ValueError):
        found = False
    if not found:
        raise QplanError(
            f"{adapter.place}: it is an adapter for {name}, which is no plain model here or on the hub;"
            f" {cure}"
        )
    return place


def _check_folder(path: Path, place: str, weights: bool) -> None:
    """Raises unless the folder, or the config that stands alone, has what is needed."""
    if path.is_dir() and not _weight_files(path) and (files := sorted(path.glob("*.gguf"))):
        raise QplanError(f"{place}: it is a folder of GGUF files; give one of them, such as {files[0]}")
    if path.is_dir() and not (path / "config.json").is_file():
        raise QplanError(
            f"{place}: the folder has no config.json; give a folder written by save_pretrained,"
            " or a model file"
        )
    if weights and not (path.is_dir() and _weight_files(path)):
        raise QplanError(
            f"{place}: it is a config with no weights; `qplan plan` needs no more,"
            " but to compile give the folder that save_pretrained wrote"
        )


def _weight_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")])


def _build(
    parts: _Parts, source: Source, weights: bool, free_bytes: float
) -> tuple[Any, tuple[str, ...], vision_language.Processors | None]:
    """The transformers module, with its adapters merged; notes; and the processors of its images."""
    name, trust, pooled = source.name, source.trust, bool(parts.sentence and parts.sentence.steps)
    config = _config(parts, name, trust)
    quantised = QuantisedFolder.taken_from(config, name)
    stored = "float32" if quantised else str(config.dtype or "float32").removeprefix("torch.")
    own, notes = _own_class(config, trust)
    trained = [kind for adapter in parts.adapters if (kind := adapter.model_class())]
    other = (
        transformer_class(config, parts.sentence)
        if parts.sentence and pooled
        else trained[-1]
        if trained
        else None
    )
    kind = other or own or _model_class(config)
    is_decoder = hasattr(kind, "can_generate") and kind.can_generate() and not config.is_encoder_decoder
    found = None
    if is_decoder and not source.text_only and towers.found_in(config, kind):
        found = vision_language.read_processors(
            config, kind, parts.place_of(*processors.IMAGE_FILES), name, trust
        )
    needs_settings = weights or config.is_encoder_decoder  # a decoder's plan does not
    generation = (
        generation_config.saved_config(parts.place_of(generation_config.FILE)) if needs_settings else None
    )
    if weights:
        unpack = quantised.read if quantised else None
        module, report = with_weights(kind, config, parts.checkpoint, name, trust, free_bytes, unpack)
        report = quantised.without_idle(report) if quantised else report
        accounting.check_unused(module, report, name, source.text_only, other is not None)
        if parts.adapters:
            accounting.mark_unfilled(module, report)
            for adapter in parts.adapters:
                module = with_adapter(module, adapter, free_bytes)
            report = accounting.still_unfilled(module, report)
        accounting.check_filled(module, report, name, ("pooler.",) if pooled else ())
    else:
        if any(adapter.unties for adapter in parts.adapters):
            config.tie_word_embeddings = False
        if parts.adapters:  # a merged matrix needs all 32 bits
            config.dtype = None
        module = without_weights(kind, config, trust)
        if quantised:
            quantised.mark(module, adapted=bool(parts.adapters))
    if needs_settings and module.can_generate():
        module.generation_config = generation or _generation_from_config(parts)
    notes += *(quantised.notes if quantised else ()), *(adapter.note for adapter in parts.adapters)
    notes += () if stored == "float32" else (f"weights stored as {stored} are read as fp32",)
    return module.eval(), notes, found


def _config(parts: _Parts, place: str, trust: bool) -> Any:
    import transformers

    timm_models.check_installed(read_json(*_config_file(parts)), place)
    config = transformers.AutoConfig.from_pretrained(parts.config, trust_remote_code=trust)
    # A config may name a kernel for a GPU, or one on the hub, whose code would be fetched and run.
    config._attn_implementation = config._experts_implementation = None
    for adapter in parts.adapters:
        adapter.resize(config)
    return config


def _config_file(parts: _Parts) -> tuple[str, str]:
    return parts.checkpoint, "config.json" if parts.config == parts.checkpoint else Path(parts.config).name


def _generation_from_config(parts: _Parts) -> Any:
    from transformers import GenerationConfig

    place, name = _config_file(parts)
    return GenerationConfig.from_pretrained(place, config_file_name=name, _from_model_config=True)


def _described(module: Any, parts: _Parts, source: Source, text_length: int, weights: bool) -> Task:
    name, trust, pictures = source.name, source.trust, parts.place_of(*processors.IMAGE_FILES)
    task: Task
    if parts.sentence and parts.sentence.steps:
        task = describe_sentence(module, parts.sentence, name, text_length)
    else:
        task = describe(module, name, text_length, pictures)
    match task, module.main_input_name:
        case CausalLM() as decoder, _ if weights:
            return processors.with_decoder_tokenizer(
                decoder, parts.place_of(*processors.TOKENIZER_FILES), trust
            )
        case Forward() as encoder, "input_ids":
            sentence = parts.sentence or Sentence()
            if weights:
                words = parts.place_of(*processors.TOKENIZER_FILES)
                encoder = processors.with_encoder_tokenizer(encoder, words, trust, sentence)
            return text_heads.with_head(encoder, module, sentence, bool(source.inputs))
        case Forward() as encoder, "pixel_values":
            read = functools.partial(processors.image_processor, module.config, pictures, trust)
            return dataclasses.replace(encoder, read_image_processor=read)
    return task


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
    if timm_models.is_timm(config):
        return timm_models.model_class(config)
    if config.is_encoder_decoder and type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        return transformers.AutoModelForSpeechSeq2Seq
    if config.is_encoder_decoder and type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForSeq2SeqLM
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(
        config, "auto_map", ()
    )
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return transformers.AutoModelForCausalLM if causal and not masked else transformers.AutoModel
