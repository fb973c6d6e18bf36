"""Lays a matrix out as panels: runs of rows that a register tile multiplies together.

A panel is a sequence of units. For floats a unit is one column, and for 16-bit integers two. For narrower
ones it is the bytes of one group: the float16 scales, and then the integers as [GROUP / depth, panel, depth].
Rotated weights have far fewer scales, and keep them apart.

Under 8 bits, each eight steps of that first axis share one plane of [panel, depth] bytes for each bit:

- Four planes hold the low four bits of two steps each, the earlier in the low half.
- Each further plane holds one more bit of all eight, the earliest in the lowest place.
- At 3 bits, the fourth plane is spread over the top bit of each half of the other three.

The units of all the panels are dealt out in turn to a few streams, giving [streams, units / streams, unit].
Reading them in order then keeps several of the CPU's prefetchers busy, where one stream would starve a core.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qplan.data.formats import GROUP, STORED, StoredName, WeightFormat
from qplan.data.weights import RUN, QuantisedWeight, codes_of

STREAMS = 4  # of floats, whose loops are unrolled so that each has instructions of its own
OCTET = 8  # steps whose codes share their bytes
LONGEST_WEIGHTS = 65535  # the Euclidean length of a run of 16-bit integers, at most


class Layout(NamedTuple):
    precision: StoredName
    depth: int = 1  # neighbouring integers of a row that lie side by side
    unsigned: bool = False
    run: int = 0  # the integers that share a scale, if they are rotated

    @property
    def format(self) -> WeightFormat:
        return STORED[self.precision]

    @property
    def integer(self) -> bool:
        return self.format.integer

    @property
    def paired(self) -> bool:
        return self.precision == "fp16" and self.depth == 2

    @property
    def offset(self) -> int:
        """What is added to each integer."""
        biased = self.unsigned or (self.format.bits < 8 and not self.format.levels)
        return biased << self.format.limits[1].bit_length()


def pack_floats(matrix: np.ndarray, panel: int, run: int) -> np.ndarray:
    """`run` columns are read in one loop, which is unrolled over the streams."""
    streams = math.gcd(run, STREAMS)
    units = _padded(matrix, panel, 1).reshape(-1, panel, matrix.shape[1] // streams, streams)
    return units.transpose(3, 0, 2, 1).reshape(streams, -1, panel)


def run_length(columns: int) -> int:
    """Of the runs of 16-bit integers in a row: the longest that pads it least. AMX needs multiples of 64."""
    lengths = range(RUN, RUN // 2 - 1, -16) if columns > RUN else [columns + -columns % 16]
    return min(lengths, key=lambda length: (-columns % length, length % 64 > 0))


def pair_scales(matrix: np.ndarray, panel: int) -> np.ndarray:
    """A power of two for each row, so that all but its smallest weights are integers as they stand."""
    length = run_length(matrix.shape[1])
    return np.concatenate([_pair_scales(tile, length) for tile in _tiles(matrix, panel, length)])


def _pair_scales(tile: np.ndarray, length: int) -> np.ndarray:
    runs = tile.astype(np.float32).reshape(len(tile), -1, length)
    longest = np.sqrt(np.einsum("ijk,ijk->ij", runs, runs).max(1)) / (LONGEST_WEIGHTS - length)
    largest = np.maximum(runs.max((1, 2)), -runs.min((1, 2))) / 32767
    return np.ldexp(np.float32(1), np.frexp(np.maximum(longest, largest))[1])


def pack_pairs(matrix: np.ndarray, scales: np.ndarray, panel: int) -> np.ndarray:
    length = run_length(matrix.shape[1])
    quants = np.empty((len(scales), matrix.shape[1] + -matrix.shape[1] % length), np.int16)
    for index, tile in enumerate(_tiles(matrix, panel, length)):
        rows = slice(index * panel, (index + 1) * panel)
        quants[rows] = np.rint(tile / scales[rows, None])
    return pack_floats(quants.view(np.int32), panel, length // 2)


def _tiles(matrix: np.ndarray, panel: int, length: int) -> Iterator[np.ndarray]:
    """Each panel, padded. A whole matrix in float32 would take gigabytes."""
    return (_padded(matrix[start : start + panel], panel, length) for start in range(0, len(matrix), panel))


def pack_integers(weight: QuantisedWeight, layout: Layout, panel: int, streams: int) -> np.ndarray:
    assert weight.scales is not None
    quants = weight.quants.view(np.uint8)
    codes = codes_of(quants, weight.precision) if weight.format.levels else quants + np.uint8(layout.offset)
    codes = _padded(codes, panel, GROUP)
    panels, groups = len(codes) // panel, codes.shape[1] // GROUP
    # The `depth` bytes that stay together move as one number.
    steps = np.ascontiguousarray(codes).view(f"u{layout.depth}").reshape(panels, panel, -1).swapaxes(1, 2)
    octets = np.ascontiguousarray(steps).view(np.uint8).reshape(-1, OCTET, panel * layout.depth)
    del quants, codes, steps
    units = _planes(octets, weight.format.bits).reshape(panels, groups, -1)
    if not layout.run:
        scales = by_panel(np.broadcast_to(weight.scales, (len(weight.scales), groups)), panel)
        units = np.concatenate([scales.view(np.uint8), units], 2)
    size = units.shape[-1]
    return _padded(units.reshape(-1, size), streams, 1).reshape(-1, streams, size).swapaxes(0, 1)


def _planes(octets: np.ndarray, bits: int) -> np.ndarray:
    """Codes of [count, OCTET, width] as [count, bits, width]."""
    if bits == 8:
        return octets
    planes = np.zeros((len(octets), max(bits, 4), octets.shape[2]), np.uint8)
    for step in range(OCTET):
        planes[:, step // 2] |= (octets[:, step] & 15) << 4 * (step % 2)
        for bit in range(4, bits):
            planes[:, bit] |= (octets[:, step] >> bit & 1) << step
    if bits == 3:
        for bit in range(3):
            planes[:, bit] |= (planes[:, 3] >> bit & 0x11) << 3
    return planes[:, :bits]


def by_panel(scales: np.ndarray, panel: int) -> np.ndarray:
    """[rows, groups] as [panels, groups, panel]."""
    return np.ascontiguousarray(_padded(scales, panel, 1).reshape(-1, panel, scales.shape[1]).swapaxes(1, 2))


def _padded(matrix: np.ndarray, *multiples: int) -> np.ndarray:
    widths = [(0, -size % multiple) for size, multiple in zip(matrix.shape, multiples, strict=True)]
    return np.pad(matrix, widths) if any(after for _, after in widths) else matrix
