"""What crosses a link: a typed message in JSON, then raw arrays. Nothing in a frame is code.

Whatever changes from token to token is in the prefix or the arrays. So the JSON repeats, and both ends
remember it: after a stage has flushed the caches, writing and checking it would take a quarter of the hop.
"""

import functools
import json
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, Literal, get_args

import numpy as np

from ..engines.base import Arrays
from ..errors import BundleError
from ..format.records import build
from ..sampling_params import SamplingParams
from .sensors import SensorReading

# A bundle's workers run its own copy of the runtime, and a later qplan must still drive them. So a message
# only ever gains keys, which an earlier reader skips.
PROTOCOL = 2
STATE_LAYOUT = 2  # of the tensors in which a slot's state is exported
SAMPLING = 2  # from this version on, a head applies penalties, a logit bias and a grammar's masks
MOST_BYTES = 1 << 30
# Heartbeats pass between parts, so a long frame on a slow link is not taken for silence.
PART_BYTES = 1 << 18
_MOST_HEADER_BYTES = 1 << 22
_REMEMBERED = 32  # headers
_LONGEST_SESSION = 255
_PREFIX = struct.Struct("<4sII")  # magic, protocol, bytes of the header; the same in every protocol
_COUNTERS = struct.Struct("<qq")  # generation, job
_HEADER_START = _PREFIX.size + _COUNTERS.size
_MAGIC, _ALIGNMENT = b"qpln", 8
_TYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "complex64")
_DTYPES = {name: np.dtype(name) for name in _TYPES}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}  # numpy takes long to spell one


class FrameError(BundleError):
    """A frame that cannot be sent, or cannot be read."""


@dataclass(frozen=True)
class Open:
    """Starts a session. A worker has one at a time, and a restarted worker has none."""

    bundle: str  # the hash of its manifest
    host: str
    slots: Annotated[int, range(1, 4097)]
    heartbeat_s: float


@dataclass(frozen=True)
class Pass:
    """Goes from worker to worker with the live tensors, and back to the runner as `Done`.

    Arrays named `pass.*` go the whole way. A decoder's chunks are one.
    """

    route: tuple[str, ...]  # the stages that have yet to run
    draws: tuple[SamplingParams | None, ...] | None = None  # for each chunk; only the head reads them
    spoilt: str | None = None  # the first stage that gave NaN or infinity
    encodes: int | None = None  # in an encode pass, the slot that it is for

    @functools.cached_property
    def onward(self) -> "Pass":
        """What is left after its first stage. It is one object for every token, and so is found at once."""
        return replace(self, route=self.route[1:])

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.route, self.draws, self.spoilt, self.encodes))

    def __hash__(self) -> int:
        return self._hash


@dataclass(frozen=True)
class Call:
    """One of an engine's calls on a slot."""

    name: Literal["fork", "free", "export", "import"]
    stage: str
    slot: int
    number: int = 0  # the target of a fork, or the length of an import


@dataclass(frozen=True)
class Ask:
    """For a `Status`."""


@dataclass(frozen=True)
class Expect:
    """Has a worker listen for a plan's direct links. The array `secrets` has those of its own, in order."""

    plan: str
    cipher: str


@dataclass(frozen=True)
class Dial:
    """Has it make them, once every end listens."""


@dataclass(frozen=True)
class Missed:
    """In answer to those two: a direct link to this host cannot be made."""

    host: str
    why: str


@dataclass(frozen=True)
class Done:
    """Its arrays are the results: the outputs, the tokens that were drawn, or a slot's state."""


DONE = Done()


@dataclass(frozen=True)
class Status:
    """Also the answer to `Open`."""

    busy: Sequence[str]  # the devices that are in the middle of a job
    temperatures: Mapping[str, float]
    broken: Mapping[str, str]  # by device, why its sensor gives no reading
    energy: SensorReading | None
    hardware: str = ""  # its fingerprint
    state_layout: int = 1
    sampling: int = 1
    ciphers: Sequence[str] = ()  # that suit it, for direct links


@dataclass(frozen=True)
class Failed:
    kind: Literal["refused", "busy", "stale", "stage", "result", "cut", "link"]
    text: str
    culprit: str = ""  # the device that failed or whose direct link did, or the host that was cut off


Message = Open | Pass | Call | Ask | Expect | Dial | Missed | Done | Status | Failed
_KINDS = {kind.__name__: kind for kind in get_args(Message)}


@dataclass(slots=True)
class Frame:
    session: str  # also the runner's address on each worker's socket
    generation: int  # rises at each change of plan; a frame of an earlier one is stale
    job: int
    message: Message
    arrays: Arrays = field(default_factory=dict)

    def reply(self, message: Message, arrays: Arrays | None = None) -> "Frame":
        return Frame(self.session, self.generation, self.job, message, arrays or {})


@dataclass(frozen=True)
class _Header:
    session: str
    kind: str
    message: Any
    arrays: Mapping[str, Sequence[Any]]  # the type, and then the shape


Spec = tuple[str, np.dtype, tuple[int, ...]]  # of an array: its name, type and shape


