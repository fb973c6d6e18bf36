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

from benchmarks.deployment.setting import GREEDY, keys_for, prompt
from fleet import Fleet, Lab

from qplan.runtime import Bundle, Links

CORES = sorted(os.sched_getaffinity(0))[:2]
NAMES = ("one", "two")  # of the hosts, each on its own core
HOSTS = {name: f"{address}:7101" for name, address in Lab(*NAMES).addresses.items()}
_TURN = 4  # timed tokens, after one that wakes the threads

Rates = dict[str, list[float]]  # by contestant, the tokens a second in each round


@dataclass(frozen=True)
class Contestant:
    model: Bundle
    turn: Callable[[], contextlib.AbstractContextManager[None]]  # must enclose every use of the model


def on(lab: Lab, host: str) -> list[object]:
    """The start of a command that runs in this host's namespace, on its core."""
    return [*lab.on(host), "taskset", "-c", CORES[NAMES.index(host)]]


@contextlib.contextmanager
def on_workers(folder: Path, delay_ms: float = 0) -> Iterator[Contestant]:
    """The runner shares the first host and its core. `delay_ms` is one way, between the hosts."""
    keys = keys_for(folder)
    with Lab(*NAMES) as lab:
        if delay_ms:
            lab.delay(NAMES[1], delay_ms)

        @contextlib.contextmanager
        def turn() -> Iterator[None]:
            with lab.inside(NAMES[0]), _held_to(CORES[:1]):
                yield

        with (
            Fleet(folder, "--keys", keys, command=lambda h: [*on(lab, h), sys.executable, folder / "run.py"]),
            _loaded(Contestant(Bundle(folder, links=Links(keys)), turn)) as contestant,
        ):
            yield contestant


def in_process(folder: Path, cores: int) -> contextlib.AbstractContextManager[Contestant]:
    return _loaded(Contestant(Bundle(folder), lambda: _held_to(CORES[:cores])))


def prefill_rates(field: Mapping[str, Contestant], tokens: int, rounds: int) -> Rates:
    def play(name: str) -> float:
        model = field[name].model
        ids, start = prompt(model, tokens), time.perf_counter()
        model.generate(ids, max_new_tokens=1, **GREEDY)
        return tokens / (time.perf_counter() - start)

    return _in_turns(field, play, rounds)


def decode_rates(field: Mapping[str, Contestant], prompt_tokens: int, rounds: int) -> Rates:
    """The turns are short, since a shared machine changes its speed within a second."""
    batches = {}
    for name, each in field.items():
        with each.turn():
            ids, batch = prompt(each.model, prompt_tokens), each.model.batch(1)
            (answer,) = each.model.answers(ids, max_new_tokens=2 + rounds * (_TURN + 1), **GREEDY)
            batch.add([answer])
            while not answer.ids:
                batch.step()
            batches[name] = batch

    def play(name: str) -> float:
        batches[name].step()
        start = time.perf_counter()
        for _ in range(_TURN):
            batches[name].step()
        return _TURN / (time.perf_counter() - start)

    rates = _in_turns(field, play, rounds)
    if not all(batches.values()):
        raise SystemExit("the answers filled the context before the last turn; give fewer --rounds")
    return rates


def _in_turns(field: Mapping[str, Contestant], play: Callable[[str], float], rounds: int) -> Rates:
    rates: Rates = {name: [] for name in field}
    for number in range(rounds):
        for name in random.Random(number).sample(list(field), len(field)):
            with field[name].turn():
                rates[name].append(play(name))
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
