"""Takes a hand-written module, token ids to logits, as a decoder."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim
from torch.overrides import TorchFunctionMode

from qplan.data.inputs import Axis, Input
from qplan.errors import QplanError, first_line
from qplan.passes.decoder import logits_in
from qplan.passes.model import Model, is_pretrained_model
from qplan.passes.quiet import quiet
from qplan.passes.tasks import CausalLM

_PROBE = (1, 0, 1)  # ids that any vocabulary has, and that no one could take for positions
_WANTED = "--task generate needs a module whose forward takes int64[1,tokens] alone, and returns logits first"


def as_decoder(model: Model, inputs: tuple[Input, ...]) -> CausalLM:
    """The model as a task that generates, up to the length that it takes or that `inputs` state."""
    module, place = model.module, model.place
    if is_pretrained_model(module):
        raise QplanError(f"{place}: it has no language-model head; give a model that has, or drop --task")
    stated, lookups = _stated_length(inputs, place), _Lookups()
    try:
        with quiet(), torch.no_grad(), lookups:
            probe = logits_in(module(torch.tensor([_PROBE])))
    except Exception as error:
        raise QplanError(
            f"{place}: {_WANTED}, but it fails on those ({first_line(error)}); wrap it in one that does"
        ) from error
    if probe is None or probe.shape[1] not in (1, len(_PROBE)):
        raise QplanError(f"{place}: {_WANTED}, for every token or for the last; wrap it in one that does")
    vocabulary = probe.shape[2]
    if lookups.tokens and min(lookups.tokens) < vocabulary:
        raise QplanError(
            f"{place}: it scores {vocabulary} tokens and embeds only {min(lookups.tokens)},"
            " so it could not read its own answer; slice its logits, or drop --task"
        )

    def logits(given: Mapping[str, Tensor]) -> Tensor:
        def of(ids: Tensor) -> Tensor:
            if probe.shape[1] > 1:
                return logits_in(module(ids[None]))
            return torch.cat([logits_in(module(ids[None, : last + 1])) for last in range(len(ids))], 1)

        return torch.cat([of(ids) for ids in given["ids"]])

    longest = min(filter(None, (stated, _longest_traced(module), *lookups.positions)), default=None)
    note = "it has no tokenizer and no end-of-sequence token: give `generate` --ids and --max-new-tokens"
    notes = (*model.notes, note)
    return CausalLM(place, module, logits, notes=notes, vocabulary=vocabulary, max_positions=longest)


class _Lookups(TorchFunctionMode):
    """Notes how many tokens, or positions, each table has rows for. A trace does not check that."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens: list[int] = []
        self.positions: list[int] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.embedding:
            self._note(args[1], 0, args[0])
        elif func is Tensor.__getitem__:
            for dim, index in enumerate(args[1] if isinstance(args[1], tuple) else args[1:]):
                if index is None or index is Ellipsis:
                    break
                self._note(args[0], dim, index)
        return func(*args, **(kwargs or {}))

    def _note(self, table: Tensor, dim: int, index: object) -> None:
        if isinstance(index, Tensor) and index.numel() == len(_PROBE):
            numbers = tuple(index.flatten().tolist())
            if numbers == _PROBE:
                self.tokens.append(table.shape[dim])
            elif [n - numbers[0] for n in numbers] == [*range(len(_PROBE))] and table.shape[dim] > len(
                _PROBE
            ):
                self.positions.append(table.shape[dim] - numbers[0])


def _longest_traced(module: torch.nn.Module) -> int | None:
    """The most tokens that its assertions and slices allow. If it does not trace, `trace` says why."""
    try:
        with quiet(), torch.no_grad():
            exported = torch.export.export(
                module, (torch.tensor([_PROBE]),), dynamic_shapes=[{1: Dim.DYNAMIC}]
            )
    except Exception:
        return None
    bounds = (sizes.upper for symbol, sizes in exported.range_constraints.items() if symbol.is_Symbol)
    return min((int(bound) for bound in bounds if bound.is_Integer), default=None)


def _stated_length(inputs: tuple[Input, ...], place: str) -> int | None:
    if not inputs:
        return None
    if len(inputs) > 1 or not inputs[0].dtype.startswith("int") or len(inputs[0].shape) != 2:
        raise QplanError(
            f"{place}: a decoder takes token ids alone; drop --input,"
            " or state its longest sequence as --input 'ids=int64[1,length:1..1024]'"
        )
    length = inputs[0].shape[1]
    return length.high if isinstance(length, Axis) else length
