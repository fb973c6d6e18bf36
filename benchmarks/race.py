"""Contestants take turns in short rounds, in a new order each time, so that the machine's drift cancels."""

import contextlib
import json
import random
import signal
import subprocess
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from shell import ENVIRONMENT, HERE, THREADS, BenchmarkError, failure

T = TypeVar("T")
Rates = dict[str, list[float]]  # by contestant, one for each round that it ran; more is better
_CLEARLY_SLOWER = 0.85


@dataclass(frozen=True)
class EngineVariant:
    name: str
    launcher: Sequence[object]  # a command that runs Python
    driver: str  # MODULE.CLASS, in drivers/
    settings: Mapping[str, Any]
    weight_bytes: int = 0

    @property
    def ours(self) -> bool:
        return self.name.startswith("qplan")


class Worker:
    """Stopped between its turns, so that no thread of it spins while another contestant is timed."""

    def __init__(self, contestant: EngineVariant) -> None:
        self.name, self._errors = contestant.name, tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        settings = json.dumps({"threads": THREADS, **contestant.settings}, default=str)
        self._command = [*map(str, contestant.launcher), str(HERE / "drivers"), contestant.driver, settings]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            self._command, stdin=pipe, stdout=pipe, stderr=self._errors, text=True, env=ENVIRONMENT
        )

    def call(self, method: str, *arguments: object) -> Any:
        self._process.send_signal(signal.SIGCONT)
        print(json.dumps([method, *arguments]), file=self._process.stdin, flush=True)
        return self.reply()

    def reply(self) -> Any:
        if not (line := self._process.stdout.readline()):
            status = self._process.wait()
            self._errors.seek(0)
            raise BenchmarkError(f"{self.name}: {failure(self._command, status, self._errors.read())}")
        self._process.send_signal(signal.SIGSTOP)
        return json.loads(line)

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._errors.close()


@contextlib.contextmanager
def started(contestants: Sequence[EngineVariant]) -> Iterator[dict[str, Worker]]:
    """They load side by side. One that fails ends the race, since the ratio without it could flatter."""
    with contextlib.ExitStack() as stack:
        workers = {c.name: stack.enter_context(contextlib.closing(Worker(c))) for c in contestants}
        for worker in workers.values():
            worker.reply()
        yield workers


def turns(names: Collection[str], index: int, play: Callable[[str, int], T]) -> dict[str, T]:
    return {name: play(name, index) for name in random.Random(index).sample(list(names), len(names))}


def race(
    names: Collection[str],
    play: Callable[[str, int], float],
    rounds: int,
    rivals: Sequence[Collection[str]] = (),
    patience: int = 3,
    warm_up: bool = True,
) -> Rates:
    """`play` takes a name and the round's number. Round 0 warms up, and is not kept.

    A contestant among `rivals` retires once it has been clearly slower than the fastest of each group that
    it is in, in every round so far and for at least `patience` of them.
    """
    history: list[dict[str, float]] = []
    running = list(names)
    for index in range(rounds + warm_up):
        history.append(turns(running, index, play))
        if len(history) >= patience:
            running = [name for name in running if not _beaten(name, history, rivals)]
    return {name: [result[name] for result in history[warm_up:] if name in result] for name in names}


def _beaten(name: str, history: list[dict[str, float]], rivals: Sequence[Collection[str]]) -> bool:
    groups = [group for group in rivals if name in group]
    return bool(groups) and all(
        result[name] < _CLEARLY_SLOWER * max(result.get(other, 0) for other in group)
        for group in groups
        for result in history
    )
