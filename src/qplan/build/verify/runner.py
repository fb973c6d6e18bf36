"""Runs a bundle for the compiler as a device would: by its own `run.py`, in a new process.

That process can import the standard library, the bundle, and what the bundle's requirements install. In the
compiler's own process, a stage could lean on PyTorch or on TVM's compiler, and still pass.
"""

import contextlib
import dataclasses
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from qplan.build.emit.stage import Emitted
from qplan.build.verify import installed
from qplan.build.verify.watchdog import Watchdog
from qplan.errors import EngineError, MismatchError, QplanError, raise_if_exhausted
from qplan.runtime.engines import Chunk, on_cpu
from qplan.runtime.engines.base import Arrays
from qplan.runtime.format.manifest import Manifest, StageEntry
from qplan.runtime.format.phases import DECODE
from qplan.runtime.hosts.parts import HOSTS
from qplan.templates.requirements import requirements_in

_PROGRAM = Path(__file__).with_name("runner_process.py")
# No site-packages, no script's folder on the path, and no bytecode written into the bundle.
_FLAGS = ("-S", "-P", "-B")
_KEPT_LINES = 20  # of its standard error
_LAST_WORDS_S = 5
_RUNTIME_ERRORS = ("BundleError", "StageError")  # whose text stands by itself
_WITHOUT_ENGINES = ("install", "start", "open", "confirm")  # calls that would fail on any back end alike


class DeclinedError(EngineError):
    """The bundle answers an input with an error of its own, as it does an index that is out of range."""


class Steps(Protocol):
    """What verification and the quality report ask of a model. `Executor` documents the calls."""

    @property
    def routes(self) -> Mapping[str, Sequence[object]]: ...

    def forward(self, inputs: Mapping[str, np.ndarray]) -> Arrays: ...

    def step(self, ids: Sequence[int], chunks: Sequence[Chunk], phase: str | None = None) -> np.ndarray: ...

    def encode(self, slot: int, source: np.ndarray) -> None: ...

    def fork(self, source: int, target: int) -> None: ...

    def free(self, slot: int) -> None: ...


