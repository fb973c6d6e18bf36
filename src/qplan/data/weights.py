"""A weight at less than 32 bits: what the quantiser makes, and every back end stores in its own layout."""

from dataclasses import dataclass

import numpy as np

from qplan.data import rotation
from qplan.data.target import Precision

GROUP = 32  # neighbouring values of a row that share a scale
RUN = 256  # the same at most, where TVM multiplies fp16 weights as 16-bit integers
CODES = {"int8": (-127, 127), "int4": (-8, 7)}  # the least and the greatest
# For a row with one scale. x86 without VNNI adds two uint8 × int8 products in 16 bits: 2 × 255 × 64 at most.
ROW_CODES = (-64, 64)
# The greatest code of a key or value that TVM holds as integers. 14 bits leave room for their sums in int32.
CACHE_CODES = {"int8": 127, "int16": 8191}
BITS = {"fp32": 32, "fp16": 16, "int8": 8, "int4": 4}


def stored_bytes(rows: int, columns: int, precision: Precision, group: int = GROUP) -> int:
    """Of a matrix with its scales, before any padding that a back end adds."""
    scales = 2 * -(-columns // group) if precision in CODES else 0
    return rows * (-(-columns * BITS[precision] // 8) + scales)


@dataclass(frozen=True)
class Grid:
    """The values of an integer activation: `(code - zero) * scale`, for codes from 0 to 255."""

    scale: float
    zero: int


@dataclass(frozen=True, eq=False)
class Narrow:
    """The weight as a matrix, with a row for each output: `weight.reshape(len(weight), -1)`."""

    precision: Precision
    codes: np.ndarray  # [rows, columns]: float16 for fp16, else int8 within CODES
    scales: np.ndarray | None = None  # float16 [rows, groups], of either sign; None for fp16
    group: int = GROUP  # or `columns`, for integer activations. A row's last group may be short
    rotated: bool = False  # the codes are those of its rotated rows, in groups of `rotation.run_for`

    @property
    def bytes(self) -> int:
        return stored_bytes(len(self.codes), self.codes.shape[1], self.precision, self.group)

    def widen(self) -> np.ndarray:
        """The float32 matrix that it stands for."""
        matrix = self.codes.astype(np.float32)
        if self.scales is not None:
            scales, whole = self.scales.astype(np.float32), matrix.shape[1] // self.group
            edge = whole * self.group
            groups = matrix[:, :edge].reshape(len(matrix), whole, self.group)  # a view
            groups *= scales[:, :whole, None]
            matrix[:, edge:] *= scales[:, -1:]
        if self.rotated:
            return (matrix.reshape(-1, rotation.BLOCK) @ rotation.matrix().T).reshape(matrix.shape)
        return matrix
