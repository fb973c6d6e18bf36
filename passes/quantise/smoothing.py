"""Moves the size of a norm's outlier channels into the weights that read them, as SmoothQuant does.

A rotated matmul rounds its input to 8 bits with one scale for a long run. Many decoders have, at their first
token, a channel that is thousands of times the median, beside which the rest of that run would round to zero.
Scales are powers of two, so the program computes what it did, to the last bit.
"""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from qplan.data.rotation import BLOCK
from qplan.passes.canonical.rewrite import Rewrite, calls
from qplan.passes.interpret import Inputs, walk
from qplan.passes.ops import aten, expert_linear
from qplan.passes.program import Program, arguments, is_call, is_constant, shape
from qplan.passes.quantise.hessians import roughly
from qplan.passes.quantise.matrices import column_energy

# Rotation divides a channel by the root of BLOCK, so at this ratio a step of the input is half its median.
_MOST_OVER_MEDIAN = BLOCK**0.5 * 127 / 2
# Of a scaled column over the median one. It then doubles the energy of one block of the weights, at most.
_MOST_COLUMN_RATIO = BLOCK**0.5


def outlier_shifts(
    program: Program, rotated: Collection[Node], cases: Sequence[Inputs]
) -> dict[str, list[float]]:
    """By the name of each norm that feeds a `rotated` matrix and has outliers, the log2 of its scales.

    One case shows the outliers of them all.
    """
    norms = [norm for norm in calls(program, aten.rms_norm.default, aten.layer_norm.default) if _folds(norm)]
    norms = [norm for norm in norms if any(reader.args[1] in rotated for reader in norm.users)]
    found = {}
    for norm, excess in _excess(program, norms, cases[0]).items() if norms and cases else ():
        if excess.max() > 1:
            shifts = torch.minimum(excess.log2().ceil(), _room(program, norm).log2().floor()).clamp(min=0)
            if shifts.any():
                found[norm.name] = shifts.tolist()
    return found


def smooth_outliers(program: Program, shifts: Mapping[str, Sequence[float]]) -> None:
    """Rewrites the norms that `outlier_shifts` named."""
    for norm in [node for node in program.graph.nodes if node.name in shifts]:
        _fold(program, norm, torch.tensor(shifts[norm.name]).exp2())


def _folds(norm: Node) -> bool:
    """Whether a scale can pass from its own weight into matrices that nothing else reads."""
    weight, bias = arguments(norm)["weight"], arguments(norm).get("bias")
    return (
        is_constant(weight)
        and len(shape(weight)) == 1
        and (bias is None or is_constant(bias))
        and all(is_call(x, aten.linear.default, expert_linear) for x in norm.users)
        and all(len(x.args[1].users) == 1 for x in norm.users)  # type: ignore[union-attr]
    )


def _excess(program: Program, norms: Sequence[Node], case: Inputs) -> Mapping[Node, Tensor]:
    """For each channel, how many times too large it is at its worst token."""
    found = {}
    for node, (result,) in walk(program, [case], roughly):
        if node in norms:
            rows = result.abs().reshape(-1, result.shape[-1])
            ratios = (rows / rows.median(1, keepdim=True).values).nan_to_num(0, 0, 0)
            found[node] = ratios.amax(0) / _MOST_OVER_MEDIAN
        if node is norms[-1]:
            break
    return found


def _room(program: Program, norm: Node) -> Tensor:
    """For each channel, the largest scale that all of its readers' columns bear."""
    energies = [column_energy(program.lazily(reader.args[1])) for reader in norm.users]  # type: ignore[arg-type]
    ratios = torch.stack([(energy.median() / energy).sqrt() for energy in energies])
    return ratios.amin(0).nan_to_num(0).float() * _MOST_COLUMN_RATIO


def _fold(program: Program, norm: Node, scales: Tensor) -> None:
    new, given = Rewrite(program, norm), arguments(norm)
    factors = new.constant("smoothing", scales)
    for name in ("weight", "bias"):
        if given.get(name) is not None:
            given[name] = new.call(aten.div.Tensor, given[name], factors)
    norm.args, norm.kwargs = tuple(given.values()), {}
    for reader in list(norm.users):
        reader.update_arg(1, Rewrite(program, reader).call(aten.mul.Tensor, reader.args[1], factors))
