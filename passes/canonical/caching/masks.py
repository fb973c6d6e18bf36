"""Reads a decoder's attention masks by their values, so that every spelling is understood."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from qplan.passes import ops
from qplan.passes.program import Program

HIDDEN = -1e3  # a score that is lowered by this much has no weight left
_LONGEST = 8192  # a mask is computed whole, as the model itself would
_ROUNDING = 1e-6  # of a bias: a few of float32's last bits


class MaskError(Exception):
    """What the mask does that a cache cannot, and perhaps a cure."""


@dataclass(frozen=True)
class Mask:
    """Floats are added to the scores. Booleans choose between a score and `fill`."""

    source: Node | None  # None: causal
    heads: tuple[int, ...] = ()  # the leading sizes of the scores that it meets
    keeps: bool = True  # whether True keeps the score
    fill: float = -math.inf
    factor: float = 1.0  # by which the scores are multiplied afterwards


@dataclass(frozen=True)
class MaskPattern:
    window: int | None  # how many tokens one sees, itself included; None for all before it
    slopes: tuple[float, ...] = ()  # ALiBi: what each head takes off a score for each token of distance


def read_masks(program: Program, masks: tuple[Mask, ...]) -> MaskPattern:
    """Every entry is checked."""
    context = program.max_context
    if masks and all(mask.source is None for mask in masks):
        return MaskPattern(None)
    if context > _LONGEST:
        raise MaskError(
            f"builds its whole mask, which qplan checks for at most {_LONGEST} tokens",
            f"set workload.max_context to {_LONGEST} or less",
        )
    pair = _Biases(program, masks, 2)
    steps = (float(bias[1, 1] - bias[1, 0]) for bias in map(pair.of, range(pair.heads)))
    slopes, window = [step if abs(step) < -HIDDEN else 0.0 for step in steps], 0
    for length in (context, context // 2 + 1, 2):  # it must not change with the length either
        biases = _Biases(program, masks, length)
        for head, slope in enumerate(slopes):
            window = _window(biases.of(head), slope, window)
    return MaskPattern(window if window < context else None, tuple(slopes) if any(slopes) else ())


class _Biases:
    """What the masks add to the scores of `length` tokens: one head at a time, to spare memory."""

    def __init__(self, program: Program, masks: tuple[Mask, ...], length: int) -> None:
        order, self._length = torch.arange(length), length
        positions = {program.placeholder("positions"): order[None]}
        self._given = [
            (mask, program.evaluate(mask.source, positions) if mask.source else order[:, None] >= order)
            for mask in masks
        ]
        differing = (math.prod(mask.heads) for mask, given in self._given if math.prod(given.shape[:-2]) > 1)
        self.heads = max(differing, default=1)

    def of(self, head: int) -> Tensor:
        bias = torch.zeros(self._length, self._length)
        for mask, given in self._given:
            own = given.expand(*mask.heads, *bias.shape)[
                np.unravel_index(head, mask.heads) if mask.heads else ()
            ]
            if own.dtype == torch.bool:
                bias.masked_fill_(own != mask.keeps, mask.fill * mask.factor)
            else:
                bias.add_(own, alpha=mask.factor)
        return bias


def _window(bias: Tensor, slope: float, known: int) -> int:
    """Raises unless one head's bias is a window, the `known` one if there is any, and this slope."""
    order, own = torch.arange(len(bias), dtype=torch.int32), bias.diagonal()[:, None]
    largest = abs(slope) * len(bias)
    if not own.abs().max() < largest - HIDDEN:
        raise MaskError("hides a token from itself")
    bias = bias - own  # a softmax ignores what is added to a whole row
    sloped = (bias + slope * (order[:, None] - order)).abs_() <= _ROUNDING * (largest + own.abs())
    shown = ~(bias <= HIDDEN)
    if shown.triu(1).any():
        raise MaskError("attends to later tokens")
    if (shown & ~sloped).any():
        raise MaskError("adds a bias to attention's scores that is not in proportion to distance")
    window = known or int(sloped[-1].sum())
    visible = ops.visible(order[:, None], order, window)
    if (visible & ~sloped).any() or (shown & ~visible).any():
        raise MaskError("has a mask that is neither causal nor a sliding window")
    return window
