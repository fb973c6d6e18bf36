"""The matmuls of a mixture of experts, in PyTorch. They read only the experts that some token has chosen.

Expert `e` of a stacked weight [experts * N, K] owns its rows from `e * N` on, and likewise of the bias.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from qplan.passes import threads
from qplan.passes.lazy import rows_of
from qplan.passes.matmul import MatmulRows, matmul

_AT_ONCE = 8  # experts that are widened to fp32


def expert_linear(x: Tensor, weight: Tensor, bias: Tensor | None, chosen: Tensor, experts: int) -> Tensor:
    """Each token of x[..., K] by each expert that it has chosen[..., k]: [..., k, N]."""
    return _by_choice(x[..., None, :].expand(*chosen.shape, -1), weight, bias, chosen, experts)


def expert_sum(
    x: Tensor, weight: Tensor, bias: Tensor | None, chosen: Tensor, experts: int, shares: Tensor
) -> Tensor:
    """Each row of x[..., k, K] by its own expert, and a token's results summed by their shares: [..., N]."""
    return (_by_choice(x, weight, bias, chosen, experts) * shares[..., None]).sum(-2)


def places_by_expert(chosen: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each expert that is chosen, with the places in `chosen.flatten()` where it is."""
    ids, order = chosen.flatten().sort(stable=True)
    found, counts = ids.unique_consecutive(return_counts=True)
    return zip(found.tolist(), order.split(counts.tolist()), strict=True)


def _by_choice(x: Tensor, weight: Tensor, bias: Tensor | None, chosen: Tensor, experts: int) -> Tensor:
    opener, height = functools.partial(rows_of, weight.detach()), len(weight) // experts
    y = _Grouped.apply(x.reshape(-1, x.shape[-1]), chosen, opener, height).reshape(*chosen.shape, height)
    return y if bias is None else y + bias.reshape(experts, height)[chosen]


class _Grouped(torch.autograd.Function):
    """Its backward pass reads the weight again, so autograd keeps no copy of it."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, chosen: Tensor, opener: Callable[[], MatmulRows], height: int
    ) -> Tensor:
        context.given = chosen, opener, height, x.shape[1]
        return _multiply(x.detach(), chosen, opener(), height, height, lambda matrix: matrix)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        chosen, opener, height, width = context.given
        return _multiply(gradient, chosen, opener(), height, width, torch.t), None, None, None


def _multiply(
    x: Tensor, chosen: Tensor, stacked: MatmulRows, height: int, width: int, turn: Callable[[Tensor], Tensor]
) -> Tensor:
    def product(job: tuple[int, Tensor]) -> tuple[Tensor, Tensor]:
        expert, places = job
        return places, matmul(x[places], turn(stacked[expert * height : (expert + 1) * height].to(x.dtype)))

    result = x.new_empty(len(x), width)
    for places, rows in threads.in_order(product, places_by_expert(chosen), _AT_ONCE):
        result[places] = rows
    return result
