"""Gathers the inputs that each matrix is multiplied with, one operator at a time: they define its Hessian."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from qplan.passes.interpret import Inputs, call, walk
from qplan.passes.lazy import rows_of
from qplan.passes.matmul import rough_type, tiled_linear
from qplan.passes.ops import LINEAR, aten, expert_sum
from qplan.passes.program import Program, arguments, is_call, is_constant, shape

MOST_COLUMNS = 32768  # the Cholesky factor of a Hessian this wide takes 2 GiB
_MOST_COLUMNS_PER_SAMPLE = 16  # of an expert. With fewer samples, damping would leave no feedback
_MOST_PATCHES = 8192  # of a convolution's input, over all the cases


@dataclass(frozen=True, eq=False)
class Hessian:
    """`rows.T @ rows`, which is never formed: a wide layer has fewer samples than columns."""

    rows: Tensor  # [samples, columns]
    count: int  # of the samples, which `rows` may stand for with fewer
    owners: Tensor | None = None  # the expert that met each row, where each has inputs of its own

    @cached_property
    def diagonal(self) -> Tensor:
        return sum((part.square().sum(0) for part in self.rows.split(256)), torch.zeros(self.rows.shape[1]))

    def of_expert(self, expert: int) -> "Hessian | None":
        """None if too few tokens chose it."""
        own = _joined([self.rows[self.owners == expert]])
        enough = own.count * _MOST_COLUMNS_PER_SAMPLE >= own.rows.shape[1] and own.diagonal.sum() > 0
        return own if enough else None

    def __add__(self, other: "Hessian") -> "Hessian":
        rows = torch.cat([self.rows, other.rows])
        if self.owners is not None and other.owners is not None:
            return Hessian(rows, len(rows), torch.cat([self.owners, other.owners]))
        if len(rows) > 4 * rows.shape[1]:  # a matrix with many readers would keep every one's inputs
            rows = torch.linalg.qr(rows, mode="r").R
        return Hessian(rows, self.count + other.count)


def hessians(
    program: Program, matrices: Mapping[Node, list[Node]], cases: Sequence[Inputs]
) -> Iterator[tuple[Node, Hessian | None]]:
    """Each matrix once, as soon as all of its inputs have been seen, so few Hessians exist at a time.

    None is for a matrix that nothing is known of, such as a table that is only looked up.
    The experts' first matrices all read one input, so they share the Hessian of every token, chosen or not.
    """
    waiting = {
        weight: set(filter(_has_rows, readers)) if cases else set() for weight, readers in matrices.items()
    }
    yield from ((weight, None) for weight, readers in waiting.items() if not readers)
    waiting = {weight: readers for weight, readers in waiting.items() if readers}
    sums: dict[Node, Hessian] = {}
    choices: dict[Node, Tensor] = {}
    steps = walk(program, cases, roughly)
    while waiting:  # stops short of a decoder's head, whose result is the largest by far
        node, results = next(steps)
        if any(is_call(user, expert_sum) and arguments(user)["chosen"] is node for user in node.users):
            choices[node] = torch.cat([chosen.flatten() for chosen in results])
        shared = None  # by the linear layers that read this node
        for reader in sorted(node.users):
            weight = reader.args[1] if _has_rows(reader) and reader.args[0] is node else None
            if not isinstance(weight, Node) or weight not in waiting:
                continue
            if is_call(reader, *LINEAR):
                found = shared = shared or _joined([x.reshape(-1, x.shape[-1]) for x in results])
                if is_call(reader, expert_sum):
                    found = replace(found, owners=choices[arguments(reader)["chosen"]])
            else:
                found = _joined([_patches(reader, x, -(-_MOST_PATCHES // len(results))) for x in results])
            if earlier := sums.pop(weight, None):
                found += earlier
            waiting[weight].remove(reader)
            if waiting[weight]:
                sums[weight] = found
            else:
                del waiting[weight]
                yield weight, found if 0 < found.diagonal.sum() < torch.inf else None


def roughly(node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Only the statistics of the results count, so large linear layers may be multiplied in fewer bits."""
    if not is_call(node, aten.linear.default) or args[0].dtype != torch.float32:
        return call(node, args, kwargs)
    x, weight, *bias = args
    y = tiled_linear(x.to(rough_type(x.numel() * len(weight))), rows_of(weight)).float()
    return y if not bias or bias[0] is None else y.add_(bias[0])


def _has_rows(node: Node) -> bool:
    """Whether every row of its matrix, or of each expert's, meets the same inputs."""
    plain = is_call(node, *LINEAR) or (
        is_call(node, aten.convolution.default) and arguments(node)["groups"] == 1
    )
    if not plain or is_constant(node.args[0]) or not is_constant(weight := node.args[1]):
        return False
    return torch.Size(shape(weight)[1:]).numel() <= MOST_COLUMNS  # type: ignore[arg-type]


def _joined(parts: list[Tensor]) -> Hessian:
    rows = parts[0] if len(parts) == 1 else torch.cat(parts)
    return Hessian(rows, len(rows))


def _patches(convolution: Node, x: Tensor, most: int) -> Tensor:
    """Some of the windows that a convolution sees, each as a row in the order of its weight's columns."""
    given = arguments(convolution)
    kernel = shape(given["weight"])[2:]
    rank = len(kernel)
    stride, padding, dilation = (
        list(given[key]) * (rank // len(given[key])) for key in ("stride", "padding", "dilation")
    )
    x = F.pad(x, [side for size in reversed(padding) for side in (size, size)])
    for axis in range(rank):
        x = x.unfold(2 + axis, dilation[axis] * (kernel[axis] - 1) + 1, stride[axis])[..., :: dilation[axis]]
    windows = x.movedim(1, 1 + rank)
    places = windows.shape[: 1 + rank]
    chosen = torch.randperm(places.numel(), generator=torch.Generator().manual_seed(0))[:most]
    return windows[torch.unravel_index(chosen, places)].flatten(1)
