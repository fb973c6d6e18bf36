"""Workers of one core each, pinned, with keys, in network namespaces; and timing them in turns.

Needs root and iproute2, and for a delay vde-switch and vde-wirefilter.
"""

import contextlib
import os
import random
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import harmonic_mean
from typing import Protocol

import psutil
from benchmarks.deployment.setting import GREEDY, keys_for, prompt
from fleet import Fleet, Lab

from qplan.runtime import Bundle, Links

CORES = sorted(os.sched_getaffinity(0))[:2]
NAMES = ("one", "two")  # of the hosts, each on its own core
HOSTS = {name: f"{address}:7101" for name, address in Lab(*NAMES).addresses.items()}
_TURN = 4  # timed tokens

Rates = dict[str, list[float]]  # by contestant, the tokens a second in each round


class Timed(Protocol):
    """Its rates are in tokens a second."""

    def prefill(self, tokens: int) -> float: ...

    def begin(self, prompt_tokens: int, most_tokens: int) -> None:
        """Starts the answer that `decode` goes on with."""

    def decode(self, tokens: int) -> float: ...

    def swap(self) -> None:
        """Gives each of its hosts the other's core."""


@dataclass
class Contestant:
    model: Bundle
    turn: Callable[[], contextlib.AbstractContextManager[None]]  # must enclose every use of the model
    swap: Callable[[], None] = lambda: None

    def prefill(self, tokens: int) -> float:
        with self.turn():
            ids, start = prompt(self.model, tokens), time.perf_counter()
            self.model.generate(ids, max_new_tokens=1, **GREEDY)
            return tokens / (time.perf_counter() - start)

    def begin(self, prompt_tokens: int, most_tokens: int) -> None:
        with self.turn():
            ids, self._batch = prompt(self.model, prompt_tokens), self.model.batch(1)
            (answer,) = self.model.answers(ids, max_new_tokens=most_tokens, **GREEDY)
            self._batch.add([answer])
            while not answer.ids:
                self._batch.step()

    def decode(self, tokens: int) -> float:
        """After one more token, which wakes the threads."""
        with self.turn():
            self._batch.step()
            start = time.perf_counter()
            for _ in range(tokens):
                self._batch.step()
            seconds = time.perf_counter() - start
        if not self._batch:
            raise SystemExit("an answer filled the context before the last turn; give fewer --rounds")
        return tokens / seconds


def first_cores() -> dict[str, int]:
    return dict(zip(NAMES, CORES, strict=True))


def swap_cores(cores: dict[str, int], processes: Mapping[int, str]) -> None:
    """`cores` are by host, and `processes` give each one's host."""
    cores.update(zip(NAMES, [*cores.values()][::-1], strict=True))
    for process, host in processes.items():
        for thread in psutil.Process(process).threads():
            os.sched_setaffinity(thread.id, [cores[host]])


def on(lab: Lab, host: str) -> list[object]:
    """The start of a command that runs in this host's namespace, on its core."""
    return [*lab.on(host), "taskset", "-c", CORES[NAMES.index(host)]]


@contextlib.contextmanager
def on_workers(folder: Path, delay_ms: float = 0) -> Iterator[Contestant]:
    """The runner shares the first host and its core. `delay_ms` is one way, between the hosts."""
    keys = keys_for(folder)
    cores = first_cores()

    @contextlib.contextmanager
    def turn() -> Iterator[None]:
        with lab.inside(NAMES[0]), _held_to([cores[NAMES[0]]]):
            yield

    def swap() -> None:
        swap_cores(cores, {worker.pid: host for host, worker in fleet.workers.items()})

    with Lab(*NAMES) as lab:
        if delay_ms:
            lab.delay(NAMES[1], delay_ms)
        start = [sys.executable, folder / "run.py"]
        with (
            Fleet(folder, "--keys", keys, command=lambda host: [*on(lab, host), *start]) as fleet,
            _loaded(Contestant(Bundle(folder, links=Links(keys)), turn, swap)) as contestant,
        ):
            yield contestant


def in_process(folder: Path, cores: int) -> contextlib.AbstractContextManager[Contestant]:
    return _loaded(Contestant(Bundle(folder), lambda: _held_to(CORES[:cores])))


def prefill_rates(field: Mapping[str, Timed], tokens: int, rounds: int) -> Rates:
    return _in_turns(field, lambda each: each.prefill(tokens), rounds)


def decode_rates(field: Mapping[str, Timed], prompt_tokens: int, rounds: int) -> Rates:
    """The turns are short, since a shared machine changes its speed within a second.

    A round has two, so that each host has had each core.
    """
    for each in field.values():
        each.begin(prompt_tokens, 2 + 2 * rounds * (_TURN + 1))
    rates = _in_turns(field, lambda each: each.decode(_TURN), 2 * rounds)
    return {name: [*map(harmonic_mean, zip(own[::2], own[1::2], strict=True))] for name, own in rates.items()}


def _in_turns(field: Mapping[str, Timed], play: Callable[[Timed], float], turns: int) -> Rates:
    """The hosts swap cores after each: one core may be several per cent slower for minutes."""
    rates: Rates = {name: [] for name in field}
    for number in range(turns):
        for name in random.Random(number).sample(list(field), len(field)):
            rates[name].append(play(field[name]))
            field[name].swap()
    return rates


@contextlib.contextmanager
def _loaded(contestant: Contestant) -> Iterator[Contestant]:
    with contestant.model:
        with contestant.turn():
            contestant.model.generate([1], max_new_tokens=2)
        yield contestant


@contextlib.contextmanager
def _held_to(cores: list[int]) -> Iterator[None]:
    """This thread, and those that it starts meanwhile."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
