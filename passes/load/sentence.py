"""Reads a sentence-transformers model's list of modules, which make one vector of the transformer's many."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from torch import nn

from qplan.data.model_folder import MODULES
from qplan.errors import QplanError
from qplan.passes import pooling
from qplan.passes.lazy import dense
from qplan.passes.load.files import read_json, read_weights, weight_files
from qplan.passes.load.formats import AGAIN

VECTOR = "sentence_embedding"
_ALONE = f"to compile its transformer alone, give a copy of its folder without {MODULES}"
_OLD_MODES = {  # in the order in which their vectors are joined
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_WIRING = ("module_input_name", "module_output_name")
# By module, the settings that qplan follows or that change nothing. Any other that is set is refused.
_SETTINGS = {
    "Transformer": (
        *("max_seq_length", "do_lower_case", "transformer_task", "unpad_inputs"),
        *("modality_config", "module_output_name"),
    ),
    "Pooling": (
        *("embedding_dimension", "word_embedding_dimension", "pooling_mode", "include_prompt"),
        *(f"pooling_mode_{name}" for name in _OLD_MODES),
    ),
    "Dense": ("in_features", "out_features", "bias", "activation_function", "use_residual", *_WIRING),
    "Normalize": _WIRING,
    "LayerNorm": ("dimension",),
    "Dropout": ("dropout",),
}
_OUTPUTS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}


@dataclass(frozen=True)
class Sentence:
    folder: str  # the transformer's, inside the model's; most often empty
    steps: list[pooling.Step]  # none for a cross-encoder whose transformer has the head
    size: int | None  # the vector is cut to this many numbers
    longest: int | None  # in tokens
    lower_case: bool
    prefix: str  # the default prompt


def read_sentence(source: str, place: str, weights: bool) -> Sentence | None:
    """The modules that a sentence-transformers model lists, or None if it lists none."""
    if (listed := read_json(source, MODULES, list)) is None:
        return None
    try:
        (kind, folder), *rest = [_entry(each, place) for each in listed]
        if kind != "Transformer" or any(other == "Transformer" for other, _ in rest):
            raise QplanError(f"{place}: its {MODULES} must list one Transformer, and that first; {_ALONE}")
        first = _settings(source, folder, kind, place)
        _check_task(first, bool(rest), place)
        whole = read_json(source, "config_sentence_transformers.json") or {}
        prompts = whole.get("prompts") or {}
        steps, made = [], {"token_embeddings"}
        for kind, path in rest:
            settings = _settings(source, path, kind, place)
            if not settings.get("include_prompt", True) and any(prompts.values()):
                raise QplanError(
                    f"{place}: its pooling leaves out the prompt's tokens, which qplan does not do; {_ALONE}"
                )
            read = "token_embeddings" if kind == "Pooling" else settings.get("module_input_name", VECTOR)
            if read not in made:
                raise QplanError(
                    f"{place}: its {kind} reads `{read}`, which no earlier module makes; {AGAIN}"
                )
            made.add(written := VECTOR if kind == "Pooling" else settings.get("module_output_name") or read)
            steps.append((_step(kind, settings, place), read, written))
            if weights and steps[-1][0].state_dict():
                _fill(steps[-1][0], source, path, place)
        default = whole.get("default_prompt_name")
        size, longest = (x and int(x) for x in (whole.get("truncate_dim"), first.get("max_seq_length")))
        prefix = str(prompts[default] or "") if default else ""
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise QplanError(
            f"{place}: its modules' files are not as sentence-transformers writes them ({error!r}); {AGAIN}"
        ) from error
    return Sentence(folder, steps, size, longest, bool(first.get("do_lower_case")), prefix)


def encoder_class(config: Any) -> Any:
    """The class without a head or decoder, which sentence-transformers takes whatever the config names."""
    import transformers

    has_decoder = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    if has_decoder and type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        return transformers.MODEL_FOR_TEXT_ENCODING_MAPPING[type(config)]
    return transformers.AutoModel


def _entry(entry: Mapping[str, Any], place: str) -> tuple[str, str]:
    """A module's kind and folder."""
    name, path = entry["type"], PurePosixPath(entry["path"])
    kind = name.rpartition(".")[2]
    if not name.startswith("sentence_transformers.") or kind not in _SETTINGS:
        raise QplanError(
            f"{place}: it has the module {name}, and qplan knows {', '.join(_SETTINGS)}; {_ALONE}"
        )
    if path.is_absolute() or ".." in path.parts:
        raise QplanError(f"{place}: its {kind} lies outside its folder, at {path}; correct {MODULES}")
    return kind, "/".join(path.parts)


def _settings(source: str, folder: str, kind: str, place: str) -> dict[str, Any]:
    name = str(PurePosixPath(folder, "sentence_bert_config.json" if kind == "Transformer" else "config.json"))
    settings = read_json(source, name)
    if settings is None and kind in ("Pooling", "Dense", "LayerNorm"):
        raise QplanError(f"{place}: it lacks {name}; download its subfolders too")
    if unknown := sorted(
        key for key, item in (settings or {}).items() if item and key not in _SETTINGS[kind]
    ):
        raise QplanError(f"{place}: {name} sets `{unknown[0]}`, which qplan does not follow; {_ALONE}")
    return settings or {}


def _check_task(settings: Mapping[str, Any], has_steps: bool, place: str) -> None:
    task = settings.get("transformer_task", "feature-extraction")
    usual = {"text": {"method": "forward", "method_output_name": _OUTPUTS.get(task)}}
    if task not in _OUTPUTS or (has_steps and task != "feature-extraction"):
        raise QplanError(f"{place}: its modules follow the task {task}, which qplan does not pool; {_ALONE}")
    if (settings.get("modality_config") or usual) != usual:
        raise QplanError(f"{place}: by its modality_config it reads more than plain text; {_ALONE}")


def _step(kind: str, settings: Mapping[str, Any], place: str) -> nn.Module:
    if kind == "Pooling":
        old = [mode for name, mode in _OLD_MODES.items() if settings.get(f"pooling_mode_{name}")]
        modes = settings.get("pooling_mode") or old or "mean"
        return pooling.Pooling([modes] if isinstance(modes, str) else modes)
    if kind == "Dense":
        name = settings.get("activation_function", "torch.nn.Tanh")
        activation = getattr(nn, name.rpartition(".")[2], None) if name.startswith("torch.nn.") else None
        if activation is not nn.Identity and getattr(activation, "__module__", "") != nn.Tanh.__module__:
            raise QplanError(
                f"{place}: its Dense ends in {name}, which is no activation of torch.nn; {_ALONE}"
            )
        assert activation is not None
        sizes = settings["in_features"], settings["out_features"]
        return pooling.Dense(
            *sizes, settings.get("bias", True), activation(), bool(settings.get("use_residual"))
        )
    if kind == "LayerNorm":
        return nn.Sequential(OrderedDict(norm=nn.LayerNorm(settings["dimension"])))
    return pooling.Normalize() if kind == "Normalize" else nn.Identity()


def _fill(step: nn.Module, source: str, folder: str, place: str) -> None:
    files = weight_files(source, [f"{folder}/{name}" for name in ("model.safetensors", "pytorch_model.bin")])
    try:
        step.load_state_dict({name: dense(weight) for name, weight in read_weights(files).items()})
    except RuntimeError as error:
        cause = " ".join(str(error).split("\n", 1)[-1].split())[:200]
        raise QplanError(
            f"{place}: the weights in {folder} do not fit its config ({cause}); {AGAIN}"
        ) from error
