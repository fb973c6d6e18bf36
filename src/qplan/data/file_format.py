"""The form in which a model's own file holds a matrix, where that file is quantised already."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from qplan.data.formats import FORMATS, FormatName, bits_of

_MOST_GROWTH = 1.6  # of a matrix's bytes, to keep it exact unasked: 5 bits may become 8, and 4 may not


@dataclass(frozen=True)
class FileFormat:
    labels: tuple[str, ...]  # as its makers name it, such as Q4_K. Several for a joined matrix
    bits: float  # of a value, with its share of the scales
    exact: FormatName | None = None  # the narrowest of qplan's formats that holds its integers and scales
    has_compact_parts: bool = False

    @property
    def compact(self) -> FormatName | None:
        """`exact`, unless that would make the matrix much larger than it is. Few engines go below int4."""
        most = max(_MOST_GROWTH * self.bits, FORMATS["int4"].mean_bits)
        fits = self.exact and FORMATS[self.exact].mean_bits <= most
        return self.exact if fits or self.has_compact_parts else None

    @property
    def inexact(self) -> Self:
        """Of a matrix that is computed from this one, and so has other values."""
        return replace(self, exact=None)


FLOATS = FileFormat((), 16)  # of a matrix that the file's quantiser left alone


def joined(parts: Sequence[tuple[FileFormat, int]]) -> FileFormat:
    """Of a matrix that is put together from others. Each comes with its number of values."""
    labels = tuple(sorted({label for part, _ in parts for label in part.labels}))
    bits = sum(part.bits * count for part, count in parts) / max(1, sum(count for _, count in parts))
    exact = [part.exact for part, _ in parts if part.exact]
    widest = max(exact, key=bits_of) if len(exact) == len(parts) else None
    return FileFormat(labels, bits, widest, all(part.compact for part, _ in parts))
