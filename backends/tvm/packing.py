"""Lays a matrix out as panels: runs of rows that a register tile reads as one stream.

A float matrix is [panels, columns, panel]. An integer one is bytes, [panels, groups, block]. A block is the
panel's float16 scales and then its codes, [GROUP / depth, panel, depth]. At 4 bits, each two steps of that
first axis share their bytes, the earlier in the low half.
"""

from typing import NamedTuple

import numpy as np

from qplan.data.target import Precision
from qplan.data.weights import GROUP, Narrow


class Layout(NamedTuple):
    precision: Precision
    depth: int = 1  # neighbouring codes of a row that lie side by side
    unsigned: bool = False

    @property
    def integer(self) -> bool:
        return self.precision in ("int8", "int4")

    @property
    def offset(self) -> int:
        """What is added to each code."""
        return 8 if self.precision == "int4" else 128 * self.unsigned


def pack_floats(matrix: np.ndarray, panel: int) -> np.ndarray:
    return _padded(matrix, panel, 1).reshape(-1, panel, matrix.shape[1]).transpose(0, 2, 1)


def pack_integers(weight: Narrow, layout: Layout, panel: int) -> np.ndarray:
    assert weight.scales is not None
    codes: np.ndarray = _padded(weight.codes, panel, GROUP).view(np.uint8) + np.uint8(layout.offset)
    panels, groups = len(codes) // panel, codes.shape[1] // GROUP
    codes = codes.reshape(panels, panel, groups, -1, layout.depth).transpose(0, 2, 3, 1, 4)
    if layout.precision == "int4":
        codes = codes[:, :, 0::2] | codes[:, :, 1::2] << 4
    scales = _padded(np.broadcast_to(weight.scales, (len(weight.scales), groups)), panel, 1)
    scales = np.ascontiguousarray(scales.reshape(panels, panel, groups).transpose(0, 2, 1))
    return np.concatenate([scales.view(np.uint8), codes.reshape(panels, groups, -1)], 2)


def _padded(matrix: np.ndarray, *multiples: int) -> np.ndarray:
    widths = [(0, -size % multiple) for size, multiple in zip(matrix.shape, multiples, strict=True)]
    return np.pad(matrix, widths) if any(after for _, after in widths) else matrix
