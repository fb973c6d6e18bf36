"""Finds the matrices that 16 bits hold exactly, as they do those of a bf16 or fp16 checkpoint.

An engine that widens them in its registers gives fp32's results from half the bytes.
"""

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils.weak import WeakTensorKeyDictionary

from qplan.data.formats import FORMATS, FormatName
from qplan.data.weights import Deferred, QuantisedWeight
from qplan.passes.file_weights import MOVES, moved_by
from qplan.passes.lazy import rows_of, stored_type
from qplan.passes.program import Program, is_call, shape, value
from qplan.passes.quantise.matrices import find_matrices
from qplan.passes.quantised_weight import as_floats

_TYPES: dict[FormatName, torch.dtype] = {"bf16": torch.bfloat16, "fp16": torch.float16}  # cheapest first
_ROWS = 64  # compared at a time, so that an fp32 matrix is known by its first few
_known = WeakTensorKeyDictionary()


def exact_formats(program: Program) -> dict[Node, FormatName]:
    """The format of each matrix of a linear layer or a lookup that one holds exactly.

    Such a matrix only rearranges the model's own tensors. Filters are left out: convolutions are bound by
    arithmetic, to which widening would add.
    """
    found = {
        weight: _formats(program, weight) for weight in find_matrices(program) if len(shape(weight)) == 2
    }
    return {weight: formats[0] for weight, formats in found.items() if formats}


def as_exact(program: Program, weight: Node, name: FormatName) -> QuantisedWeight:
    """One of those matrices as a back end takes it. It is read only while it is being written."""
    size = tuple(map(int, shape(weight)))
    return QuantisedWeight(name, Deferred(size, lambda: as_floats(program.lazily(weight), FORMATS[name])))


def _formats(program: Program, constant: Node) -> list[FormatName]:
    if constant.op == "get_attr" and value(constant).dtype == torch.float32:
        if (tensor := program.tensors[str(constant.target)]) not in _known:
            _known[tensor] = [name for name, dtype in _TYPES.items() if _holds(dtype, tensor)]
        return _known[tensor]
    if not is_call(constant, *MOVES):
        return []
    parts = [_formats(program, part) for part in moved_by(constant)]
    return [name for name in _TYPES if all(name in part for part in parts)]


def _holds(dtype: torch.dtype, tensor: Tensor) -> bool:
    """By its stored type if that has 16 bits, and otherwise by its values."""
    if (stored := stored_type(tensor)) in _TYPES.values():
        return stored == dtype
    if isinstance(rows := rows_of(tensor), Tensor):
        # A plan's stand-in for a weight is one number, broadcast.
        rows = torch.atleast_1d(rows[tuple(slice(None if step else 1) for step in rows.stride())])
    height = _ROWS if tensor.ndim < 3 else 1
    parts = (rows[start : start + height].float() for start in range(0, len(rows), height))
    return all(torch.equal(part.to(dtype).float(), part) for part in parts)
