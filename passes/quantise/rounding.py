"""Rounds one matrix: searches each group's scale, and feeds each column's error into the columns to come.

The feedback is GPTQ's (Frantar et al., 2022), in the form that needs one Cholesky factor and no inverse.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qplan.data import rotation
from qplan.data.target import Precision
from qplan.data.weights import CODES, GROUP, ROW_CODES, Narrow
from qplan.passes.quantise.moments import Moments

# The codes that a group's largest value is tried at. Past the least code, it is clipped.
_PEAK_CODES = {"int8": (-127.0, -126.0, -125.0), "int4": (-7.3, -7.9, -8.5, -9.1)}
# A longer run has a larger peak beside its other values, and gains more from clipping it.
_RUN_PEAK_CODES = {"int8": (-127.0, -126.0, -125.0), "int4": (-7.6, -8.3, -9.0, -9.8, -10.8)}
_LEAST_ROW_SCALE = 2.0**-20  # engines divide a bias by it, and hold the result in 32 bits
_LEAST_DAMPING = 1e-7  # of the largest moment, whose float32 error rotation spreads over its block
_TILE_ROWS = 4096  # bounds the scratch, and keeps it in the CPU's cache
_TILE_VALUES = 2**17
_BLOCK = 8 * GROUP  # columns that take the errors of all earlier ones in one product


@dataclass(frozen=True)
class Feedback:
    """How to round the matrices that read one input. Columns are padded to whole groups."""

    order: Tensor  # of the columns: the groups with the largest inputs first, and likewise within each
    importance: Tensor  # in that order: what a column's error costs, once later ones have made up for it
    shares: Tensor  # [k, j < k], in that order: how much of column j's error column k takes on


def narrow(
    matrix: Tensor,
    precision: Precision,
    feedback: Feedback | None = None,
    whole_rows: bool = False,
    rotated: bool = False,
) -> Narrow:
    """Keeps the error of `input @ matrix.T` small for inputs like those behind `feedback`, or for any."""
    if precision == "fp16":
        return Narrow(precision, matrix.numpy().astype(np.float16))
    columns = matrix.shape[1]
    group = rotation.run_for(columns) if rotated else columns if whole_rows else GROUP
    limits = ROW_CODES if whole_rows else CODES[precision]
    codes, scales = [], []
    for tile in matrix.split(_TILE_ROWS if feedback else max(1, _TILE_VALUES // columns)):
        padded, fixed = rotate(tile) if rotated else F.pad(tile, (0, -columns % GROUP)), None
        if whole_rows:
            fixed = (tile.abs().amax(1, keepdim=True) / limits[1]).clamp(min=_LEAST_ROW_SCALE).half().float()
        elif rotated:
            runs = padded.reshape(-1, group).T
            fixed = _search(runs, torch.ones(group), precision, _RUN_PEAK_CODES).reshape(len(tile), -1)
        steps = None if fixed is None else fixed.repeat_interleave(-(-group // GROUP), 1)
        found = (
            _with_feedback(padded, precision, limits, feedback, steps)
            if feedback
            else _alone(padded, precision, steps)
        )
        codes.append(found[0][:, :columns].to(torch.int8))
        scales.append((found[1] if fixed is None else fixed).half())
    return Narrow(
        precision,
        torch.cat(codes).contiguous().numpy(),
        torch.cat(scales).contiguous().numpy(),
        group,
        rotated,
    )


def rotate(x: Tensor, back: bool = False) -> Tensor:
    """Each block of the last axis."""
    matrix = torch.from_numpy(rotation.matrix())
    return (x.reshape(-1, rotation.BLOCK) @ (matrix.T if back else matrix)).reshape(x.shape)


def _alone(tile: Tensor, precision: Precision, fixed: Tensor | None) -> tuple[Tensor, Tensor]:
    groups = tile.reshape(-1, GROUP).T.contiguous()
    scales = _search(groups, torch.ones(GROUP), precision) if fixed is None else fixed.flatten()
    codes = (groups * _inverse(scales)).round_().clamp_(*CODES[precision])
    return codes.T.reshape(tile.shape), scales.reshape(len(tile), -1)


def _with_feedback(
    tile: Tensor, precision: Precision, limits: tuple[int, int], feedback: Feedback, fixed: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The scales of each row's groups are `fixed`, or else searched."""
    group_order = feedback.order[::GROUP] // GROUP
    errors = tile.T.contiguous()[feedback.order]  # a column holds its weights until it is rounded
    codes, scales = errors.clone(), []
    for start in range(0, len(errors), GROUP):
        own, first = slice(start, start + GROUP), start - start % _BLOCK
        if start == first:
            block = slice(first, first + _BLOCK)
            codes[block].addmm_(feedback.shares[block, :first], errors[:first])
        aims = codes[own].addmm_(feedback.shares[own, first:start], errors[first:start])
        within, weights = feedback.shares[own, own], errors[own].clone()
        if fixed is None:
            # What the group's columns would be if none of them had to be rounded.
            moved = torch.linalg.solve_triangular(within, aims - weights, upper=False, unitriangular=True)
            scale = _search(weights + moved, feedback.importance[own], precision)
        else:
            scale = fixed[:, group_order[start // GROUP]]
        inverse = _inverse(scale)
        aims *= inverse
        steps = weights.mul_(inverse)  # in steps of the scale: weights, and then their errors
        for aim, step, shares in zip(aims, steps, within, strict=True):
            step -= aim.addmv_(steps.T, shares).round_().clamp_(*limits)
        errors[own].addcmul_(aims, scale, value=-1)
        scales.append(scale)
    return codes[feedback.order.argsort()].T, torch.stack(scales)[group_order.argsort()].T


def _search(
    groups: Tensor,
    importance: Tensor,
    precision: Precision,
    peaks: Mapping[str, Sequence[float]] = _PEAK_CODES,
) -> Tensor:
    """For each column of `groups`, the scale that leaves the least weighted error, as float16 holds it."""
    least, greatest = groups.amin(0), groups.amax(0)
    peak = torch.where(greatest > -least, greatest, least)
    unit = groups * _inverse(peak)
    best_fit, best = torch.zeros_like(peak), torch.zeros_like(peak)
    for code in peaks[precision]:
        codes = (unit * code).round_().clamp_(*CODES[precision])
        # The least-squares scale for these codes.
        scale = (importance @ (codes * unit)) / (importance @ codes.square()).clamp_(min=1e-30)
        fit = 1 / (importance @ codes.mul_(scale).sub_(unit).square_())
        best, best_fit = torch.where(fit > best_fit, scale, best), torch.maximum(fit, best_fit)
    return (best * peak).half().float()


def _inverse(scales: Tensor) -> Tensor:
    return scales.reciprocal().nan_to_num_(0, 0, 0)


def feedback_for(moments: Moments, rotated: bool = False) -> Feedback:
    columns = len(moments.products)
    energy = moments.products.diagonal()
    products = F.pad(moments.products / energy.mean(), (0, -columns % GROUP) * 2)
    energy = products.diagonal()
    # The fewer the samples for each column, the less their correlations say of other inputs.
    doubt = max(0.02, columns / moments.count)
    typical = energy[energy > 0].median()
    energy += doubt * (0.25 * energy + 4 * typical)
    if rotated:
        energy += _LEAST_DAMPING * energy.max()
        products = rotate(rotate(products).T)
        energy = products.diagonal()

    groups = energy.reshape(-1, GROUP)
    inside = groups.argsort(dim=1, descending=True, stable=True) + GROUP * torch.arange(len(groups))[:, None]
    order = inside[groups.amax(1).argsort(descending=True, stable=True)].flatten()
    backwards = order.flip(0)
    factor = torch.linalg.cholesky(products[backwards][:, backwards]).flip(0, 1)
    pivots = factor.diagonal()
    return Feedback(order, pivots.square(), (factor / pivots).T.tril(-1).contiguous())
