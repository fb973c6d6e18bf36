"""A model that the caller holds in memory. Every later step works on a copy, so theirs stays as it is."""

import contextlib
import copy
import inspect
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from qplan.errors import QplanError, first_line
from qplan.passes.load import torchscript
from qplan.passes.load.prepare import inside
from qplan.passes.quiet import quiet


def name_of(model: object) -> str:
    if not isinstance(model, nn.Module | ExportedProgram):
        raise QplanError(
            f"model: a {type(model).__name__} is no model; give a torch.nn.Module, an exported program,"
            " a path or a Hugging Face name"
        )
    return getattr(model, "original_name", None) or type(_bare(model)).__name__


def parameters(model: Any) -> list[str]:
    """Those of forward that can be given by position."""
    if isinstance(model, ExportedProgram):
        return [str(name) for name in model.graph_signature.user_inputs]
    if isinstance(model, torch.jit.ScriptModule):
        return torchscript.parameters(model)
    listed = inspect.signature(_bare(model).forward).parameters.values()
    return [each.name for each in listed if each.kind is each.POSITIONAL_OR_KEYWORD]


def is_program(model: object) -> bool:
    return isinstance(model, ExportedProgram | torch.jit.ScriptModule)


@contextlib.contextmanager
def saved(program: Any, place: str) -> Iterator[Path]:
    """A traced program as a file, which is a copy that the loaders of files can take."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "program.pt2")
        try:
            with quiet():
                (torch.export.save if isinstance(program, ExportedProgram) else torch.jit.save)(program, path)
        except Exception as error:
            raise _uncopied(place, error) from error
        yield path


def copied(module: nn.Module, place: str) -> nn.Module:
    module = _bare(module)
    # deepcopy would take a GPU's memory again, and refuses a tensor that autograd computed.
    copies: dict[int, Any] = {}
    for part in module.modules():
        for item in (*part.parameters(recurse=False), *part.buffers(recurse=False), *vars(part).values()):
            if type(item) in (torch.Tensor, nn.Parameter) and not item.is_meta and id(item) not in copies:
                data = item.detach().to("cpu", copy=True)
                is_weight = isinstance(item, nn.Parameter)
                copies[id(item)] = nn.Parameter(data, item.requires_grad) if is_weight else data
    try:
        return copy.deepcopy(module, copies)
    except Exception as error:
        raise _uncopied(place, error) from error


def _bare(model: Any) -> Any:
    while isinstance(model, nn.Module) and (inner := inside(model)) is not None:
        model = inner
    return model


def _uncopied(place: str, error: Exception) -> QplanError:
    return QplanError(
        f"{place}: qplan works on a copy, and copying it failed ({first_line(error)});"
        " save its state dict, and compile that file with model_class="
    )
