"""What the runtime knows of an engine without loading it, so also of a stage that is on another host."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..format.manifest import StageEntry
from .base import Engine

Opener = Callable[[StageEntry, Path, int, int], Engine]


@dataclass(frozen=True)
class EngineSpec:
    """The `SPEC` of the module in this package that has the back end's name."""

    module: str  # the library that runs its stages, whose release can change their results
    cpu: str  # its `runs_on` for a CPU
    # The class that opens a stage, from its entry, file, slots and context. Only this imports the library.
    engine_for: Callable[[StageEntry], Opener]
    nvidia: str | None = None  # a regular expression for each `runs_on` that is such a GPU, without :INDEX
    groups: Mapping[str, str] = field(default_factory=dict)  # by `runs_on`, a Unix group that it also needs
    needs_adjacent_slots: bool = False  # it reads the weights once for each run of neighbouring slots
    # Why this machine would run other code for the stage than its device does, if it would.
    twin_cause: Callable[[StageEntry], str | None] = lambda stage: None
