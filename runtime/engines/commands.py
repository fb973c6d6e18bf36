"""How a group's leader tells the other members each call that it takes.

A command is 64-bit numbers and then the inputs' bytes. Its first block has a fixed size, and says how much
follows. A decoder's token fits in that block, so it costs one record.
"""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from ..format.manifest import StageEntry
from .base import DERIVED, Arrays
from .chunk import Chunk
from .exchange import Exchange

STEP, FORK, FREE = range(3)
_BLOCK_BYTES, _MOST_BYTES = 512, 1 << 30
_HEAD = struct.Struct("<qqq")  # the command's bytes, its call, and how many numbers it has
_NUMBER_BYTES, _ABSENT = 8, -1


class Command(NamedTuple):
    call: int
    slots: Sequence[int] = ()  # of a fork or a free
    chunks: Sequence[Chunk] = ()
    inputs: Mapping[str, np.ndarray] = {}


class Commands:
    """Writes and reads those of one group."""

    def __init__(self, stage: StageEntry) -> None:
        self._inputs = [(t.name, np.dtype(t.dtype)) for t in stage.inputs if t.name not in DERIVED]

    def send(self, exchange: Exchange, command: Command) -> None:
        numbers, arrays = [len(command.slots), *command.slots, len(command.chunks)], list[bytes]()
        for chunk in command.chunks:
            numbers += (chunk.slot, chunk.position, chunk.count, chunk.keep)
        for name, dtype in self._inputs:
            if (array := command.inputs.get(name)) is None:
                numbers.append(_ABSENT)
            else:
                numbers += (array.ndim, *array.shape)
                arrays += (array.astype(dtype, copy=False).tobytes(), bytes(-array.size * dtype.itemsize % 8))
        body = b"".join([struct.pack(f"<{len(numbers)}q", *numbers), *arrays])
        data = _HEAD.pack(_HEAD.size + len(body), command.call, len(numbers)) + body
        exchange.broadcast(data[:_BLOCK_BYTES].ljust(_BLOCK_BYTES, b"\0"))
        if len(data) > _BLOCK_BYTES:
            exchange.broadcast(data[_BLOCK_BYTES:])

    def receive(self, exchange: Exchange) -> Command:
        """Waits for the next. The numbers in it are not checked."""
        data = _received(exchange, _BLOCK_BYTES)
        size, call, count = _HEAD.unpack_from(data)
        if size > _MOST_BYTES:
            raise ValueError(f"its leader's command has {size} bytes, and one may have {_MOST_BYTES}")
        if size > _BLOCK_BYTES:
            data += _received(exchange, size - _BLOCK_BYTES)
        numbers = iter(struct.unpack_from(f"<{count}q", data, _HEAD.size))
        slots = [*islice(numbers, next(numbers))]
        chunks = [Chunk(*islice(numbers, 4)) for _ in range(next(numbers))]
        inputs: Arrays = {}
        offset = _HEAD.size + count * _NUMBER_BYTES
        for name, dtype in self._inputs:
            if (rank := next(numbers)) != _ABSENT:
                shape = [*islice(numbers, rank)]
                inputs[name] = np.ndarray(shape, dtype, data, offset)
                offset += -(-math.prod(shape) * dtype.itemsize // 8) * 8
        return Command(call, slots, chunks, inputs)


def _received(exchange: Exchange, size: int) -> bytearray:
    data = bytearray(size)
    exchange.broadcast((ctypes.c_char * size).from_buffer(data))
    return data
