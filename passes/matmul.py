"""Matrix multiplication for the compiler's own runs of a model: in tiles, on every core, and repeatably."""

import functools
from collections import deque
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from qplan.passes import threads

_TILE_ROWS = 256  # of a weight, which is widened to fp32 a tile at a time
_TILE_VALUES = 2**18  # at least, so that a thin matrix is not cut into slivers
_LEAST_FOR_ONEDNN = 2**24  # multiplications: it generates code for each new shape
_LEAST_FOR_BF16 = 2**30


class MatmulRows(Protocol):
    """A matrix whose rows can be had on demand, in any float type."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Tensor: ...


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, on the calling thread. On AMD's CPUs oneDNN is twice as quick as PyTorch's BLAS."""
    large = x.numel() * len(weight) >= _LEAST_FOR_ONEDNN
    if large and x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        weight = weight if weight.T.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, None, "none", [], "")
    return F.linear(x, weight)


def rough_type(multiplications: int) -> torch.dtype:
    """The type for a matmul that needs only three digits: bfloat16, where the CPU is quicker with it."""
    return torch.bfloat16 if multiplications >= _LEAST_FOR_BF16 and _has_bf16() else torch.float32


@functools.cache
def _has_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def tiled_linear(x: Tensor, weight: MatmulRows) -> Tensor:
    """`x @ weight.T`, without ever holding the whole weight in the type of `x`."""
    tiles, x = _tiles(len(weight), x.shape[-1]), x.contiguous()
    if len(tiles) == 1:
        return matmul(x, weight[:].to(x.dtype))
    result = x.new_empty(*x.shape[:-1], len(weight))

    def fill(rows: slice) -> None:
        result[..., rows] = matmul(x, weight[rows].to(x.dtype))

    deque(threads.in_order(fill, tiles, len(tiles)), 0)
    return result


def tiled_gradient(gradient: Tensor, weight: MatmulRows, columns: int) -> Tensor:
    """`gradient @ weight`: the backward pass of `tiled_linear`."""

    def part(rows: slice) -> Tensor:
        return matmul(gradient[..., rows], weight[rows].to(gradient.dtype).T)

    parts = threads.in_order(part, _tiles(len(weight), columns), 8)
    total = next(parts)
    for each in parts:
        total += each
    return total


def _tiles(rows: int, columns: int) -> list[slice]:
    height = _TILE_ROWS * -(-_TILE_VALUES // (_TILE_ROWS * max(1, columns)))
    return [slice(start, start + height) for start in range(0, max(1, rows), height)]