def specs_of(arrays: Mapping[str, np.ndarray]) -> tuple[Spec, ...]:
    return tuple([(name, array.dtype, array.shape) for name, array in arrays.items()])


def encode(frame: Frame) -> list[bytes | memoryview]:
    write = _remembered_header if type(frame.message) in (Pass, Done) else _header
    prefix, text, paddings, size = write(frame.session, frame.message, specs_of(frame.arrays))
    if size > MOST_BYTES or len(text) > _MOST_HEADER_BYTES:
        raise FrameError(
            f"{size} bytes would cross a link at once, and a frame holds {MOST_BYTES};"
            " use a smaller batch or a shorter prompt, or compile with these stages on one host"
        )
    pieces = [prefix, _COUNTERS.pack(frame.generation, frame.job), text]
    for name, padding in paddings:
        pieces += (padding, frame.arrays[name].tobytes())
    whole = b"".join(pieces)
    if size <= PART_BYTES:
        return [whole]
    return [memoryview(whole)[start : start + PART_BYTES] for start in range(0, size, PART_BYTES)]


def decode(parts: Sequence[bytes | bytearray]) -> Frame:
    """Raises `FrameError`, and nothing else, for any bytes that `encode` could not have made."""
    is_whole = len(parts) == 1 and type(parts[0]) is bytearray
    if not _PREFIX.size <= (len(parts[0]) if is_whole else sum(map(len, parts))) <= MOST_BYTES:
        raise FrameError("a frame is shorter than its prefix, or longer than the limit")
    data = parts[0] if is_whole else bytearray().join(parts)  # writable, as some engines want their inputs
    magic, protocol, length = _PREFIX.unpack_from(data)
    if magic != _MAGIC:
        raise FrameError("the other end does not speak qplan's protocol; check the address")
    if protocol != PROTOCOL:
        raise FrameError(
            f"the other end speaks protocol {protocol}, and this one {PROTOCOL}; ship both from one compile"
        )
    try:
        if length > _MOST_HEADER_BYTES or length > len(data) - _HEADER_START:
            raise ValueError(f"its header claims {length} bytes")
        session, message, places, size = _read(bytes(data[_HEADER_START : _HEADER_START + length]))
        if size != len(data):
            raise ValueError(f"its shapes account for {size} bytes, and it has {len(data)}")
        arrays = {name: np.ndarray(shape, dtype, data, offset) for (name, dtype, shape), offset in places}
    except (ValueError, OverflowError, RecursionError) as error:
        raise FrameError(f"a frame is malformed: {error}") from error
    generation, job = _COUNTERS.unpack_from(data, _PREFIX.size)
    return Frame(session, generation, job, message, arrays)


def _header(
    session: str, message: Message, specs: tuple[Spec, ...]
) -> tuple[bytes, bytes, list[tuple[str, bytes]], int]:
    """The prefix, the JSON, the padding before each array, and the bytes of the whole frame."""
    arrays = {name: [_NAMES.get(dtype), *shape] for name, dtype, shape in specs}
    text = _ENCODER.encode(_Header(session, type(message).__name__, message, arrays)).encode()
    paddings, size = [], _HEADER_START + len(text)
    for name, dtype, shape in specs:
        paddings.append((name, bytes(-size % _ALIGNMENT)))
        size += -size % _ALIGNMENT + math.prod(shape) * dtype.itemsize
    return _PREFIX.pack(_MAGIC, PROTOCOL, len(text)), text, paddings, size


_remembered_header = functools.lru_cache(_REMEMBERED)(_header)


@functools.lru_cache(_REMEMBERED)
def _read(text: bytes) -> tuple[str, Message, list[tuple[Spec, int]], int]:
    """The session, the message, each array with its offset, and the bytes of the whole frame."""
    header = build(_Header, json.loads(text.decode()))
    if len(header.session) > _LONGEST_SESSION:  # a reply repeats it, and must fit a frame too
        raise ValueError("its session's name is too long")
    if header.kind not in _KINDS:
        raise ValueError(f"there is no message {header.kind!a:.40}")
    places, end = [], _HEADER_START + len(text)
    for name, spec in header.arrays.items():
        dtype, *shape = spec or [None]
        if not isinstance(dtype, str) or dtype not in _DTYPES or len(shape) > 32:
            raise ValueError(f"{name!a:.40} has no type that a link carries")
        if not all(type(size) is int and 0 <= size <= MOST_BYTES for size in shape):
            raise ValueError(f"{name!a:.40} has a shape that is no list of sizes")
        places.append(((name, _DTYPES[dtype], tuple(shape)), offset := end + -end % _ALIGNMENT))
        end = offset + math.prod(shape) * _DTYPES[dtype].itemsize
    return header.session, build(_KINDS[header.kind], header.message, header.kind), places, end


def _plain(value: Any) -> object:
    if isinstance(value, np.generic):
        return value.item()
    return {each.name: getattr(value, each.name) for each in fields(value)}


_ENCODER = json.JSONEncoder(default=_plain, separators=(",", ":"), check_circular=False)
