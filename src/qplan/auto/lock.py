"""The lock file: what compiles have measured, so that later builds decide alike without measuring."""

import json
import os
import stat
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from qplan.auto.rule import Figure, Timing
from qplan.data.target import Backend, Precision
from qplan.errors import QplanError

FORMAT = "qplan-lock"
VERSION = 1
_LARGEST_BYTES = 16 * 2**20  # some ten thousand entries

_Seconds = Annotated[float, Field(ge=0, le=1e9, allow_inf_nan=False)]


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class Key(_Record):
    """All that a trial's result depends on."""

    graph: str  # a digest of the operators and their shapes; and the draft's, which shares the engine
    weights: Precision
    cache: Precision | None
    activations: Precision
    prompt_tokens: int | None  # with the next two, None for a model with no phases
    new_tokens: int | None
    max_context: int | None
    processor: str
    arch: str
    threads: int
    engines: dict[Backend, str]  # the version of each usable one
    qplan: str


class _Figure(_Record):
    seconds: _Seconds
    noise_s: _Seconds


class Measured(_Record):
    phases: dict[Literal["prefill", "decode", "forward"], _Figure]
    export_s: _Seconds
    import_s: _Seconds

    @property
    def timing(self) -> Timing:
        phases: dict[str, Figure] = {name: Figure(f.seconds, f.noise_s) for name, f in self.phases.items()}
        return Timing(phases, self.export_s, self.import_s)


class Entry(_Record):
    key: Key
    layers_tried: int
    measured: dict[Backend, Measured]
    failed: dict[str, str]  # why, for each engine or pair that failed the trial or the whole model

    @model_validator(mode="after")
    def _can_be_decided_on(self) -> Self:
        phases = {"forward"} if self.key.max_context is None else {"prefill", "decode"}
        for backend, measured in self.measured.items():
            if measured.phases.keys() != phases or backend not in self.key.engines:
                raise ValueError(f"the figures of {backend} do not go with the key")
        if self.measured.keys() <= self.failed.keys():
            raise ValueError("every engine is marked as failed")
        return self


class _File(_Record):
    format: str
    version: int
    entries: list[Entry]


def parse(content: bytes, place: str) -> list[Entry]:
    def damaged(cause: str) -> QplanError:
        return QplanError(f"{place}: {cause}; restore it, delete it, or name another file with --lock")

    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        where = f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise damaged(f"the lock file is not valid JSON{where}") from error
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise damaged("it is not a qplan lock file")
    if type(version := data.get("version")) is int and version != VERSION:
        raise QplanError(
            f"{place}: the lock file has version {version}, and this qplan reads version {VERSION};"
            " upgrade qplan, or name another file with --lock"
        )
    try:
        return _File.model_validate(data).entries
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))[:100]
        raise damaged(f"the lock file is damaged at {where!r} ({first['msg']})") from error


def render(entries: list[Entry]) -> bytes:
    """In an order of its own, so that the order of builds leaves no trace."""
    ordered = sorted(entries, key=lambda entry: entry.key.model_dump_json())
    data = _File(format=FORMAT, version=VERSION, entries=ordered).model_dump()
    return (json.dumps(data, indent=2) + "\n").encode()


def read(path: Path) -> list[Entry]:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_BYTES:
            raise QplanError(f"{path}: it is not a qplan lock file; name another file with --lock")
        return parse(path.read_bytes(), str(path))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise QplanError(f"{path}: {error.strerror}; name another file with --lock") from error


def update(path: Path, entries: list[Entry]) -> None:
    """Adds or replaces these, in one rename. It reads afresh, since another build may have added its own."""
    keys = [entry.key for entry in entries]
    content = render([*(entry for entry in read(path) if entry.key not in keys), *entries])
    path = path.resolve()  # a link stays a link
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
