"""Finds and reads the files of a Hugging Face model, in a folder or on the hub."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qplan.data.model_folder import CHECKPOINTS
from qplan.data.shards import weight_map
from qplan.errors import QplanError, first_line
from qplan.passes.lazy import as_stored
from qplan.passes.load.formats import AGAIN, recognise
from qplan.passes.load.lazy_checkpoint import lazy_state_dict


def find_file(source: str, name: str) -> str | None:
    """The file in the folder `source`, or downloaded from the hub by that name, if there is one."""
    if Path(source).is_dir():
        return str(path) if (path := Path(source, name)).is_file() else None
    from transformers.utils import cached_file

    return cached_file(source, name, _raise_exceptions_for_missing_entries=False)


def read_json(source: str, name: str, kind: type = dict, cure: str = AGAIN) -> Any:
    """The content of one of the model's files, or None if there is no such file."""
    if (file := find_file(source, name)) is None:
        return None
    try:
        content = json.loads(Path(file).read_bytes())
    except (ValueError, RecursionError) as error:
        raise QplanError(f"{file}: it is not valid JSON ({error}); {cure}") from error
    if not isinstance(content, kind):
        raise QplanError(f"{file}: it is not a JSON {'object' if kind is dict else 'list'}; {cure}")
    return content


def weight_files(source: str, forms: Sequence[str] = CHECKPOINTS) -> list[str]:
    """The files of the first of `forms` that the model has, which is the one that transformers reads.

    Saving over a folder can leave an earlier checkpoint in it, so two that differ are refused.
    """
    paths = (Path(file) for name in forms if (file := find_file(source, name)))
    if (first := next(paths, None)) is None:
        return []
    files = _files_of(first, source)
    for other in paths if Path(source).is_dir() else ():
        if _is_rival(other, first, files, source):
            raise QplanError(
                f"{first.parent}: it holds two checkpoints with different weights, {first.name} and"
                f" {other.name}; delete the one that is stale"
            )
    return files


def read_weights(files: Sequence[str]) -> dict[str, Tensor]:
    """The checkpoint's weights. Matrices in safetensors files stay there, as lazy weights."""
    from transformers.modeling_utils import load_state_dict

    state = lazy_state_dict([file for file in files if file.endswith(".safetensors")])
    for file in (file for file in files if not file.endswith(".safetensors")):
        try:
            state |= load_state_dict(file, weights_only=True)
        except Exception as error:
            recognise(Path(file), file)
            raise QplanError(f"{file}: it is no plain state dict ({first_line(error)}); {AGAIN}") from error
    return state


def _files_of(path: Path, source: str) -> list[str]:
    if path.suffix != ".json":
        return [str(path)]
    if not (names := sorted(set(weight_map(path).values()))):
        raise QplanError(f"{path}: it is not a JSON index of weights; {AGAIN}")
    files = []
    for name in names:
        if not (file := find_file(source, name)):
            raise QplanError(f"{path}: its shard {name[:100]!r} is not beside it; download every shard")
        files.append(file)
    return files


def _is_rival(other: Path, first: Path, files: list[str], source: str) -> bool:
    """Whether it is another checkpoint. Many folders hold one in two formats, or an index with no shards."""
    if (
        ".bin" in other.suffixes
        and ".bin" not in first.suffixes
        and other.stat().st_mtime < first.stat().st_mtime
    ):
        return False  # converted, or trained on since
    try:
        theirs = read_weights(_files_of(other, source))
    except QplanError:
        return False
    ours = read_weights(files)
    shared = [name for name, weight in ours.items() if name in theirs and weight.is_floating_point()]
    return not shared or not all(_agree(as_stored(ours[name]), as_stored(theirs[name])) for name in shared)


def _agree(one: Tensor, other: Tensor) -> bool:
    """Whether two copies hold the same weights, of which one may be in a shorter type."""
    shorter = min(one.dtype, other.dtype, key=lambda dtype: dtype.itemsize)
    return torch.equal(one.to(shorter), other.to(shorter))
