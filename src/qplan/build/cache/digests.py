"""SHA-256 of files and of plain values."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
_THREADS = 4  # enough to keep up with a disk


def of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def of_bytes(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()


def of_values(*values: object) -> str:
    """Of JSON's types, sets and dataclasses. A field `place` only words messages, and is left out."""
    return of_bytes(json.dumps(values, default=_plain).encode())


def each(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """On several threads: hashing and copying release the interpreter's lock."""
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(function, items))


def _plain(item: Any) -> object:
    if dataclasses.is_dataclass(item):
        return {f.name: getattr(item, f.name) for f in dataclasses.fields(item) if f.name != "place"}
    if isinstance(item, Set):
        return sorted(item)
    if isinstance(item, Mapping):
        return dict(item)
    raise TypeError(f"a {type(item).__name__} cannot be part of a cache key")
