"""Reads a data set's file: plain text, JSON Lines, a JSON array, or Parquet."""

import io
import json
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from qplan.errors import QplanError, first_line

_PARQUET, _LFS = b"PAR1", b"version https://git-lfs"
_ROW_SUFFIXES = (".jsonl", ".ndjson", ".json")
_NOUNS = {str: "text", int: "a whole number", float: "a number", list: "a list", dict: "an object"}


class DataRow(NamedTuple):
    place: str
    fields: dict[str, Any]

    def get(self, keys: str, *kinds: type) -> Any:
        """Under the first of these names, with spaces between them, that it has."""
        key = next((key for key in keys.split() if self.fields.get(key) is not None), None)
        if key is None:
            found = ", ".join(name for name, value in self.fields.items() if value is not None) or "nothing"
            self.refuse(f"it lacks `{'` or `'.join(keys.split())}`, and has {found!a:.120}; check --task")
        if type(value := self.fields[key]) not in kinds:
            self.refuse(f"`{key}` is {value!a:.40}; make it {' or '.join(_NOUNS[kind] for kind in kinds)}")
        if value == [] or (isinstance(value, str) and not value.strip()):
            self.refuse(f"`{key}` is empty; fill it in, or remove the row")
        return value

    def refuse(self, problem: str) -> NoReturn:
        raise QplanError(f"{self.place}: {problem}")


class Data(NamedTuple):
    path: Path
    content: bytes

    @staticmethod
    def read(path: Path) -> "Data":
        try:
            content = path.read_bytes()
        except OSError as error:
            raise QplanError(f"{path}: {error.strerror}; give --data a file") from error
        if content.startswith(_LFS):
            raise QplanError(f"{path}: it is a Git LFS pointer; fetch the data with `git lfs pull`")
        return Data(path, content)

    def text(self) -> str:
        """Of the file, or of its rows' `text` end to end."""
        if not self.content.startswith(_PARQUET) and self.path.suffix.lower() not in _ROW_SUFFIXES:
            return self._decoded()
        # WikiText's blank lines are empty rows.
        texts = ("" if str(r.fields.get("text")).strip() == "" else r.get("text", str) for r in self.rows())
        return "".join(text if text.endswith("\n") else f"{text}\n" for text in texts)

    def rows(self) -> list[DataRow]:
        if self.content.startswith(_PARQUET):
            items = self._numbered(self._parquet())
        elif (text := self._decoded()).lstrip().startswith("["):
            items = self._numbered(self._json(text, 1))
        else:  # not `splitlines`: JSON strings may hold its other breaks
            lines = enumerate(text.split("\n"), 1)
            items = {f"{self.path}:{n}": self._json(line, n) for n, line in lines if line.strip()}
        for place in (place for place, item in items.items() if not isinstance(item, dict)):
            raise QplanError(f"{place}: it is no JSON object; write each question as {{...}}")
        return [DataRow(place, item) for place, item in items.items()]

    def _numbered(self, items: list[Any]) -> dict[str, Any]:
        return {f"{self.path}: row {number}": item for number, item in enumerate(items, 1)}

    def _decoded(self) -> str:
        try:
            return io.TextIOWrapper(io.BytesIO(self.content), "utf-8-sig").read()
        except UnicodeDecodeError as error:
            raise QplanError(f"{self.path}: it is not UTF-8 text; unpack it, or save it as UTF-8") from error

    def _json(self, text: str, line: int) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            line += getattr(error, "lineno", 1) - 1
            raise QplanError(
                f"{self.path}:{line}: it is not JSON ({getattr(error, 'msg', 'too large')});"
                " write one object on each line"
            ) from error

    def _parquet(self) -> list[Any]:
        try:
            import pyarrow
            import pyarrow.parquet
        except ImportError as error:
            raise QplanError(f"{self.path}: Parquet needs a reader; run: pip install pyarrow") from error
        try:
            return pyarrow.parquet.read_table(
                pyarrow.BufferReader(self.content), use_threads=False
            ).to_pylist()
        except (pyarrow.ArrowException, OSError) as error:
            raise QplanError(f"{self.path}: it is damaged ({first_line(error)}); copy it again") from error
