"""Quantises a program's weights, once, so that every engine computes with the same ones."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import groupby

import torch
from torch.fx import Node

from qplan.data.formats import STORED, StoredName
from qplan.data.summary import KeptMatrix
from qplan.data.target import Workload
from qplan.data.weights import QuantisedWeight, QuantParams
from qplan.errors import QplanError
from qplan.passes import heap, threads
from qplan.passes.file_weights import is_beside_kept, unrounded
from qplan.passes.interpret import Inputs
from qplan.passes.lazy import as_stored, rows_of
from qplan.passes.program import Program, ancestors, arguments, scope, value
from qplan.passes.progress import ProgressMeter
from qplan.passes.quantise.activations import calibrate_activations
from qplan.passes.quantise.allocation import allocate, with_unseen
from qplan.passes.quantise.experts import stacked
from qplan.passes.quantise.feedback import feedback_for
from qplan.passes.quantise.hessians import Hessian, hessians
from qplan.passes.quantise.matrices import (
    RANGE,
    Storage,
    bears_rotation,
    find_matrices,
    is_matmul,
    storages,
    with_zero,
)
from qplan.passes.quantise.rounding import quantise_matrix
from qplan.passes.quantise.sensitivity import Sensitivity, sensitivities
from qplan.passes.quantise.smoothing import outlier_shifts, smooth_outliers
from qplan.passes.quantise.workspace import Workspace

__all__ = ["Workspace", "quantise"]

_HESSIANS_AT_ONCE = 4  # as many as a transformer block has, of which the widest takes a gigabyte


def quantise(
    program: Program,
    workload: Workload,
    calibration: Sequence[Inputs] = (),
    probes: Sequence[Inputs] = (),
    seed: int = 0,
    progress: Callable[[str], None] = lambda _: None,
    rotating: Collection[Node] = (),
    workspace: Workspace | None = None,
) -> tuple[Program, list[KeptMatrix]]:
    """Each matrix's format follows from its sensitivity on `probes`. Rounding is fitted to `calibration`.

    Rotation and lookup tables are for the matrices that only nodes in `rotating` read. No step whose result
    `workspace` holds is taken again.
    """
    if not workload.format.lossy:
        return program, []
    workspace = workspace or Workspace()
    unsmoothed = find_matrices(program)
    rotated = {w for w, each in storages(unsmoothed, workload, rotating).items() if each.rotated}
    rotated -= {w for w, readers in unsmoothed.items() if is_beside_kept(readers, workload)}
    smooth_outliers(
        program, workspace.once("smoothing", lambda: outlier_shifts(program, rotated, calibration))
    )
    workspace.resume(program)

    every = find_matrices(program)
    unfit = workspace.once(
        "unfit", lambda: {w.name: why for w in every if (why := _unfit(program, w, workload))}
    )
    kept = [KeptMatrix(_name(every[w]), "fp32", unfit[w.name]) for w in every if w.name in unfit]
    matrices = {weight: readers for weight, readers in every.items() if weight.name not in unfit}
    # Of a file that is quantised already, those that need no second rounding.
    ready = {w: held for w in matrices if (held := unrounded(program, w, workload))}
    matrices = {weight: readers for weight, readers in matrices.items() if weight not in ready}
    ways = storages(matrices, workload, rotating)

    def measure() -> dict[str, Sensitivity]:
        work = 2 * len(probes) * sum(value(w).numel() * len(readers) for w, readers in matrices.items())
        meter = ProgressMeter(progress, "measuring each matrix's sensitivity", work)
        given = probes, seed, bool(calibration), workspace.folder, lambda w: meter.advance(value(w).numel())
        return {weight.name: each for weight, each in sensitivities(program, matrices, ways, *given).items()}

    with torch.no_grad():
        formats = {weight: each.formats[0] for weight, each in ways.items()}
        if probes and any(each.formats[1:] for each in ways.values()):
            measured = workspace.once("sensitivity", measure)
            found = {weight: Sensitivity(*measured[weight.name]) for weight in matrices}
            ways = {
                w: each if found[w].rotated == each.rotated else each.unrotated() for w, each in ways.items()
            }
            formats = allocate(ways, found)
            kept += _widened(matrices, formats, with_unseen(ways, found), workload)
        elif workload.bits:
            formats = allocate(ways, {})
        quantised = _round_all(program, matrices, ways, formats, calibration, progress, workspace)
        if workload.integer_activations:
            ranges = workspace.once("activations", lambda: _ranges(program, matrices, calibration, progress))
            activations = {x: QuantParams(*ranges[x.name]) for x in program.graph.nodes if x.name in ranges}
            program = dataclasses.replace(program, activations=activations)
    heap.trim()
    return dataclasses.replace(program, quantised=ready | quantised), kept


def _round_all(
    program: Program,
    matrices: Mapping[Node, list[Node]],
    ways: Mapping[Node, Storage],
    formats: Mapping[Node, StoredName],
    calibration: Sequence[Inputs],
    progress: Callable[[str], None],
    workspace: Workspace,
) -> dict[Node, QuantisedWeight]:
    def round_alike(job: tuple[Hessian | None, list[Node]]) -> dict[Node, QuantisedWeight]:
        hessian, found = job[0], {}
        feedback = functools.cache(lambda turn: feedback_for(hessian, turn) if hessian else None)
        for weight in job[1]:
            matrix, way = program.lazily(weight).flatten(1), ways[weight]
            turn = way.rotated and bears_rotation(matrix, hessian.diagonal if hessian else None)
            precision = formats[weight] if turn == way.rotated else with_zero(formats[weight])
            if hessian and hessian.owners is not None:
                experts = arguments(matrices[weight][0])["experts"]
                rounded = _round_each_expert(matrix, experts, precision, hessian, turn)
            else:
                rounded = quantise_matrix(matrix, precision, feedback(turn), way.whole_rows, turn)
            found[weight] = workspace.spilled(rounded)
        return found

    left = {weight: readers for weight, readers in matrices.items() if weight not in workspace.rounded}
    if left:
        count = f"the last {len(left)} of " * (len(left) < len(matrices)) + str(len(matrices))
        meter = ProgressMeter(progress, f"rounding {count} matrices", sum(value(w).numel() for w in left))
        # Floats need no Hessian.
        fitted = {w: readers if STORED[formats[w]].integer else [] for w, readers in left.items()}
        # Matrices that read one input come one after another, and share its Hessian.
        runs = groupby(hessians(program, fitted, calibration), lambda pair: pair[1] or pair[0])
        jobs = ((key if isinstance(key, Hessian) else None, [w for w, _ in run]) for key, run in runs)
        for found in threads.in_order(round_alike, jobs, _HESSIANS_AT_ONCE):
            workspace.add(found)
            meter.advance(sum(value(weight).numel() for weight in found))
    return {weight: workspace.rounded[weight] for weight in matrices}


def _round_each_expert(
    matrix: torch.Tensor, experts: int, precision: StoredName, hessian: Hessian, rotated: bool
) -> QuantisedWeight:
    """Each is fitted to the tokens that chose it. A rare one is rounded to the nearest levels."""
    rows, height, parts = rows_of(matrix), len(matrix) // experts, []
    for expert in range(experts):
        feedback = feedback_for(own, rotated) if (own := hessian.of_expert(expert)) else None
        part = rows[expert * height : (expert + 1) * height]
        parts.append(quantise_matrix(part, precision, feedback, rotated=rotated))
    return stacked(parts)


def _widened(
    matrices: Mapping[Node, list[Node]],
    formats: Mapping[Node, StoredName],
    found: Mapping[Node, Sensitivity],
    workload: Workload,
) -> list[KeptMatrix]:
    """Those with more bits than were asked for, the most sensitive first."""
    harm = {weight: each.harm(workload.format) for weight, each in found.items()}
    total = sum(harm.values())
    return [
        KeptMatrix(
            _name(matrices[w]), STORED[formats[w]].label, f"{harm[w] / total:.1%} of the estimated error"
        )
        for w in sorted(harm, key=lambda w: -harm[w] / value(w).numel())
        if STORED[formats[w]].bits > (workload.bits or workload.format.bits)
    ]


def _ranges(
    program: Program,
    matrices: Mapping[Node, list[Node]],
    calibration: Sequence[Inputs],
    progress: Callable[[str], None],
) -> dict[str, tuple[float, int]]:
    """The scale and zero point of each integer activation, by its name."""
    progress("calibrating activations")
    matmuls = {reader for readers in matrices.values() for reader in readers if is_matmul(reader)}
    found = calibrate_activations(program, matmuls, calibration)
    return {node.name: (params.scale, params.zero) for node, params in found.items()}


def _unfit(program: Program, weight: Node, workload: Workload) -> str | None:
    least, greatest = as_stored(program.lazily(weight)).aminmax()
    if least.isnan():
        sources = " and ".join(str(node.target) for node in ancestors([weight]) if node.op == "get_attr")
        raise QplanError(f"{program.place}: the weight made from {sources} holds NaN; check the checkpoint")
    largest = float(max(-least, greatest))
    held = workload.format.float_type  # of its values, or of its scales
    low, high = RANGE if held == "float16" else (0.0, torch.finfo(getattr(torch, held)).max)
    if largest and not low <= largest <= high:
        return f"its largest value, {largest:.3g}, is outside what {held} holds well"
    return None


def _name(readers: list[Node]) -> str:
    return ", ".join(dict.fromkeys(scope(reader) or reader.name for reader in readers))
