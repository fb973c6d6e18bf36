"""The formats that weights are stored in, one row each. A KV cache takes one of those that hardware has."""

from collections import ChainMap
from dataclasses import dataclass
from typing import Literal

# The number types of hardware: those of a data sheet's rates, of arithmetic, and of a KV cache.
Precision = Literal["fp32", "fp16", "int8", "int4"]
FormatName = Literal["fp32", "fp16", "bf16", "int8", "int4"]  # the rows of FORMATS
StoredName = FormatName | Literal["lut3", "lut4", "lut5", "lut6"]  # and of LOOKUP_FORMATS

GROUP = 32  # neighbouring values of a row that share a scale
_SCALE_BITS = 16


@dataclass(frozen=True)
class WeightFormat:
    """How a matrix is stored: as floats, or as integers with a float16 scale for each group of a row."""

    name: StoredName
    bits: int  # of a value, without its scale
    rate: Precision  # the data sheet's figure that its matmuls are costed against
    cache: Precision = "fp16"  # the KV cache that goes with it, unless the user states one
    wider: FormatName | None = None  # for its sensitive matrices, and for a model that it harms too much
    float_type: str = "float16"  # of 16-bit floats, as PyTorch and NumPy name it
    # The rest is for integers.
    quant_range: tuple[int, int] | None = None  # the least and the greatest
    group: int = GROUP  # a multiple of GROUP
    # The quantised values that a group's largest one is tried at. Past `quant_range`, it is clipped.
    peaks: tuple[float, ...] = ()
    # Likewise in the longer groups of rotated rows, which gain more from clipping.
    rotated_peaks: tuple[float, ...] = ()
    spare_share: float = 0.0  # of the matrices' bytes, that may be added to keep sensitive ones `wider`
    # A rotated matrix gets lookup tables of as many bits or more instead, within the format's own bytes.
    tabled: bool = False
    # The only integers that it holds, ascending, if its codes index a lookup table. Then also their
    # mean squared error on normal values, as a share of the variance.
    levels: tuple[int, ...] = ()
    levels_error: float = 0.0

    @property
    def lossy(self) -> bool:
        return self.bits < 32

    @property
    def integer(self) -> bool:
        return self.quant_range is not None

    @property
    def rotates(self) -> bool:
        """Whether its rows may be rotated before rounding, for an engine that has kernels for that."""
        return self.tabled or bool(self.rotated_peaks)

    @property
    def limits(self) -> tuple[int, int]:
        assert self.quant_range, f"{self.name} holds floats"
        return self.quant_range

    @property
    def label(self) -> str:
        """For users, to whom any integers of 4 bits are int4."""
        return f"int{self.bits}" if self.integer else self.name

    @property
    def distortion(self) -> float:
        """The mean squared error of rounding a standard normal value. Even levels span about ±3."""
        return self.levels_error or (3 / self.limits[0]) ** 2 / 12 if self.integer else 0.0

    @property
    def mean_bits(self) -> float:
        """Of a value, with its share of a scale."""
        return self.bits + self.integer * _SCALE_BITS / self.group

    def bytes(self, rows: int, columns: int, group: int | None = None) -> int:
        """Of a matrix with its scales, before any padding that a back end adds."""
        scales = -(-columns // (group or self.group)) if self.integer else 0
        return rows * (-(-columns * self.bits // 8) + scales * _SCALE_BITS // 8)


_ROWS = (  # widest first
    WeightFormat("fp32", 32, "fp32", cache="fp32"),
    WeightFormat("fp16", 16, "fp16", wider="fp32"),
    WeightFormat("bf16", 16, "fp16", wider="fp32", float_type="bfloat16"),
    WeightFormat(
        "int8",
        8,
        "int8",
        wider="fp16",
        quant_range=(-127, 127),
        peaks=(-127.0, -126.0, -125.0),
        rotated_peaks=(-127.0, -126.0, -125.0),
        spare_share=0.02,
    ),
    WeightFormat(
        "int4",
        4,
        "int4",
        wider="int8",
        quant_range=(-8, 7),
        peaks=(-7.3, -7.9, -8.5, -9.1),
        spare_share=0.10,
        tabled=True,
    ),
)
FORMATS: dict[str, WeightFormat] = {row.name: row for row in _ROWS}


def _lookup(name: StoredName, upper: tuple[int, ...], error: float, peak: float) -> WeightFormat:
    """`upper`: half of the levels. The others are their complements, so a code's top bit is a sign.

    `peak`: where the largest of a rotated run is best put, as a share of the least level.
    """
    levels = (*(~level for level in reversed(upper)), *upper)
    return WeightFormat(
        name,
        len(upper).bit_length(),
        "int8",
        quant_range=(levels[0], levels[-1]),
        peaks=tuple(levels[0] * share for share in (0.86, 0.93, 1.0, 1.08)),
        rotated_peaks=tuple(levels[0] * peak * share for share in (0.87, 0.93, 1.0, 1.07, 1.15)),
        levels=levels,
        levels_error=error,
    )


# The compiler chooses these, where an engine has kernels for them; no user names one. The levels are the
# integers with the least error on normal values, within 5% of Lloyd and Max's real ones but for 8% at 6 bits.
# They span at most 7 bits, and fewer where that costs under 1%, so that AVX2 can add products in 16 bits.
_LOOKUP_ROWS = (  # narrowest first
    _lookup("lut3", (1, 4, 8, 13), 0.0348, 1.35),
    _lookup("lut4", (1, 4, 7, 10, 13, 17, 22, 29), 0.00959, 1.07),
    _lookup("lut5", (1, 4, 7, 10, 13, 16, 19, 22, 25, 28, 32, 36, 41, 46, 53, 63), 0.00257, 0.97),
    _lookup("lut6", (*range(20), 21, 23, 25, 27, 29, 31, 33, 36, 39, 43, 48, 56), 0.000697, 0.9),
)
LOOKUP_FORMATS: dict[str, WeightFormat] = {row.name: row for row in _LOOKUP_ROWS}
STORED = ChainMap(FORMATS, LOOKUP_FORMATS)
BITS_RANGE = (3, 8)  # of a workload's mean `bits`
CACHE_TYPES: tuple[Precision, ...] = ("fp32", "fp16", "int8")  # that some engine holds, widest first


def bits_of(name: str) -> int:
    """A key for `min` and `max` over formats or cache types."""
    return STORED[name].bits


def narrower(than: str) -> list[WeightFormat]:
    """Those with fewer bits, widest first."""
    return [row for row in FORMATS.values() if row.bits < bits_of(than)]
