"""A matrix of a quantised file as a lazy weight, which is unpacked a few rows at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from qplan.data.file_format import FileFormat
from qplan.passes.lazy import FileEncoding, LazyWeight, rows_at_once


class Packed(ABC):
    """An open matrix. Each method gives those rows of its first axis, with a number for each value."""

    @abstractmethod
    def quants(self, rows: slice) -> Tensor:
        """Less their zero points."""

    @abstractmethod
    def scales(self, rows: slice) -> Tensor: ...

    def values(self, rows: slice) -> Tensor:
        return self.quants(rows).float() * self.scales(rows)


def packed_weight(shape: tuple[int, ...], form: FileFormat, opener: Callable[[], Packed]) -> LazyWeight:
    def lazy(part: str, encoding: FileEncoding | None = None) -> LazyWeight:
        return LazyWeight(shape, lambda: _Rows(shape, getattr(opener(), part)), encoding)

    return lazy("values", FileEncoding(form, (lazy("quants"), lazy("scales")) if form.exact else ()))


def stand_in(shape: tuple[int, ...], form: FileFormat) -> LazyWeight:
    """For a plan: it has the format, and reads no file. Its one number needs all 32 bits."""
    return LazyWeight(shape, lambda: torch.tensor(1 + 2.0**-23).expand(shape), FileEncoding(form))


class _Rows:
    def __init__(self, shape: tuple[int, ...], read: Callable[[slice], Tensor]) -> None:
        self._shape, self._read = shape, read

    def __len__(self) -> int:
        return self._shape[0]

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(len(self))
        if stop <= start:
            return torch.empty(0, *self._shape[1:])
        # Unpacking takes several times a result's memory, so a tall one is filled piece by piece.
        height = rows_at_once(self._shape)
        first = self._read(slice(start, min(start + height, stop)))
        if len(first) == stop - start:
            return first
        found = first.new_empty(stop - start, *self._shape[1:])
        found[:height] = first
        for at in range(start + height, stop, height):
            found[at - start : at - start + height] = self._read(slice(at, min(at + height, stop)))
        return found