class Runner:
    """The process that runs a bundle, until the `with` block ends. Made early, it starts meanwhile."""

    def __init__(self, place: str) -> None:
        self._place = place
        self._stages: list[StageEntry] = []  # that it runs now
        self._unanswered: deque[str] = deque()  # the names of calls
        self._errors: deque[bytes] = deque(maxlen=_KEPT_LINES)
        environment = {name: text for name, text in os.environ.items() if name != "PYTHONPATH"}
        environment["XDG_CACHE_HOME"] = os.devnull  # or OpenVINO would keep a copy of the weights there
        try:
            self._process: Any = subprocess.Popen(
                [sys.executable, *_FLAGS, _PROGRAM, str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=environment,
                process_group=0,  # so that whatever it starts can be ended with it
            )
        except OSError as error:
            raise_if_exhausted(error, place)
            raise QplanError(
                f"{place}: {sys.executable} cannot be started to verify the bundle: {error.strerror};"
                " compile with a Python that can start another"
            ) from error
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        self._watchdog = Watchdog(self._process.pid)
        self._install(["numpy"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end()
        # Closing a pipe would wait for a thread that still reads it.
        read = () if self._listener.is_alive() else (self._process.stderr,)
        for pipe in (self._process.stdin, self._process.stdout, *read):
            with contextlib.suppress(BrokenPipeError):
                pipe.close()

    def start(self, folder: Path, stages: Sequence[Emitted]) -> None:
        """Imports the bundle's `run.py`, and does not wait for that."""
        files = [folder / "requirements.txt", *folder.glob(f"{HOSTS}/*/requirements.txt")]
        # An accelerator's engine that only its vendor ships has no line there. A CPU's stage may need none.
        unlisted = [each for each in stages if not each.artifact.requirements]
        vendors = [name for each in unlisted for name in each.artifact.tools if not on_cpu(each.stage)]
        self._install([*(line for file in files for line in requirements_in(file)), *vendors])
        self._send("start", str(folder.absolute() / "run.py"))

    @contextlib.contextmanager
    def running(self, contents: Manifest, stages: Sequence[Emitted]) -> Iterator["Loaded"]:
        """The plan in `contents`, on these stages or their stand-ins. Its weights go when the block ends."""
        written = {stage.name: stage for stage in contents.stages}
        runnable = {each.stage.name: each.runnable for each in stages}
        changes = {
            name: {"runs_on": stage.runs_on, "threads": stage.threads, "options": stage.options}
            for name, stage in runnable.items()
            if stage != written[name]
        }
        routes = {phase: list(names) for phase, names in contents.phases.items()}
        used = dict.fromkeys(name for names in routes.values() for name in names)
        self._stages = [runnable[each.name] for name in used for each in contents.members_of(written[name])]
        slots = 2 if DECODE in routes else 1  # the second is for a fork
        self._send("open", slots, routes, json.dumps(changes))
        yield (loaded := Loaded(self, routes))
        loaded.unload()

    def confirm(self) -> None:
        """Raises unless the finished bundle opens: its manifest, its files and its tokenizer."""
        self.call("confirm")

    def call(self, name: str, *arguments: object) -> Any:
        """Waits for the result. Raises the compiler's error for this call, or for an earlier one."""
        self._wait()  # a long call and an unread reply could block each other
        self._send(name, *arguments)
        return self._wait()

    def _install(self, requirements: Iterable[str]) -> None:
        self._send("install", {each.name: each.modules for each in installed.packages_for(requirements)})

    def _send(self, name: str, *arguments: object) -> None:
        self._unanswered.append(name)
        # If it has died, the missing reply will show that.
        with contextlib.suppress(BrokenPipeError), self._watchdog.waiting():
            pickle.dump((name, arguments), self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()

    def _wait(self) -> Any:
        result = None
        while self._unanswered:
            name = self._unanswered.popleft()
            try:
                with self._watchdog.waiting():
                    result, failure = pickle.load(self._process.stdout)
            except (EOFError, pickle.UnpicklingError):
                raise self._error(name, self._crash()) from None
            if failure:
                declined = name == "forward" and failure[0] == "BundleError"
                raise self._error(name, self._fault(*failure), DeclinedError if declined else EngineError)
        return result

    def _end(self) -> int:
        """Returns its exit status."""
        self._watchdog.close()
        status = self._process.wait()
        self._listener.join(_LAST_WORDS_S)
        return status

    def _listen(self) -> None:
        for line in self._process.stderr:
            if line.strip():
                self._errors.append(line)

    def _error(self, call: str, cause: str, kind: type[EngineError] = EngineError) -> QplanError:
        """An engine's error names its device where it can, so that `auto` gives up only that engine."""
        if call in _WITHOUT_ENGINES:
            return QplanError(f"{self._place}: {cause}; no bundle was written")
        if stage := next((each for each in self._stages if cause.startswith(each.place)), None):
            cure = f"try another back end for {stage.device}"
            return kind(f"{self._place}: {cause}; {cure}", stage.device, stage.backend)
        places = " or ".join(stage.place for stage in self._stages)
        return kind(f"{self._place}: in {places}, {cause}; try another back end")

    def _fault(self, kind: str, texts: str, lacking: str | None) -> str:
        """What an exception in the process says. Raises if it is a wrong result, or a lack of memory."""
        raise_if_exhausted(MemoryError() if kind == "MemoryError" else RuntimeError(texts), self._place)
        text = texts.partition("\n")[0].rstrip(".")
        if kind == "WrongResultError":
            raise MismatchError(f"{self._place}: {text.partition(';')[0]}; no bundle was written")
        if lacking:
            return f"the bundle imports {lacking}, which its requirements.txt does not install"
        return text if kind in _RUNTIME_ERRORS else f"the bundle's run.py fails with {kind}: {text[:300]}"

    def _crash(self) -> str:
        """How the process ended. Raises if it was for lack of memory, which says nothing of an engine."""
        self._watchdog.await_exit(_LAST_WORDS_S)
        status = self._end()
        if self._watchdog.verdict:
            return f"the bundle's run.py hangs ({self._watchdog.verdict}), so it was ended"
        lines = [line.decode(errors="replace").strip() for line in self._errors]
        raise_if_exhausted(RuntimeError(*lines), self._place)
        if status == -signal.SIGKILL:
            raise QplanError(
                f"{self._place}: the process that verifies the bundle was killed, as happens when this"
                " machine runs out of memory; free some, and compile again"
            )
        how = f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"exit status {status}"
        return f"the bundle's run.py crashed ({how})" + (f": {lines[-1][:300]}" if lines else "")


@dataclasses.dataclass(frozen=True)
class Loaded:
    """One plan in the runner's process, as `Steps`. It loads its weights at the first call."""

    _runner: Runner
    routes: Mapping[str, Sequence[str]]  # the names of each phase's stages

    def forward(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        return self._runner.call("forward", dict(inputs))

    def step(self, ids: Sequence[int], chunks: Sequence[Chunk], phase: str | None = None) -> np.ndarray:
        return self._runner.call("step", list(ids), [*map(dataclasses.astuple, chunks)], phase)

    def encode(self, slot: int, source: np.ndarray) -> None:
        self._runner.call("encode", slot, source)

    def show(self, ids: Sequence[int], tiles: Sequence[np.ndarray], features: Sequence[np.ndarray]) -> None:
        """From now on, slot 0 reads this prompt's image tokens as those of these tiles."""
        self._runner.call("show", list(ids), list(tiles), list(features))

    def fork(self, source: int, target: int) -> None:
        self._runner.call("fork", source, target)

    def free(self, slot: int) -> None:
        self._runner.call("free", slot)

    def generate(self, prompt: list[int], count: int, sampling: Mapping[str, float]) -> dict[str, Any]:
        """The `ids`, `text` and `logits` of `count` new tokens. `sampling` has the fields of a `Sampling`."""
        return self._runner.call("generate", prompt, count, dict(sampling))

    def check(self) -> None:
        """Raises unless the known answer in the bundle passes, as it must for `run.py check`."""
        self._runner.call("check")

    def unload(self) -> None:
        """Gives the memory back. The next call loads the weights again, with every slot empty."""
        self._runner.call("unload")
