"""Narrows a program's weights, once, so that every engine computes with the same ones."""

import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby

import torch
from torch.fx import Node

from qplan.data.rotation import BLOCK
from qplan.data.target import Precision, Workload
from qplan.data.weights import Narrow
from qplan.errors import QplanError
from qplan.passes import threads
from qplan.passes.interpret import Inputs
from qplan.passes.program import Program, ancestors, scope
from qplan.passes.quantise.activations import calibrate_activations
from qplan.passes.quantise.matrices import (
    WIDER,
    allowance,
    bytes_at,
    can_rotate,
    find_matrices,
    is_product,
    spare_share,
    whole_rows,
)
from qplan.passes.quantise.moments import Moments, moments_by_matrix
from qplan.passes.quantise.rounding import feedback_for, narrow
from qplan.passes.quantise.sensitivity import harm_by_matrix

__all__ = ["Kept", "quantise"]

# Of a matrix's largest magnitude. Outside, float16 values and scales overflow or lose their digits.
_RANGE = (2.0**-12, 65504.0)
_PROGRESS_STEPS = 4
_MOMENTS_AT_ONCE = 4  # the widest take gigabytes each


@dataclass(frozen=True)
class Kept:
    """A matrix that has more bits than were asked for."""

    name: str
    precision: Precision
    reason: str


def quantise(
    program: Program,
    workload: Workload,
    calibration: Sequence[Inputs] = (),
    probes: Sequence[Inputs] = (),
    seed: int = 0,
    progress: Callable[[str], None] = lambda _: None,
    rotating: Collection[Node] = (),
) -> tuple[Program, list[Kept]]:
    """Rounding is fitted to `calibration`, and its harm is then measured on `probes`.

    A matrix is rotated first if it can be, and only nodes in `rotating` read it.
    """
    if workload.weights == "fp32":
        return program, []
    matrices = find_matrices(program)
    unfit = {weight: reason for weight in matrices if (reason := _unfit(program, weight))}
    kept = [Kept(_name(matrices[weight]), "fp32", reason) for weight, reason in unfit.items()]
    matrices = {weight: readers for weight, readers in matrices.items() if weight not in unfit}
    rotated = {
        weight
        for weight, readers in matrices.items()
        if all(reader in rotating for reader in readers) and can_rotate(weight, readers, workload)
    }
    with torch.no_grad():
        narrowed = _round_all(program, matrices, rotated, workload, calibration, progress)
        if workload.activations == "int8":
            progress("calibrating activations")
            products = {reader for readers in matrices.values() for reader in readers if is_product(reader)}
            program = dataclasses.replace(
                program, activations=calibrate_activations(program, products, calibration)
            )
        if spare_share(workload) and probes:
            progress("measuring each matrix's sensitivity")
            harm = harm_by_matrix(dataclasses.replace(program, narrow=narrowed), matrices, probes, seed)
            wider = WIDER[workload.weights]
            budget = sum(allowance(w, matrices[w], workload, narrowed[w].rotated) for w in matrices)
            for weight in _worth_widening(narrowed, harm, wider, budget):
                matrix = program.evaluate(weight).flatten(1)
                narrowed[weight] = narrow(matrix, wider, rotated=narrowed[weight].rotated)
                share = harm[weight] / sum(harm.values())
                kept.append(Kept(_name(matrices[weight]), wider, f"{share:.1%} of the estimated error"))
    return dataclasses.replace(program, narrow=narrowed), kept


def _round_all(
    program: Program,
    matrices: Mapping[Node, list[Node]],
    rotated: Collection[Node],
    workload: Workload,
    calibration: Sequence[Inputs],
    progress: Callable[[str], None],
) -> dict[Node, Narrow]:
    def round_alike(job: tuple[Moments | None, list[Node]]) -> dict[Node, Narrow]:
        moments, found = job[0], {}
        feedback = functools.cache(lambda turn: feedback_for(moments, turn) if moments else None)
        for weight in job[1]:
            matrix, whole = program.evaluate(weight).flatten(1), whole_rows(matrices[weight], workload)
            turn = weight in rotated and _bears_rotation(matrix, moments)
            found[weight] = narrow(matrix, workload.weights, feedback(turn), whole, turn)
        return found

    cases = () if workload.weights == "fp16" else calibration
    # Matrices that read one input come one after another, and share its moments.
    runs = groupby(moments_by_matrix(program, matrices, cases), lambda pair: pair[1] or pair[0])
    jobs = ((key if isinstance(key, Moments) else None, [weight for weight, _ in run]) for key, run in runs)
    narrowed: dict[Node, Narrow] = {}
    stride, total = max(32, -(-len(matrices) // _PROGRESS_STEPS)), len(matrices)
    steps = deque(range(0, total, stride))
    for found in chain([dict(narrowed)], threads.in_order(round_alike, jobs, _MOMENTS_AT_ONCE)):
        narrowed |= found
        while steps and (done := steps[0]) <= len(narrowed):
            progress(f"rounding matrices {steps.popleft() + 1} to {min(done + stride, total)} of {total}")
    return narrowed


def _bears_rotation(matrix: torch.Tensor, moments: Moments | None) -> bool:
    """Rotation gives all weights of a block one error, which a huge input with tiny weights magnifies."""
    if matrix.abs().max() < _RANGE[0] * BLOCK**0.5:  # a sparse row shrinks by that much
        return False
    if moments is None:
        return True
    inputs, weights = moments.products.diagonal().double(), matrix.square().mean(0).double()
    return bool(inputs.max() / BLOCK * weights.mean() <= inputs @ weights)


def _worth_widening(
    narrowed: Mapping[Node, Narrow], harm: Mapping[Node, float], wider: Precision, budget: float
) -> list[Node]:
    """The most harm for each added byte first, while the budget lasts, and none that is below the mean."""
    added = {
        weight: bytes_at(weight, wider, rotated=found.rotated) - found.bytes
        for weight, found in narrowed.items()
    }
    spare = budget - sum(found.bytes for found in narrowed.values())
    mean = sum(harm.values()) / max(1, sum(added.values()))
    chosen = []
    for weight in sorted(harm, key=lambda weight: -harm[weight] / max(1, added[weight])):
        if added[weight] <= spare and harm[weight] > mean * max(0, added[weight]):
            spare -= added[weight]
            chosen.append(weight)
    return chosen


def _unfit(program: Program, weight: Node) -> str | None:
    least, greatest = program.evaluate(weight).aminmax()
    if least.isnan():
        sources = " and ".join(str(node.target) for node in ancestors([weight]) if node.op == "get_attr")
        raise QplanError(f"{program.place}: the weight made from {sources} holds NaN; check the checkpoint")
    largest = float(max(-least, greatest))
    if largest and not _RANGE[0] <= largest <= _RANGE[1]:
        return f"its largest value, {largest:.3g}, is outside what float16 holds well"
    return None


def _name(readers: list[Node]) -> str:
    return ", ".join(dict.fromkeys(scope(reader) or reader.name for reader in readers))
