"""Tensors whose first axis is read on demand, so that one expert of a stacked weight costs only its own."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qplan.passes.matmul import MatmulRows

_VALUES_AT_ONCE = 2**20


def rows_at_once(shape: Sequence[int]) -> int:
    """How many rows of a weight are widened together."""
    return -(-_VALUES_AT_ONCE // max(1, math.prod(shape[1:])))


class RowReader:
    """`read` gives a run of them."""

    def __init__(self, shape: Sequence[int], read: Callable[[slice], Tensor]) -> None:
        self._shape, self._read = shape, read

    def __len__(self) -> int:
        return self._shape[0]

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(len(self))
        if stop <= start:
            return torch.empty(0, *self._shape[1:])
        # Reading takes several times a result's memory, so a tall one is filled piece by piece.
        height = rows_at_once(self._shape)
        first = self._read(slice(start, min(start + height, stop)))
        if len(first) == stop - start:
            return first
        found = first.new_empty(stop - start, *self._shape[1:])
        found[:height] = first
        for at in range(start + height, stop, height):
            found[at - start : at - start + height] = self._read(slice(at, min(at + height, stop)))
        return found


def reshaped(source: MatmulRows, shape: Sequence[int]) -> MatmulRows:
    """The same values in another shape. It keeps the source's last rows, which may hold many of its own."""
    if isinstance(source, Tensor) and source.is_contiguous():
        return source.reshape(*shape)
    size, source_size = math.prod(shape[1:]), math.prod(shape) // len(source)
    last: list[tuple[int, int, Tensor]] = [(0, 0, torch.empty(0))]

    def read(rows: slice) -> Tensor:
        start, stop = rows.start * size, rows.stop * size
        low, high, flat = last[0]
        if not low <= start < stop <= high:
            low, high = start - start % source_size, stop + -stop % source_size
            flat = source[low // source_size : high // source_size].reshape(-1)
            last[0] = low, high, flat
        return flat[start - low : stop - low].reshape(-1, *shape[1:])

    return RowReader(shape, read)
