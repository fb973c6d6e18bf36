"""Keeps the source of the runtime's modules that are imported late: the bundle may be replaced first."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from types import CodeType


class _Held(importlib.machinery.SourceFileLoader):
    source: bytes

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.source, self.path, "exec", dont_inherit=True)


class _Finder:
    def __init__(self, package: str, folder: str) -> None:
        self._sources: dict[str, tuple[str, bytes]] = {}
        for parent, folders, names in os.walk(folder):
            folders[:] = [name for name in folders if name != "__pycache__"]
            prefix = package + parent[len(folder) :].replace(os.sep, ".")
            for name in (name for name in names if name.endswith(".py")):
                if (module := f"{prefix}.{name[:-3]}".removesuffix(".__init__")) not in sys.modules:
                    self._sources[module] = (path := f"{parent}{os.sep}{name}"), _read(path)

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        """None while the file is as it was: the usual loader then takes its cached bytecode."""
        if name not in self._sources:
            return None
        path, source = self._sources[name]
        with contextlib.suppress(OSError):
            if _read(path) == source:
                return None
        loader = _Held(name, path)
        loader.source = source
        return importlib.util.spec_from_file_location(name, path, loader=loader)


@functools.cache
def hold_modules() -> None:
    """For a process that may outlive its bundle's folder."""
    finder = _Finder(__name__.rsplit(".", 2)[0], str(Path(__file__).parents[1]))
    sys.meta_path.insert(0, finder)


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123  (pathlib would double the time)
        return file.read()
