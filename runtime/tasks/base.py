"""What every task offers the bundle that runs it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from ..engines.base import Arrays
from ..executor.base import Executor
from ..format.manifest import Manifest
from ..integrity.files import Files


class TaskRunner(ABC):
    """Turns requests into a model's inputs, and back. It loads no stage, so it refuses a bad one at once."""

    generates = False  # whether its requests are sequences, for a scheduler to run

    def __init__(self, manifest: Manifest, files: Files) -> None:
        self.manifest, self.files = manifest, files

    @abstractmethod
    def conform(self, given: Mapping[str, Any]) -> Arrays:
        """Checks the arrays that a caller gives to `infer`, and returns them in the model's types."""

    @abstractmethod
    def infer(self, executor: Executor, inputs: Arrays) -> Arrays:
        """The model's outputs for what `conform` returned."""

    @abstractmethod
    def run_known_input(self, executor: Executor, inputs: Arrays) -> Arrays:
        """Takes the input that was stored with PyTorch's answer through every phase."""
