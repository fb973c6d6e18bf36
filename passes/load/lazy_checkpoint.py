"""Opens a Hugging Face model's safetensors files as a state dict of lazy weights."""

import functools
from collections.abc import Container
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from qplan.errors import QplanError, first_line
from qplan.passes.lazy import LazyWeight
from qplan.passes.load.formats import recognise


def lazy_state_dict(files: list[str], without: Container[str] = ()) -> dict[str, Tensor]:
    """A state dict whose matrices stay in their files. Vectors and integers are small, and are read."""
    state: dict[str, Tensor] = {}
    for name in files:
        path = Path(name).absolute()
        stamp = stamp_of(path)
        with opened(path) as file:
            for key in (key for key in file.keys() if key not in without):  # noqa: SIM118 (it is no dict)
                tensor = file.get_tensor(key)
                if tensor.ndim > 1 and tensor.is_floating_point() and tensor.itemsize in (2, 4):
                    state[key] = LazyWeight(tensor.shape, functools.partial(_mapped, path, stamp, key))
                else:
                    state[key] = tensor.clone()
    return state


def _mapped(path: Path, stamp: object, key: str) -> Tensor:
    """Mapped afresh each time, so that its pages leave this process when the tensor is dropped."""
    check_unchanged(path, stamp)
    with safe_open(path, "pt") as file:
        return file.get_tensor(key)


def opened(path: Path) -> safe_open:
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        recognise(path, str(path))  # it has better words for an empty file, or a Git LFS pointer
        raise QplanError(f"{path}: it is damaged ({first_line(error)}); save or download it again") from error


def check_unchanged(path: Path, stamp: object) -> None:
    if stamp_of(path) != stamp:
        raise QplanError(f"{path}: it changed while it was being compiled; compile again once it is written")


def stamp_of(path: Path) -> object:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
