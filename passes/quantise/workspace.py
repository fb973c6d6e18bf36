"""Where the quantiser puts each finished matrix, so that its memory does not grow with the model's depth."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from torch.fx import Node

from qplan.data.spill import Spill
from qplan.data.weights import CODES, Narrow, compact, from_compact


class Workspace:
    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder  # for temporary files; by default, the system's
        self.spill = Spill(folder)
        self.rounded: dict[Node, Narrow] = {}

    def add(self, found: Mapping[Node, Narrow]) -> None:
        self.rounded |= found

    def spilled(self, narrow: Narrow) -> Narrow:
        """The same matrix, with its codes on disk. fp16 values are made from the model's own on demand."""
        if narrow.precision not in CODES:
            return narrow
        load = self.spill.put(compact(narrow.codes, narrow.precision))
        return dataclasses.replace(narrow, values=from_compact(load, narrow.shape, narrow.precision))
