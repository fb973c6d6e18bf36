"""The records of a run, one a line, each written as it is made, so that a run can go on where it stopped."""

import contextlib
import fcntl
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from qplan.errors import QplanError

FORMAT, VERSION = "qplan-eval-records", 1


class Journal:
    def __init__(self, file: BinaryIO, records: dict[int, dict[str, Any]]) -> None:
        self._file, self.records = file, records

    def add(self, index: int, record: dict[str, Any]) -> None:
        self.records[index] = record
        _write(self._file, {"index": index, **record})


@contextlib.contextmanager
def open_journal(path: Path, run: Mapping[str, Any]) -> Iterator[Journal]:
    """Opens the records of a `run`, which is all that they depend on. Another run's are refused."""
    header = json.loads(json.dumps({"format": FORMAT, "version": VERSION, **run}))
    try:
        if path.exists() and not path.is_file():
            raise QplanError(f"{path}: it is no plain file; name one for the results")
        with path.open("a+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise QplanError(f"{path}: another run is writing it; wait for that one") from None
            file.seek(0)
            if content := file.read():
                records = _records(path, content, header)
                file.truncate(content.rfind(b"\n") + 1)  # a kill may have torn the last line
            else:
                records = {}
                _write(file, header)
            yield Journal(file, records)
    except OSError as error:
        raise QplanError(f"{path}: {error.strerror}; name another file for the results") from error


def _records(path: Path, content: bytes, header: Mapping[str, Any]) -> dict[int, dict[str, Any]]:
    try:
        found, *records = map(json.loads, content.split(b"\n")[:-1])
        if found["format"] != FORMAT:
            raise ValueError
        for key in (key for key in header if found.get(key) != header[key]):
            raise QplanError(
                f"{path}: it is of a run whose {key} was {found.get(key)!a:.80}, and now that is"
                f" {header[key]!a:.80}; remove it, or name another file"
            )
        return {record.pop("index"): record for record in records}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise QplanError(f"{path}: it is damaged, or holds something else; name another file") from None


def _write(file: BinaryIO, record: Mapping[str, Any]) -> None:
    file.write(f"{json.dumps(record)}\n".encode())
    file.flush()
