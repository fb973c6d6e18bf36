"""A matrix of a quantised file as a lazy weight, which is unpacked a few rows at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from qplan.data.file_format import FileFormat
from qplan.passes.lazy import FileEncoding, LazyWeight
from qplan.passes.rows import RowReader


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
        return LazyWeight(shape, lambda: RowReader(shape, getattr(opener(), part)), encoding)

    return lazy("values", FileEncoding(form, (lazy("quants"), lazy("scales")) if form.exact else ()))


def stand_in(shape: tuple[int, ...], form: FileFormat) -> LazyWeight:
    """For a plan: it has the format, and reads no file. Its one number needs all 32 bits."""
    return LazyWeight(shape, lambda: torch.tensor(1 + 2.0**-23).expand(shape), FileEncoding(form))
