"""What the user asks of a plan or a compile, beside the target and the search."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from qplan.data.inputs import Input


@dataclass(frozen=True)
class Source:
    """A model as the user describes it."""

    name: str
    inputs: tuple[Input, ...] = ()
    model_class: str | None = None
    trust: bool = False
    task: Literal["generate"] | None = None  # None: whatever the model says that it is
    module: Any = None  # the caller's own, in memory; `name` is then no file. `load` copies it


@dataclass(frozen=True)
class Options:
    """The defaults keep nothing outside the bundle."""

    samples: Path | None = None
    preprocess: str | None = None
    labels: Path | None = None
    draft: Source | None = None
    lock: Path | None = None
    remeasure: bool = False
    build_cache: bool = False
    dump_dir: Path | None = None
    progress: Callable[[str], Any] = lambda _: None  # told of each step as it begins
