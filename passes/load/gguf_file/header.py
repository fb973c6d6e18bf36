"""Reads a GGUF file's metadata and its table of tensors, and checks that the file is whole.

The `gguf` package has a reader, but it makes several arrays of each string. For Llama 3's vocabulary that
takes nine seconds and 600 MB, and it does not notice where a file ends too early.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType, Keys

from qplan.data.units import format_bytes
from qplan.errors import QplanError
from qplan.passes.load.formats import AGAIN

OTHER_FILE = "give the Hugging Face folder that it was made from"
_VERSIONS = (2, 3)
_NUMBERS = {  # as `struct` spells them
    GGUFValueType[name]: code
    for name, code in zip(
        "UINT8 INT8 UINT16 INT16 UINT32 INT32 UINT64 INT64 FLOAT32 FLOAT64 BOOL".split(),  # noqa: SIM905
        "BbHhIiQqfd?",
        strict=True,
    )
}
_MOST_AXES = 4
_MOST_ITEMS = 2**26  # of an array or a string, which may be a whole tokenizer.json


@dataclass(frozen=True)
class TensorEntry:
    """One tensor of the file."""

    shape: tuple[int, ...]  # in PyTorch's order
    kind: GGMLQuantizationType
    offset: int  # from the start of the file
    bytes: int


@dataclass(frozen=True)
class GgufHeader:
    metadata: dict[str, Any]
    tensors: dict[str, TensorEntry]


def read_header(path: Path, place: str) -> GgufHeader:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        try:
            return _parsed(_Cursor(content), place)
        except EOFError:
            raise QplanError(
                f"{place}: it ends inside its header, so it was cut short or is damaged; {AGAIN}"
            ) from None
        except ValueError as error:
            raise QplanError(f"{place}: its header is damaged ({error}); {AGAIN}") from None


class _Cursor:
    def __init__(self, content: mmap.mmap) -> None:
        self._content, self.size, self.at = content, len(content), 0

    def take(self, count: int) -> bytes:
        start, self.at = self.at, self.at + count
        if self.at > self.size:
            raise EOFError
        return self._content[start : self.at]

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(f"<{code}")))

    def count(self) -> int:
        if (found := int.from_bytes(self.take(8), "little")) > _MOST_ITEMS:
            raise ValueError(f"a length of {found} at byte {self.at - 8}")
        return found

    def text(self) -> str:
        return self.take(self.count()).decode(errors="replace")

    def value(self) -> Any:
        kind = GGUFValueType(*self.numbers("I"))
        if kind != GGUFValueType.ARRAY:
            return self._items(kind, 1)[0]
        return self._items(GGUFValueType(*self.numbers("I")), self.count())

    def _items(self, kind: GGUFValueType, count: int) -> list[Any]:
        if kind == GGUFValueType.ARRAY:
            raise ValueError(f"an array of arrays at byte {self.at}")
        if kind == GGUFValueType.STRING:
            return [self.text() for _ in range(count)]
        return [*self.numbers(_NUMBERS[kind], count)]


def _parsed(cursor: _Cursor, place: str) -> GgufHeader:
    _, version = cursor.numbers("I", 2)
    if version not in _VERSIONS:
        swapped = int.from_bytes(version.to_bytes(4, "little")) in _VERSIONS
        what = "big-endian" if swapped else f"of GGUF's version {version}"
        raise QplanError(
            f"{place}: it is {what}, and qplan reads little-endian files of versions 2 and 3; {OTHER_FILE}"
        )
    tensor_count, key_count = cursor.count(), cursor.count()
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        key = _new_name(cursor.text(), metadata)
        metadata[key] = cursor.value()
    if isinstance(parts := metadata.get(Keys.Split.LLM_KV_SPLIT_COUNT), int) and parts > 1:
        raise QplanError(
            f"{place}: it is one of {parts} parts of a model; join them with llama.cpp's"
            " `llama-gguf-split --merge FIRST_PART.gguf model.gguf`, and give that"
        )
    listed: dict[str, tuple[tuple[int, ...], int, int]] = {}
    for _ in range(tensor_count):
        name, (axes,) = _new_name(cursor.text(), listed), cursor.numbers("I")
        if not 0 < axes <= _MOST_AXES:
            raise ValueError(f"{name[:100]!r} has {axes} axes")
        listed[name] = cursor.numbers("Q", axes)[::-1], cursor.numbers("I")[0], cursor.numbers("Q")[0]
    alignment = metadata.get(Keys.General.ALIGNMENT, GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError("its alignment is no positive number")
    start = cursor.at + -cursor.at % alignment
    tensors = {name: _entry(name, *each, start, place) for name, each in listed.items()}
    _check_extents(tensors, cursor.size, place)
    return GgufHeader(metadata, tensors)


def _new_name(name: str, known: dict[str, Any]) -> str:
    if name in known:
        raise ValueError(f"it has {name[:100]!r} twice")
    return name


def _entry(name: str, shape: tuple[int, ...], code: int, offset: int, start: int, place: str) -> TensorEntry:
    if code not in GGML_QUANT_SIZES:
        raise QplanError(
            f"{place}: {name[:100]!r} has the type {code}, which the gguf package does not know, as in a file"
            " from a fork of llama.cpp; give another quantisation of the model, such as Q4_0 or Q8_0"
        )
    kind = GGMLQuantizationType(code)
    values, size = GGML_QUANT_SIZES[kind]
    if shape[-1] % values or 0 in shape:
        raise ValueError(f"{name[:100]!r} is {list(shape)}, which no whole blocks of {kind.name} make")
    return TensorEntry(shape, kind, start + offset, math.prod(shape) // values * size)


def _check_extents(tensors: dict[str, TensorEntry], size: int, place: str) -> None:
    end = 0
    for name, entry in sorted(tensors.items(), key=lambda pair: pair[1].offset):
        if entry.offset < end:
            raise ValueError(f"{name[:100]!r} overlaps another tensor")
        end = entry.offset + entry.bytes
    if end > size:
        raise QplanError(
            f"{place}: it was cut short: its tensors need {format_bytes(end - size)} more than its"
            f" {format_bytes(size)}; {AGAIN}"
        )
