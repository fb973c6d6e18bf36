"""Reads a LoRA adapter's folder, and what it changes in the model's class and config."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qplan.data.model_folder import ADAPTER_CONFIG
from qplan.data.request import Source, expanded, short_name
from qplan.errors import QplanError, first_line
from qplan.passes.lazy import dense
from qplan.passes.load.files import find_file, read_json, read_weights, weight_files
from qplan.passes.load.formats import AGAIN
from qplan.passes.quiet import quiet

MERGE_IT = "merge it with peft's merge_and_unload, save the result, and give that folder"
_FORMS = ("adapter_model.safetensors", "adapter_model.bin")
_CLASSES = {  # by task_type. One for generation keeps the class of its base
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_UNMERGED = {
    "layer_replication": "repeats layers",
    "megatron_config": "imports a module that its config names",
    "alora_invocation_tokens": "applies only after certain tokens",
    "arrow_config": "routes each token among several adapters",
}
_TABLE = r"(.*\.)?(embed_tokens|wte|word_embeddings|embed_in|embed_out|lm_head|shared)"
_CLASSIFIER = r"(.*\.)?(classifier(\.out_proj|\.\d+)?|score)"


@dataclass(frozen=True)
class Adapter:
    place: str  # as the user named it
    source: str  # for `find_file`
    folder: Path  # on this machine
    settings: Mapping[str, Any]
    shapes: Mapping[str, tuple[int, ...]]  # of its weights, by the name that each has in the base model

    @property
    def note(self) -> str:
        return f"the LoRA adapter of {short_name(self.place)} is merged into the weights"

    def model_class(self) -> Any:
        """The class that it was trained in, if it says."""
        import transformers

        saved = self.settings.get("auto_mapping")
        own = saved.get("base_model_class") if isinstance(saved, dict) else None
        kind = getattr(transformers, _CLASSES.get(str(self.settings.get("task_type")), str(own)), None)
        return kind if hasattr(kind, "from_config") or hasattr(kind, "_from_config") else None

    def resize(self, config: Any) -> None:
        """Gives the config the tokens or classes that training added, whose tables it saved whole."""
        if tokens := self._rows(_TABLE):
            config.get_text_config().vocab_size = tokens
        if (classes := self._rows(_CLASSIFIER)) and classes != config.num_labels:
            config.num_labels = classes

    @property
    def unties(self) -> bool:
        """Whether it changes the token table or the head, which then no longer share their weights."""
        return any(re.match(rf"{_TABLE}\.(lora_|weight)", name) for name in self.shapes)

    def _rows(self, module: str) -> int | None:
        found = (shape[0] for name, shape in self.shapes.items() if re.fullmatch(rf"{module}\.weight", name))
        return next(found, None)


def adapters_of(source: Source, folder: str | None) -> list[Adapter]:
    """The adapter in the model's `folder` or hub repository, and then that of --adapter."""
    found = [_read(source.name, folder)] if folder and find_file(folder, ADAPTER_CONFIG) else []
    if folder and not found and (stray := [name for name in _FORMS if Path(folder, name).is_file()]):
        raise QplanError(
            f"{source.name}: it holds an adapter, {stray[0]}, but no {ADAPTER_CONFIG};"
            " restore that file, or move the adapter away to compile the base model"
        )
    if source.adapter is not None:
        given = _read(source.adapter, _located(source.adapter))
        found += [] if found and found[0].folder.samefile(given.folder) else [given]
    return found


def _located(name: str) -> str:
    path = expanded(name)
    if path.is_file() and path.name in (ADAPTER_CONFIG, *_FORMS):
        return str(path.parent)
    if path.is_dir():
        return str(path)
    if not Source(name).on_hub:
        raise QplanError(f"{name}: no such folder; give --adapter the one that holds {ADAPTER_CONFIG}")
    return name


def _read(place: str, source: str) -> Adapter:
    try:
        with quiet():
            settings = read_json(source, ADAPTER_CONFIG)
            files = weight_files(source, _FORMS) if settings is not None else []
            weights = read_weights(files)
    except OSError as error:
        raise QplanError(
            f"{place}: it is no folder, and loading it from the Hugging Face hub failed"
            f" ({first_line(error)}); check the path or the name"
        ) from error
    if settings is None:
        raise QplanError(
            f"{place}: it has no {ADAPTER_CONFIG}; give a folder that peft's save_pretrained wrote"
        )
    if (kind := settings.get("peft_type")) != "LORA":
        raise QplanError(
            f"{place}: its adapter is of the type {kind}, and qplan merges only LoRA; {MERGE_IT}"
        )
    if key := next((key for key in _UNMERGED if settings.get(key)), None):
        raise QplanError(
            f"{place}: its adapter {_UNMERGED[key]} (`{key}`), so it is not merged;"
            " give a plain LoRA or DoRA one"
        )
    if not weights:
        raise QplanError(f"{place}: it has {ADAPTER_CONFIG}, and no weights in {_FORMS[0]}; {AGAIN}")
    if broken := next((name for name, weight in weights.items() if not dense(weight).isfinite().all()), None):
        raise QplanError(
            f"{place}: {broken} holds NaN or infinity; give an earlier checkpoint of its training"
        )
    shapes = {
        name.removeprefix("base_model.model.").replace(".base_layer.", "."): tuple(weight.shape)
        for name, weight in weights.items()
    }
    return Adapter(place, source, Path(files[0]).parent, settings, shapes)
