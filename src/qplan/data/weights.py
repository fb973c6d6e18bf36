"""A quantised weight: what the quantiser makes, and every back end stores in its own layout."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from qplan.data import rotation
from qplan.data.formats import GROUP, STORED, StoredName, WeightFormat

RUN = 256  # values that share a scale at most, where TVM multiplies fp16 weights as 16-bit integers
HALF_CHAIN = 32  # products that TVM sums in float16 on Arm, before the sum joins a float32 total
# For a row with one scale. x86 without VNNI adds two uint8 × int8 products in 16 bits: 2 × 255 × 64 at most.
ROW_QUANT_RANGE = (-64, 64)
# The limit of a key or value that TVM holds as an integer. 14 bits leave room for their sums in int32.
CACHE_QUANT_MAX = {"int8": 127, "int16": 8191}
_SCALABLE = (2.0**-50, 2.0**50)  # a row's peak, where float32 holds its square and its scale
# How far a row's peak may lie above its ordinary weights, and a column from the median one. Either costs 1%.
_PEAK_OCTAVES, _COLUMN_OCTAVES = 10, 6


@dataclass(frozen=True)
class QuantParams:
    """The values of an integer activation: `(q - zero) * scale`, for q from 0 to 255."""

    scale: float
    zero: int


@dataclass(frozen=True, eq=False)
class Deferred:
    """A matrix that is in memory only while what `load` returns is in use."""

    shape: tuple[int, ...]
    load: Callable[[], np.ndarray]


@dataclass(frozen=True, eq=False)
class QuantisedWeight:
    """The weight as a matrix, with a row for each output: `weight.reshape(len(weight), -1)`."""

    precision: StoredName
    values: np.ndarray | Deferred  # [rows, columns]: int8 among the format's levels, or its floats
    scales: np.ndarray | None = None  # float16 [rows, groups], of either sign; None for floats
    group: int = GROUP  # or `columns`, for integer activations. A row's last group may be short
    rotated: bool = False  # the integers are those of its rotated rows, in groups of `rotation.run_for`
    unrounded: bool = False  # the integers and scales are those of a file that was quantised already

    @property
    def format(self) -> WeightFormat:
        return STORED[self.precision]

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.values.shape
        return rows, columns

    @property
    def quants(self) -> np.ndarray:
        """The values, in memory. Holding on to those of every matrix would take the whole model's."""
        return self.values.load() if isinstance(self.values, Deferred) else self.values

    @property
    def bytes(self) -> int:
        return self.format.bytes(*self.shape, self.group)

    @functools.cached_property
    def has_outliers(self) -> bool:
        """Of 16-bit floats: whether one scale for a row, or a run of its input, would lose the small values.

        A column unlike the others meets inputs unlike the others. A float's bits rise as its logarithm does,
        so their mean is that of an ordinary weight, whatever the outliers.
        """
        floats, by_column = self.quants, np.zeros(self.shape[1])
        matrix, octave = floats.view(np.uint16), 2 ** ml_dtypes.finfo(floats.dtype).nmant
        for start in range(0, len(matrix), 256):
            bits = matrix[start : start + 256] & 0x7FFF
            ordinary = bits.sum(1, np.int64) / np.maximum(np.count_nonzero(bits, 1), 1)
            peaks = bits.max(1)
            sizes = peaks[peaks > 0].view(floats.dtype).astype(np.float32)
            if (peaks - ordinary).max() > _PEAK_OCTAVES * octave or (sizes != sizes.clip(*_SCALABLE)).any():
                return True
            # A zero lies far lower in bfloat16 than in float16, and a few must not mark their column.
            floor = np.maximum(ordinary - _PEAK_OCTAVES * octave, 0).astype(np.uint16)
            by_column += np.maximum(bits, floor[:, None]).sum(0, np.uint32)
        return bool(np.abs(by_column - np.median(by_column)).max() > _COLUMN_OCTAVES * octave * len(matrix))

    def widen(self) -> np.ndarray:
        """The float32 matrix that it stands for."""
        matrix = self.quants.astype(np.float32)
        if self.scales is not None:
            scales, whole = self.scales.astype(np.float32), matrix.shape[1] // self.group
            edge = whole * self.group
            groups = matrix[:, :edge].reshape(len(matrix), whole, self.group)  # a view
            groups *= scales[:, :whole, None]
            matrix[:, edge:] *= scales[:, -1:]
        if self.rotated:
            return (matrix.reshape(-1, rotation.BLOCK) @ rotation.matrix().T).reshape(matrix.shape)
        return matrix


def codes_of(quants: np.ndarray, precision: StoredName) -> np.ndarray:
    """The uint8 that stands for each level of a lookup table: its sign in the top bit, over its rank."""
    levels, table = levels_by_code(precision), np.zeros(256, np.uint8)
    table[levels] = range(len(levels))
    return translated(quants, table)


def levels_by_code(precision: StoredName) -> list[int]:
    upper = [level for level in STORED[precision].levels if level >= 0]
    return [*upper, *(~level for level in upper)]


def translated(array: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Each byte through a table of 256. NumPy's own indexing would first widen them all to eight bytes."""
    found = bytearray(np.ascontiguousarray(array).data).translate(table.tobytes())
    return np.frombuffer(found, table.dtype).reshape(array.shape)


def compact(quants: np.ndarray, precision: StoredName) -> np.ndarray:
    """Quantised values as bytes, for keeping on disk. Up to 4 bits, the two halves share bytes."""
    flat, form = quants.reshape(-1).view(np.uint8), STORED[precision]
    if form.bits > 4:
        return flat
    flat, half = codes_of(flat, precision) if form.levels else flat, -(-len(flat) // 2)
    packed = flat[:half] & 15
    packed[: len(flat) - half] |= flat[half:] << 4
    return packed


def from_compact(load: Callable[[], np.ndarray], shape: tuple[int, ...], precision: StoredName) -> Deferred:
    """The integers whose `compact` form `load` gives."""

    def quants() -> np.ndarray:
        packed = load().view(np.int8)
        if STORED[precision].bits > 4:
            return packed.reshape(shape)
        levels = np.resize(np.array(levels_by_code(precision) or [*range(8), *range(-8, 0)], np.int8), 16)
        halves = np.empty((2, len(packed)), np.int8)
        for half, table in zip(halves, (np.tile(levels, 16), np.repeat(levels, 16)), strict=True):
            half[:] = translated(packed, table)
        return halves.reshape(-1)[: math.prod(shape)].reshape(shape)

    return Deferred(shape, quants)
