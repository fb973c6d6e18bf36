"""What the compiler asks of a model's task, in the order in which it asks."""

import zipfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from qplan.data.inputs import Input
from qplan.data.profile import Profile
from qplan.data.request import Options
from qplan.data.target import Target, Workload
from qplan.errors import QplanError
from qplan.passes import costs
from qplan.passes.eager import Arrays
from qplan.passes.inputs import images, samples
from qplan.passes.inputs.samples import Samples
from qplan.passes.layers import LayerNodes
from qplan.passes.model import Model
from qplan.passes.program import Program
from qplan.runtime.format.manifest import Manifest
from qplan.runtime.format.phases import DECODE, PHASES, TaskName


@dataclass(frozen=True)
class Traceable:
    """A model as one function with no state, which `trace` turns into a `Program`."""

    module: Any
    inputs: tuple[Input, ...]
    output_names: tuple[str, ...] | None = None  # None: as the module returns them
    wrapper_prefix: str = ""  # what wrapping has put ahead of the model's own module paths
    max_context: int = 0
    encoder_input: Input | None = None


@dataclass(frozen=True)
class Usage:
    """How to try a bundle, for its README and the docstring of its run.py."""

    commands: Sequence[str]  # the arguments of run.py
    python: str  # statements that use `model`
    remark: str = ""


@dataclass(frozen=True)
class Task(Model, ABC):
    """A model with what it is used for: its phases, its pre- and post-processing, and inputs to test it on.

    Only loading chooses a task, and only its own file knows which it is. Planning, emitting, verifying and
    running are written for phases, so a task that is made of the known ones needs no change in those.
    """

    name: ClassVar[TaskName]  # in the manifest, where it chooses the runner's pre- and post-processing
    random_origin: ClassVar[str] = "random inputs"  # what a report calls `random_samples`

    @property
    def phases(self) -> tuple[str, ...]:
        return PHASES[self.name]

    @property
    def generates(self) -> bool:
        """Whether it is stepped through a cache, a token at a time."""
        return DECODE in self.phases

    @property
    def tower(self) -> "Task | None":
        """The network that reads its images, which is traced by itself."""
        return None

    @property
    def encoder_passes(self) -> int:
        """How often its encoder or tower runs in the planned request."""
        return 1

    # Tracing and planning

    def fit(self, target: Target) -> tuple[Self, Target]:
        """The task and the target, with the workload's sizes and the model's own limits made to agree."""
        return self, target

    @abstractmethod
    def traceable(self, max_context: int) -> AbstractContextManager[Traceable]:
        """Presents the model for tracing, and leaves its settings as they were."""

    def with_preprocessing(self, program: Program, options: Options) -> Self:
        """The task with the preprocessing that its bundle will do, or a note on why it can do none."""
        images.refuse(self.place, options)
        return self

    def profile(self, program: Program, layers: tuple[LayerNodes, ...], target: Target) -> Profile:
        """What each layer costs in each phase."""
        return costs.profile_on(program, layers, target)

    @abstractmethod
    def request(self, program: Program, workload: Workload) -> dict[str, Any]:
        """The request that predictions are for, under the keys of the summary's `workload`."""

    # Emitting

    @abstractmethod
    def describe(self, contents: Manifest, program: Program, workload: Workload, folder: Path) -> Manifest:
        """Adds the settings of the runner's pre- and post-processing, and writes the files that they name."""

    @abstractmethod
    def requirements(self, contents: Manifest) -> set[str]:
        """What that processing needs from pip."""

    @abstractmethod
    def usage(self, contents: Manifest) -> Usage: ...

    # Samples, for quantisation. A case holds the arrays that `eager` takes.

    def samples(self, program: Program, file: Path | None, seed: int) -> Samples:
        """Cases from the user's file, or else from built-in text, or else random ones."""
        if (cases := self.read_samples(program, file)) is None:
            return samples.at_random(self.random_samples(program, seed), self.random_origin)
        dealt = samples.deal(cases, file, self.place)
        return replace(dealt, calibration=self.calibration_set(program, dealt.calibration))

    def read_samples(self, program: Program, file: Path | None) -> list[Arrays] | None:
        """The cases in a folder, an .npz or a text file. With no file, those of built-in text, or None."""
        if file is not None and file.is_dir():
            return self.samples_in_folder(program, file)
        if file is not None and zipfile.is_zipfile(file):
            return self.samples_in_arrays(program, samples.read_arrays(file), f"{file}")
        cases = self.samples_in_text(program, samples.read_text(file), f"{file or self.place}")
        if cases is None and file is not None:
            wanted = ", ".join(spec.name for spec in program.request_inputs) or "input_ids"
            raise QplanError(
                f"{file}: it is text, and the model has no tokenizer for it; give an .npz that holds"
                f" {wanted}, with a leading axis of samples"
            )
        return cases

    def samples_in_folder(self, program: Program, folder: Path) -> list[Arrays]:
        raise QplanError(f"{folder}: a folder of samples is read as images; add --preprocess, or give a file")

    @abstractmethod
    def samples_in_arrays(self, program: Program, arrays: Arrays, place: str) -> list[Arrays]:
        """The cases along the arrays' first axis, checked. `place` begins an error."""

    @abstractmethod
    def samples_in_text(self, program: Program, text: str, place: str) -> list[Arrays] | None:
        """Passages of the text as cases, or None for a model with no tokenizer."""

    @abstractmethod
    def random_samples(self, program: Program, seed: int) -> list[Arrays]:
        """`samples.MOST_PROBES` cases to measure sensitivity on, and then some for the quality report."""

    @abstractmethod
    def calibration_set(self, program: Program, cases: Sequence[Arrays]) -> list[Arrays]:
        """The cases as calibration takes them, which holds an activation of them all at once."""

    # Verification, which makes up inputs of its own for `forward`, `prefill` and `decode`.

    def encoder_cases(self, program: Program) -> list[Arrays]:
        """Inputs for the phase `encode`, each to be followed by tokens. One empty case if it has none."""
        return [{}]

    def given(self, program: Program, options: Options) -> list[Arrays]:
        """The cases of `--samples`, where no weight depends on them, so that even one is enough."""
        if options.samples is None:
            return []
        if not (cases := self.read_samples(program, options.samples)):
            raise QplanError(f"{options.samples}: it gives the model no whole input; give --samples more")
        return samples.distinct(cases)

    @abstractmethod
    def real_cases(self, program: Program, options: Options, gathered: Samples | None) -> list[Arrays]:
        """The inputs that are not made up. `gathered` are the samples of a quantised compile."""
