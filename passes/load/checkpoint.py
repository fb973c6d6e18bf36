"""Opens what `torch.save` wrote: a whole module, or a state dict for `--model-class`."""

import argparse
import contextlib
import inspect
import pickle
import re
import sys
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from qplan.errors import QplanError, first_line
from qplan.passes.load import script
from qplan.passes.quiet import quiet

_ZIP_MAGIC, _PICKLE_MAGIC = b"PK\x03\x04", b"\x80"
_STATE_KEYS = ("state_dict", "model_state_dict", "model", "net")
_TORCH_CLASSES = [
    *(
        item
        for _, item in inspect.getmembers(torch.nn.modules, inspect.isclass)
        if issubclass(item, torch.nn.Module)
    ),
    torch.nn.modules.linear.NonDynamicallyQuantizableLinear,
    # Modules often hold their activation as a function.
    *(getattr(torch.nn.functional, name) for name in ("relu", "gelu", "silu", "elu", "leaky_relu", "mish")),
]
# What training scripts save beside the weights.
_RECORDS = [
    argparse.Namespace,
    np.dtype,
    np.float64(0).__reduce__()[0],
    *(type(np.dtype(code)) for code in "fdil"),
]


def load_checkpoint(path: Path, place: str, model_class: str | None, trust: bool) -> torch.nn.Module:
    _refuse_other_files(path, place)
    content = _unpickle(path, place, script.module_classes(model_class) if model_class else [], trust)
    if isinstance(content, Mapping):
        content = next(
            (content[key] for key in _STATE_KEYS if isinstance(content.get(key), Mapping | torch.nn.Module)),
            content,
        )
    if isinstance(content, torch.nn.Module):
        return content
    if not isinstance(content, Mapping) or not all(
        isinstance(item, torch.Tensor) for item in content.values()
    ):
        keys = f" (of {', '.join(map(str, content))[:200]})" if isinstance(content, Mapping) else ""
        raise QplanError(
            f"{place}: it holds a {type(content).__name__}{keys} that is neither a module nor a state dict;"
            " save the model with torch.save(model.state_dict(), ...)"
        )
    if not model_class:
        raise QplanError(
            f"{place}: it is a state dict, which has weights but no architecture;"
            " add --model-class FILE.py:CALLABLE to build the module that it belongs to"
        )
    module = script.build(model_class)
    if content.keys() != module.state_dict().keys():  # DataParallel and torch.compile each add a prefix
        content = {re.sub(r"^(module\.|_orig_mod\.)+", "", str(key)): item for key, item in content.items()}
    try:
        module.load_state_dict(content)
    except RuntimeError as error:
        cause = " ".join(str(error).split("\n", 1)[-1].split())[:300]
        raise QplanError(
            f"{place}: it does not fit {model_class}: {cause} Name the class that it was saved from"
        ) from error
    return module


def _refuse_other_files(path: Path, place: str) -> None:
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as error:
        raise QplanError(f"{place}: it cannot be read: {error.strerror}; check its permissions") from error
    if not head:
        raise QplanError(f"{place}: the file is empty; save or download it again")
    if head.startswith(b"version https://git-lfs"):
        raise QplanError(f"{place}: it is a Git LFS pointer, not the model; run `git lfs pull`")
    if head.startswith(_ZIP_MAGIC):
        if not zipfile.is_zipfile(path):
            raise QplanError(f"{place}: it is an archive that was cut short; save or download it again")
        with zipfile.ZipFile(path) as archive:
            if any(entry.endswith("/constants.pkl") for entry in archive.namelist()):
                raise QplanError(
                    f"{place}: it is TorchScript, which qplan does not read; save it with torch.export.save"
                )
    elif path.suffix == ".py":
        raise QplanError(f"{place}: name what builds the model too, as in {place}:Net")
    elif not head.startswith(_PICKLE_MAGIC):
        raise QplanError(
            f"{place}: it was written by neither torch.save nor torch.export.save;"
            " give such a file, or for a Hugging Face model the folder that holds its config.json"
        )


def _unpickle(path: Path, place: str, own_classes: list[type], trust: bool) -> Any:
    # A class saved from a running script is recorded under __main__.
    allowed: list[Any] = [
        *_TORCH_CLASSES,
        *_RECORDS,
        *own_classes,
        *((item, f"__main__.{item.__name__}") for item in own_classes),
    ]
    try:
        with quiet(), torch.serialization.safe_globals(allowed):
            try:
                return torch.load(path, map_location="cpu", weights_only=True)
            except pickle.UnpicklingError:
                if not trust:
                    raise
                with _also_in_main(own_classes):
                    return torch.load(path, map_location="cpu", weights_only=False)
    except (ImportError, AttributeError) as error:
        raise QplanError(
            f"{place}: it needs code that cannot be imported ({first_line(error)});"
            " add --model-class FILE.py:CLASS with the file that defines it"
        ) from error
    except Exception as error:
        if needed := re.search(r"GLOBAL (\S+)", str(error)):
            raise QplanError(
                f"{place}: opening it would run {needed[1]}; if that is your model's class, add"
                " --model-class FILE.py:CLASS, or add --trust if you trust whoever made the file"
            ) from error
        cause = re.search(r"WeightsUnpickler error:\s*(.*)", str(error))
        raise QplanError(
            f"{place}: torch.load cannot read it ({cause[1] if cause else first_line(error)});"
            " save or download it again"
        ) from error


@contextlib.contextmanager
def _also_in_main(classes: list[type]) -> Iterator[None]:
    main = vars(sys.modules["__main__"])
    added = {item.__name__: item for item in classes if item.__name__ not in main}
    main.update(added)
    try:
        yield
    finally:
        for name in added:
            del main[name]
