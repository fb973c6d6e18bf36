"""`qplan.plan` and `qplan.compile`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Unpack

from qplan.api.arguments import arguments
from qplan.api.examples import Inputs
from qplan.api.options import CompileOptions, File, PlanOptions, check
from qplan.api.results import CompileResult, PlanResult
from qplan.data.request import expanded
from qplan.errors import QplanError, raise_if_exhausted

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.nn import Module


def plan(
    model: File | Module | ExportedProgram, inputs: Inputs | None = None, **options: Unpack[PlanOptions]
) -> PlanResult:
    """Decides as `compile` would, and emits nothing. A Hugging Face model needs only its config."""
    check(options, PlanOptions, "plan")
    from qplan import compiler

    with _naming_files():
        return PlanResult(compiler.plan_model(**arguments(model, inputs, options, builds=False)).summary)


def compile(
    model: File | Module | ExportedProgram, inputs: Inputs | None = None, **options: Unpack[CompileOptions]
) -> CompileResult:
    """Plans a model, emits its stages, verifies them against PyTorch, and writes the bundle to `output`.

    `model` is what `qplan compile` takes, or a module or exported program, which is left unchanged.
    `inputs` are example tensors, in forward's order or by name, or texts like "x=float32[batch:1..8,16]".
    `options` are the command's flags: see `CompileOptions`.

    Raises `NoPlanError` if a limit is missed, `MismatchError` if verification fails, and their base class
    `QplanError` for bad input. `output` changes only if nothing is raised.
    """
    check(options, CompileOptions, "compile")
    output = expanded(options.get("output", "build"))
    from qplan import compiler

    with _naming_files():
        summary = compiler.compile_model(**arguments(model, inputs, options), output=output)
    return CompileResult(summary, output.absolute())


@contextlib.contextmanager
def _naming_files() -> Iterator[None]:
    """Turns an `OSError` into a message. Even asking whether a path exists may raise one."""
    try:
        yield
    except OSError as error:
        if error.filename is None:
            raise
        raise_if_exhausted(error, place := str(error.filename))
        raise QplanError(f"{place}: {error.strerror}; check the path and its permissions") from error
