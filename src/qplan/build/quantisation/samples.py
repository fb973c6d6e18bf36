"""Samples by their former names."""

from pathlib import Path
from typing import Any

from qplan.passes.inputs.samples import Samples
from qplan.passes.program import Program


def gather(task: Any, program: Program, file: Path | None, seed: int) -> Samples:
    return task.samples(program, file, seed)
