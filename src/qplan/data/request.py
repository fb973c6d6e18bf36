"""What the user asks of a plan or a compile, beside the target and the search."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from qplan.data.inputs import Input

_HUB_NAME = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)?")
_FILE_NAME = re.compile(r".*\.(pt2?|pth|bin|ckpt|tar|py|safetensors|onnx|gguf|yaml|json)")


@dataclass(frozen=True)
class Source:
    """A model as the user describes it."""

    name: str
    inputs: tuple[Input, ...] = ()
    model_class: str | None = None
    trust: bool = False
    task: Literal["generate"] | None = None  # None: whatever the model says that it is
    module: Any = None  # the caller's own, in memory; `name` is then no file. `load` copies it
    adapter: str | None = None  # the folder or hub name of a LoRA adapter to merge
    text_only: bool = False  # whether it may leave out the parts that read images or sound

    @property
    def on_hub(self) -> bool:
        return self.module is None and _is_hub_name(self.name)

    @property
    def short_name(self) -> str:
        return short_name(self.name)


@dataclass(frozen=True)
class Options:
    """The defaults keep nothing outside the bundle."""

    samples: Path | None = None
    examples: Mapping[str, Any] = field(default_factory=dict)  # the caller's own inputs, as arrays
    preprocess: str | None = None
    labels: Path | None = None
    draft: Source | None = None
    mtp: bool = False  # whether the draft is the model's own multi-token prediction head
    lock: Path | None = None
    remeasure: bool = False
    build_cache: bool = False
    dump_dir: Path | None = None
    progress: Callable[[str], Any] = lambda _: None  # told of each step as it begins


def expanded(name: str | os.PathLike[str]) -> Path:
    """With `~` as a shell reads it. `Path.expanduser` would raise for a file called `~old.pt`."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def short_name(name: str) -> str:
    """A model's, without any folder of the build machine."""
    path = expanded(name)
    if path.name == "config.json":  # every model's has that name
        return path.absolute().parent.resolve().name
    if _is_hub_name(name):
        return name
    # A link to a file keeps its name: in Hugging Face's cache, the file's own is a hash.
    return path.resolve().name if path.is_dir() else path.name


def _is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and not _FILE_NAME.fullmatch(name) and not Path(name).exists()
