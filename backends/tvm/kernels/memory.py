"""Keys and values, packed for the register tile so that both steps of attention are plain products.

Keys are [slots, kv_heads, blocks, size, panel], and values [slots, kv_heads, blocks * panel, padded size]. At
int8, [slots, kv_heads, 2, blocks * panel] holds the scale of each key and of each value.
"""

from dataclasses import dataclass

from tvm import tirx

from qplan.backends.tvm.isa import Isa
from qplan.backends.tvm.kernels.builder import Buffer, Expr, Kernel, cast, ceil_div, view
from qplan.backends.tvm.kernels.functions import across_lanes, magnitude_bits, rounded
from qplan.data.stage import Cache, StageGraph

_DTYPES = {"fp32": "float32", "fp16": "float16", "int8": "int8"}
_LARGEST_CODE = 127
Shape = tuple[Expr, ...]


def cache_buffers(cache: Cache, stage: StageGraph, isa: Isa) -> list[tuple[str, Shape]]:
    """The type and shape of each buffer, for one slot."""
    keys, values = shapes(cache.kv_heads, stage.max_context, cache.head_size, cache.head_size, isa)
    dtype = _DTYPES[stage.cache_precision]
    scales = [("float32", (cache.kv_heads, 2, values[1]))] if dtype == "int8" else []
    return [(dtype, keys), (dtype, values), *scales]


def shapes(heads: int, length: Expr, key_size: int, value_size: int, isa: Isa) -> tuple[Shape, Shape]:
    blocks = ceil_div(length, 2 * isa.panel) * 2  # decoding scores two at a time
    padded = ceil_div(value_size, isa.lanes) * isa.lanes
    return (heads, blocks, key_size, isa.panel), (heads, blocks * isa.panel, padded)


@dataclass(frozen=True)
class Memory:
    """Addressed by `stream`: one KV head of one slot."""

    k: Kernel
    keys: Buffer
    values: Buffer
    scales: Buffer | None = None

    def blank(self) -> tuple[Buffer, Buffer]:
        """A key and a value to fill in, in whole vectors."""
        sizes = self.keys.shape[3], self.values.shape[3]
        key, value = (self.k.zeros(ceil_div(size, self.k.isa.lanes)) for size in sizes)
        return key, value

    def write(self, stream: Expr, position: Expr, key: Buffer, value: Buffer) -> None:
        k, (_, _, blocks, size, panel), (_, _, capacity, padded) = self.k, self.keys.shape, self.values.shape
        key, value = (
            self._narrow(part, self._scale(stream, side, position)) for side, part in enumerate((key, value))
        )
        first = k.let((stream * blocks + position // panel) * size * panel + position % panel)
        with k.loop(0, size) as d:
            self.keys.store(first + d * panel, key.load(d))
        row = k.let((stream * capacity + position) * padded)
        k.spans(padded, lambda d, span: self.values.store(row + d, value.load(d, span)))

    def scaled(self, stream: Expr, side: int, position: Expr, vector: Expr) -> Expr:
        """Times the scales of the keys (side 0) or values (side 1) from `position` on."""
        if self.scales is None:
            return vector
        return vector * self.scales.load(self._scale(stream, side, position), self.k.isa.lanes)

    def _scale(self, stream: Expr, side: int, position: Expr) -> Expr:
        return (stream * 2 + side) * self.values.shape[2] + position

    def _narrow(self, row: Buffer, scale: Expr) -> Buffer:
        k, size, lanes, dtype = self.k, row.shape[0], self.k.isa.lanes, self.keys.dtype
        narrow = k.local(size, dtype)
        if self.scales is None:
            k.spans(size, lambda d, span: narrow.store(d, cast(row.load(d, span), dtype)))
            return narrow
        bits = k.local(lanes, "int32")
        bits.store(0, k.vector(tirx.const(0, "int32")))
        k.spans(size, lambda d, n: bits.store(0, tirx.max(bits.load(0, n), magnitude_bits(row.load(d, n)))))
        largest = k.let(view(across_lanes("smax", bits.load(0, lanes)), "float32"))
        self.scales.store(scale, largest * (1 / _LARGEST_CODE))
        k.spans(
            size, lambda d, n: narrow.store(d, cast(rounded(row.load(d, n), largest, _LARGEST_CODE), dtype))
        )
        return narrow
