"""What all the quantised safetensors formats come to: codes, with a scale and a zero point for each block."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from qplan.data.file_format import FileFormat
from qplan.data.formats import FORMATS, GROUP, FormatName
from qplan.passes.load.packed import Packed

_INTEGERS: tuple[FormatName, ...] = ("int4", "int8")
_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12)  # twice the magnitudes of a 4-bit float, which makes them integers
FP4_RANGE = (-_E2M1[-1], _E2M1[-1])


@dataclass(frozen=True)
class Grid(Packed):
    """A value is `(code - zero) * scale`. Experts may be stacked ahead of the rows and columns."""

    label: str
    shape: tuple[int, ...]
    bits: int
    codes: Callable[[slice], Tensor]
    code_range: tuple[int, int] | None  # None for floats
    steps: Tensor  # the scales, as [..., blocks down, blocks across]
    block: tuple[int, int]
    zeros: Tensor | None = None  # shaped like the scales
    columns: Tensor | None = None  # each one's block across, where those are not runs of neighbours

    def check(self) -> None:
        """Raises `ValueError` unless the parts fit each other."""
        *experts, rows, columns = self.shape
        counts = *experts, math.ceil(rows / self.block[0]), math.ceil(columns / self.block[1])
        if self.steps.shape != counts or (self.zeros is not None and self.zeros.shape != counts):
            raise ValueError(f"its scales or zero points do not suit a matrix of {list(self.shape)}")
        if (own := self.columns) is not None and not (
            own.shape == (columns,) and 0 <= own.min() <= own.max() < counts[-1]
        ):
            raise ValueError("its g_idx does not give each column a group")

    @property
    def format(self) -> FileFormat:
        span = self.code_range
        if span and self.zeros is not None:
            span = span[0] - int(self.zeros.max()), span[1] - int(self.zeros.min())
        across = self._across()
        in_groups = torch.equal(across[::GROUP].repeat_interleave(GROUP)[: len(across)], across)
        return format_for(self.label, self.bits, self.block[0] * self.block[1], span if in_groups else None)

    def quants(self, rows: slice) -> Tensor:
        codes = self.codes(rows)
        return codes if self.zeros is None else codes.short() - self._spread(self.zeros.short(), rows)

    def scales(self, rows: slice) -> Tensor:
        return self._spread(self.steps, rows)

    def _across(self) -> Tensor:
        return torch.arange(self.shape[-1]) // self.block[1] if self.columns is None else self.columns.long()

    def _spread(self, by_block: Tensor, rows: slice) -> Tensor:
        down = torch.arange(self.shape[-2]) // self.block[0]
        found = by_block[down[rows]] if by_block.ndim == 2 else by_block[rows][..., down, :]
        if self.columns is not None:
            return found[..., self._across()]
        return found.repeat_interleave(self.block[1], -1)[..., : self.shape[-1]]


def format_for(label: str, bits: int, block_values: float, span: tuple[int, int] | None) -> FileFormat:
    """`span`: of the codes less their zero points, if they are integers that share scales as qplan's do."""

    def holds(name: FormatName) -> bool:
        half = 2 ** (FORMATS[name].bits - 1)
        return span is not None and -half <= span[0] and span[1] < half

    exact = next((name for name in _INTEGERS if holds(name)), None)
    scale_bits = 8 if "FP4" in label else 16
    return FileFormat((label,), bits + scale_bits / block_values, exact)


def unpacked(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields along the last axis, as uint8. Each word is filled from its lowest bit up."""
    content = words.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        fields = [(content >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
        return torch.stack(fields, -1).flatten(-2)[..., :count]
    starts, wide = torch.arange(count) * bits, F.pad(content, (0, 1)).int()
    pairs = wide[..., starts // 8] | wide[..., starts // 8 + 1] << 8
    return ((pairs >> (starts % 8).int()) & (2**bits - 1)).to(torch.uint8)


def doubled_fp4(content: Tensor) -> Tensor:
    """Twice the two 4-bit floats of each byte."""
    levels = torch.tensor([*_E2M1, *(-level for level in _E2M1)], dtype=torch.int8)
    return levels[unpacked(content, 4, 2 * content.shape[-1]).int()]


def as_scales(stored: Tensor) -> Tensor:
    """In a type that PyTorch computes with. A byte is the exponent of a power of two."""
    if stored.dtype == torch.uint8:
        return (stored.float() - 127).exp2()
    return stored.float() if stored.itemsize == 1 else stored
