"""The tensors of a GGUF file as lazy weights. The `gguf` package decodes their blocks."""

import functools
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from qplan.data.file_format import FileFormat
from qplan.data.formats import FormatName
from qplan.errors import QplanError
from qplan.passes.lazy import LazyWeight
from qplan.passes.load.gguf_file.header import TensorEntry
from qplan.passes.load.lazy_checkpoint import check_unchanged, stamp_of
from qplan.passes.load.packed import Packed, packed_weight, stand_in

_FLOATS = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}
# A block of these is a scale, and 32 integers that the format holds.
_EXACT: dict[Kind, FormatName] = {
    Kind.Q4_0: "int4",
    **dict.fromkeys((Kind.Q5_0, Kind.Q8_0, Kind.IQ4_NL, Kind.MXFP4), "int8"),
}
_UNIT_EXPONENT = 128  # MXFP4's scale is a power of two, which at this byte leaves the integers as they are


class Tensors:
    """Matrices stay in the file. With `hollow`, for a plan, they and the vectors have no values."""

    def __init__(self, path: Path, place: str, entries: dict[str, TensorEntry], hollow: bool) -> None:
        self._path, self._stamp, self._entries, self._hollow = (
            path.absolute(),
            stamp_of(path),
            entries,
            hollow,
        )
        self.names, self.unused = tuple(entries), set(entries)
        for name, entry in entries.items():
            if not _is_decodable(entry.kind):
                raise QplanError(
                    f"{place}: {name[:100]!r} is of the type {entry.kind.name}, which the gguf package cannot"
                    " decode; give another quantisation of the model, such as Q4_0 or Q8_0"
                )

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def shape(self, name: str) -> tuple[int, ...]:
        return self._entries[name].shape

    def take(self, name: str) -> Tensor:
        entry = self._entries[name]
        self.unused.discard(name)
        if len(entry.shape) == 1:
            return torch.ones(entry.shape) if self._hollow else self.settings(name)
        if dtype := _FLOATS.get(entry.kind):
            if self._hollow:  # the number needs all of its type's digits, so it is planned at that size
                return torch.tensor(1 + torch.finfo(dtype).eps).expand(entry.shape)
            return LazyWeight(entry.shape, lambda: torch.from_numpy(self._bytes(entry)).view(dtype))
        values, size = gguf.GGML_QUANT_SIZES[entry.kind]
        form = FileFormat((entry.kind.name,), 8 * size / values, _EXACT.get(entry.kind))
        if self._hollow:
            return stand_in(entry.shape, form)
        return packed_weight(entry.shape, form, lambda: _Blocks(self._bytes(entry), entry.kind))

    def settings(self, name: str) -> Tensor:
        """A vector's values, which even a plan gets."""
        self.unused.discard(name)
        entry = self._entries[name]
        return _Blocks(self._bytes(entry), entry.kind).values(slice(None)).clone()

    def _bytes(self, entry: TensorEntry) -> np.ndarray:
        """Mapped afresh each time, so that its pages leave this process when the array is dropped."""
        check_unchanged(self._path, self._stamp)
        mapped = np.memmap(self._path, np.uint8, "c", entry.offset, entry.bytes)
        return np.asarray(mapped).reshape(*entry.shape[:-1], -1)


class _Blocks(Packed):
    def __init__(self, content: np.ndarray, kind: Kind) -> None:
        self._content, self._kind = content, kind

    def values(self, rows: slice) -> Tensor:
        return self._decoded(self._content[rows])

    def quants(self, rows: slice) -> Tensor:
        """The values, were every scale 1."""
        blocks = self._blocks(rows).copy()
        if self._kind == Kind.MXFP4:
            blocks[..., 0] = _UNIT_EXPONENT
        else:
            blocks[..., :2] = np.ones(1, np.float16).view(np.uint8)
        return self._decoded(blocks.reshape(*blocks.shape[:-2], -1)).to(torch.int8)

    def scales(self, rows: slice) -> Tensor:
        if self._kind == Kind.MXFP4:
            found = np.ldexp(np.float32(1), self._blocks(rows)[..., 0].astype(np.int32) - _UNIT_EXPONENT)
        else:
            found = self._blocks(rows)[..., :2].copy().view(np.float16)[..., 0]
        return torch.from_numpy(found).repeat_interleave(gguf.GGML_QUANT_SIZES[self._kind][0], -1)

    def _blocks(self, rows: slice) -> np.ndarray:
        found = self._content[rows]
        return found.reshape(*found.shape[:-1], -1, gguf.GGML_QUANT_SIZES[self._kind][1])

    def _decoded(self, content: np.ndarray) -> Tensor:
        with np.errstate(invalid="ignore", over="ignore"):  # the quantiser names a weight that holds NaN
            return torch.from_numpy(gguf.dequantize(content, self._kind))


@functools.cache
def _is_decodable(kind: Kind) -> bool:
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True
