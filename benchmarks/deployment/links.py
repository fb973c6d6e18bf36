"""Three hosts in network namespaces, each with only its part: the tokens, and the cost of 5 ms links.

Needs root, iproute2, vde-switch and vde-wirefilter. The runner is on the first host.
"""

import contextlib
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import combinations
from pathlib import Path

from benchmarks.deployment.setting import GREEDY, compiled, keys_for, options, predicted, prompt, spread
from fleet import Fleet, Lab

from qplan.runtime import Bundle, Links

_HOSTS, _DELAY_MS, _PROMPT, _TOKENS = ("one", "two", "three"), 5, 32, 32


def main() -> None:
    given = options(__doc__, rounds=8, awake="keep the cores from halting while a frame is on its way")
    hosts = {name: f"{address}:7101" for name, address in Lab(*_HOSTS).addresses.items()}
    near, far = (
        compiled(
            given,
            f"three-{ms}ms",
            hosts,
            links=[
                {"between": p, "bandwidth": "1 Gbit/s", "latency": f"{ms} ms"} for p in combinations(hosts, 2)
            ],
            workload={"prompt_tokens": _PROMPT, "new_tokens": _TOKENS},
        )
        for ms in (0, _DELAY_MS)
    )
    whole, keys, prefix = compiled(given, "whole", {}), keys_for(far), _installed(far)
    if given.prepare:
        return
    with contextlib.ExitStack() as stack:
        models, labs = {}, {}
        for delayed in (False, True):
            lab = labs[delayed] = stack.enter_context(Lab(*_HOSTS))
            for host in _HOSTS * delayed:
                lab.delay(host, _DELAY_MS / 2)  # a packet crosses two cables
            stack.enter_context(Fleet(far, "--keys", keys, command=partial(_command, lab, prefix)))
            with lab.inside(_HOSTS[0]):
                models[delayed] = stack.enter_context(Bundle(prefix / "runner/current", links=Links(keys)))
                models[delayed].generate([1], max_new_tokens=2)
        ids = prompt(models[True], _PROMPT)
        expected, costs = Bundle(whole).generate(ids, max_new_tokens=_TOKENS, **GREEDY).ids, []
        for core in os.sched_getaffinity(0) if given.awake else ():
            stack.enter_context(_awake(core))
        for number in range(given.rounds):
            seconds = {}
            for delayed in random.Random(number).sample(list(models), 2):
                with labs[delayed].inside(_HOSTS[0]):  # this thread dials the direct links
                    start = time.perf_counter()
                    found = models[delayed].generate(ids, max_new_tokens=_TOKENS, **GREEDY).ids
                    seconds[delayed] = time.perf_counter() - start
                if found != expected:
                    sys.exit(f"the tokens differ from one device's: {found}, {expected}")
            costs.append(seconds[True] - seconds[False])
    cost = predicted(far)["latency_s"] - predicted(near)["latency_s"]
    print(f"the tokens are one device's; the links' delay costs {spread(costs, 3)} s a request, measured")
    print(f"predicted: {cost:.3f} s; measured over predicted: {spread([each / cost for each in costs])}")


@contextlib.contextmanager
def _awake(core: int) -> Iterator[None]:
    """A loop that gives way to all other work. A virtual core that halts is slow to come back."""
    with subprocess.Popen(
        ["taskset", "-c", str(core), "chrt", "-i", "0", "sh", "-c", "while :; do :; done"]
    ) as loop:
        try:
            yield
        finally:
            loop.kill()


def _installed(folder: Path) -> Path:
    """From wheels, in a namespace with no network. No environment has torch."""
    parts, prefix = folder.with_name("parts"), folder.with_name("installed")
    if not prefix.exists():
        subprocess.run([sys.executable, folder / "run.py", "pack", parts, "--wheels"], check=True)
        for part in parts.iterdir():
            subprocess.run(
                ["unshare", "-n", sys.executable, part / "install.py", "--prefix", prefix], check=True
            )
    if found := list(prefix.glob("*/current/venv/lib/*/site-packages/torch")):
        sys.exit(f"torch is installed: {found}")
    return prefix


def _command(lab: Lab, prefix: Path, host: str) -> list[object]:
    home = prefix / f"host-{host}/current"
    return [*lab.on(host), "env", "-u", "PYTHONPATH", home / "venv/bin/python", home / "run.py"]


if __name__ == "__main__":
    main()
