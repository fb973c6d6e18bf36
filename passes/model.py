"""A loaded model as PyTorch runs it. What it is used for is its task: see `tasks`."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from qplan.data.inputs import Input


@dataclass(frozen=True)
class Model:
    place: str  # as the user named it
    module: Any  # a torch.nn.Module, or an ExportedProgram
    eager: Callable[[Mapping[str, torch.Tensor]], Any]  # PyTorch's own answer, which bundles must match
    inputs: tuple[Input, ...] = ()  # what a request gives, besides the token ids of a decoder
    scope_prefix: str = ""  # left out of layer names
    notes: tuple[str, ...] = ()
    towers: str | None = None  # what shows that it reads images or sound beside its token ids


def is_pretrained_model(module: object) -> bool:
    transformers = sys.modules.get("transformers")
    return transformers is not None and isinstance(module, transformers.PreTrainedModel)
