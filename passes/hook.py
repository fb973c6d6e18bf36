"""Every pass runs through one hook, which for `--dump-dir` also times it, and checks and writes its graph."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from qplan.data.stage import StageGraph
from qplan.errors import QplanError
from qplan.passes.program import Program
from qplan.passes.text import program_text, stage_text

T = TypeVar("T")
_TIMES = "seconds.tsv"  # apart, so that the graphs of two builds can be compared
_HEADER = "# qplan graph after "


class Hook:
    def __init__(self, folder: Path | None = None) -> None:
        """Removes an earlier dump from the folder, and nothing else."""
        self._folder, self._times = folder, list[str]()
        if folder is None:
            return
        with self._writing():
            folder.mkdir(parents=True, exist_ok=True)
            for path in folder.glob("[0-9][0-9]*-*.txt"):
                with path.open("rb") as file:
                    if file.readline(200).startswith(_HEADER.encode()):
                        path.unlink()

    def run(self, name: str, step: Callable[..., T], *arguments: Any) -> T:
        """`step` returns a stage, a program, a tuple that begins with one, or its first argument's layers."""
        start = time.perf_counter()
        try:
            result = step(*arguments)
        except Exception as error:
            error.add_note(f"in qplan's pass {name}")
            raise
        if self._folder is not None:
            stem = f"{len(self._times):02}-{name}"
            self._times.append(f"{stem}\t{time.perf_counter() - start:.3f}\n")
            text = _checked_text(result, arguments)
            with self._writing():
                (self._folder / f"{stem}.txt").write_text(f"{_HEADER}{name}\n{text}", encoding="utf-8")
                (self._folder / _TIMES).write_text("".join(self._times), encoding="utf-8")
        return result

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise QplanError(f"{self._folder}: {error.strerror}; give --dump-dir another folder") from error


def _checked_text(result: Any, arguments: tuple[Any, ...]) -> str:
    if isinstance(result, StageGraph):
        return stage_text(result)
    if isinstance(result, tuple) and isinstance(result[0], Program):
        result = result[0]
    program, layers = (result, ()) if isinstance(result, Program) else (arguments[0], result)
    program.graph.lint()
    return program_text(program, layers)


NO_DUMP = Hook()
