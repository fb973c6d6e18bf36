"""Remembers what has been checked of an installed bundle. It is kept outside the bundle, often read-only."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_VERSION = 1
_TEMPORARY = ("/var/tmp", "/tmp", "/dev/shm")  # for a service or a container with no home
_MOST_MACHINES = 16

Stamp = tuple[int, int, int]


def stamp_of(status: os.stat_result) -> Stamp:
    """A write can restore a file's time of modification, but never its time of change."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Memo:
    """For the bundle in `folder` whose manifest has the hash `digest`. A lost one only costs time."""

    def __init__(self, folder: Path, digest: str) -> None:
        self._head = {"version": _VERSION, "folder": str(folder), "manifest": digest}
        self._name = f"{hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]}.json"
        self.files: dict[str, Stamp] = {}  # each as it was when its hash matched
        self.machines: list[str] = []  # that gave the known answer
        self._read()

    def save(self) -> bool:
        """Whether any place could be written."""
        self._read()  # a worker and its runner may share the folder
        text = json.dumps({**self._head, "files": self.files, "machines": self.machines[-_MOST_MACHINES:]})
        for home, shared in _homes():
            partial = home / f".{self._name}.{os.urandom(4).hex()}"
            try:
                home.mkdir(0o700, parents=not shared, exist_ok=True)
                if shared and not _is_own(home):
                    continue
                partial.write_text(text, encoding="ascii")
                partial.replace(home / self._name)
            except OSError:
                with contextlib.suppress(OSError):
                    partial.unlink()
                continue
            _drop_stale(home)
            return True
        return False

    def _read(self) -> None:
        for home, shared in _homes():
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
                record = _record(home / self._name) if not shared or _is_own(home) else {}
                if self._head.items() <= record.items():
                    files = {name: (size, m, c) for name, (size, m, c) in record["files"].items()}
                    self.files = {**files, **self.files}
                    self.machines = list(dict.fromkeys([*record["machines"], *self.machines]))


def _homes() -> Iterator[tuple[Path, bool]]:
    """In order of preference, each with whether other users can write beside it."""
    with contextlib.suppress(RuntimeError):  # this user has no home
        yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "qplan", "checked"), False
    if hasattr(os, "geteuid"):
        yield from ((Path(parent, f"qplan-checked-{os.geteuid()}"), True) for parent in _TEMPORARY)


def _is_own(home: Path) -> bool:
    status = home.lstat()
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _record(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _drop_stale(home: Path) -> None:
    for path in home.glob("*.json"):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            if not Path(_record(path)["folder"]).exists():
                path.unlink()
