"""Opens saved weights: a whole module, or a state dict for `--model-class`, in one file or in shards."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from qplan.data.shards import weight_map
from qplan.errors import QplanError, first_line
from qplan.passes.load import script, state
from qplan.passes.load.formats import AGAIN, Format, recognise
from qplan.passes.load.prepare import prepare, unwrap
from qplan.passes.load.unpickle import unpickle


def load_checkpoint(
    path: Path, kind: Format, place: str, model_class: str | None, trust: bool
) -> tuple[torch.nn.Module, tuple[str, ...]]:
    """The module, ready to run, and notes."""
    index = path if kind == "shards" else _index_of(path)
    if index or kind == "safetensors":  # these hold weights alone, so they need not be read to say so
        model_class = _need_class(model_class, path, place)
    classes = script.own_classes(model_class) if model_class else {}
    content = _read_shards(index, trust) if index else _read(path, kind, place, classes, trust)

    found = dict(state.leaves(content))
    if modules := _models_among(found):
        key, notes = state.usual(modules, place)
        module, prepared = prepare(found[key], place, saved=True)
        return module, (*notes, *prepared)
    if not any(isinstance(item, torch.Tensor) for name, item in found.items() if name):
        keys = f" (of {', '.join(map(str, content))[:200]})" if isinstance(content, dict) else ""
        raise QplanError(
            f"{place}: it holds a {type(content).__name__}{keys} that is neither a module nor a state dict;"
            " save the model with torch.save(model.state_dict(), ...)"
        )
    model_class = _need_class(model_class, path, place)
    module = unwrap(
        script.build(model_class)
    ).float()  # first, or a half-precision module would round the weights
    notes = state.load_state(module, content, place, model_class)
    module, prepared = prepare(module, place, saved=False)
    return module, (*notes, *prepared)


def weights_in(folder: Path, place: str) -> Path:
    """The one checkpoint of a folder."""
    shards = {name for index in folder.glob("*.index.json") for name in weight_map(index).values()}
    for patterns in (["*.index.json", "*.safetensors"], ["*.pt", "*.pth", "*.bin", "*.ckpt"]):
        found = (file for pattern in patterns for file in folder.glob(pattern))
        files = sorted(file for file in found if file.name not in shards and file.stem != "adapter_model")
        if len(files) == 1:
            return files[0]
        if files:
            names = ", ".join(file.name for file in files)[:200]
            raise QplanError(f"{place}: the folder has several checkpoints ({names}); give one of them")
    raise QplanError(
        f"{place}: --model-class needs a file of weights, and the folder has none; check the path"
    )


def _models_among(found: dict[str, Any]) -> list[str]:
    """The modules that may be the model. A checkpoint's loss function is one too, and may have weights."""
    loose = (name.partition(".")[0] for name, item in found.items() if isinstance(item, torch.Tensor))
    has_state_dict = any(map(state.is_usual, loose))
    return [
        name
        for name, item in found.items()
        if isinstance(item, torch.nn.Module)
        and (state.is_usual(name) or (not has_state_dict and next(item.parameters(), None) is not None))
    ]


def _need_class(model_class: str | None, path: Path, place: str) -> str:
    if model_class:
        return model_class
    beside = f", or give its folder, {path.parent}" if path.with_name("config.json").is_file() else ""
    raise QplanError(
        f"{place}: it is a state dict, which has weights but no architecture;"
        f" add --model-class FILE.py:CALLABLE to build the module that it belongs to{beside}"
    )


def _index_of(path: Path) -> Path | None:
    indexes = sorted(path.parent.glob("*.index.json"))
    return next((index for index in indexes if path.name in weight_map(index).values()), None)


def _read_shards(index: Path, trust: bool) -> dict[str, Any]:
    files = weight_map(index)
    weights: dict[str, Any] = {}
    for name in sorted(set(files.values())):
        if Path(name).name != name or not (shard := index.parent / name).is_file():
            raise QplanError(f"{index}: its shard {name[:100]!r} is not beside it; download every shard")
        weights |= dict(state.leaves(_read(shard, recognise(shard, str(shard)), str(shard), {}, trust)))
    if missing := files.keys() - weights.keys():
        raise QplanError(f"{index}: {files[min(missing)]} lacks `{min(missing)}`; {AGAIN}")
    return weights


def _read(path: Path, kind: Format, place: str, classes: dict[str, type], trust: bool) -> Any:
    if kind == "pickle":
        return unpickle(path, place, classes, trust)
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise QplanError(f"{place}: safetensors cannot read it ({first_line(error)}); {AGAIN}") from error
