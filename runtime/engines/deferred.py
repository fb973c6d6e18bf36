"""A stage that is loaded when it first runs, so that a request which does not need it pays nothing for it."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..format.manifest import StageEntry
from .base import Arrays, Chunk, Engine


class DeferredEngine(Engine):
    """For a stage that holds no sequence, such as a vision tower's."""

    def __init__(self, stage: StageEntry, load: Callable[[], Engine]) -> None:
        super().__init__(stage, 0, 0)
        self.loaded = functools.cache(load)

    def step(self, inputs: Mapping[str, np.ndarray], chunks: Sequence[Chunk] = ()) -> Arrays:
        return self.loaded().step(inputs, chunks)

    def free(self, slot: int) -> None:
        """There is nothing to free, and so no reason to load it."""

    def _run(self, inputs: Arrays, chunks: Sequence[Chunk]) -> Arrays:
        raise NotImplementedError("the loaded engine runs its passes")
