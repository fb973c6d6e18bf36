"""The predicted rates of Llama-3.1-8B at int4 on Raspberry Pi 5s, and the time that the search takes."""

import argparse
import json
import time
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from benchmarks.planning import models
from benchmarks.planning.tables import show

from qplan.data.plan import Decision
from qplan.data.profile import Profile
from qplan.data.target import Target
from qplan.planner import choose_plan
from qplan.target import load_target

_MODEL = "Llama-3.1-8B"


def cluster(count: int, latency: str, work: Path) -> Target:
    """The first board takes the requests."""
    names = [f"pi{number}" for number in range(count)]
    board = {"preset": "raspberry-pi-5", "backend": "tvm"}
    stated = {
        "hosts": {f"{name}-host": {"address": f"{name}.local:7101"} for name in names[1:]},
        "devices": {name: board | ({"host": f"{name}-host"} if name != names[0] else {}) for name in names},
        "links": [
            {"between": x, "bandwidth": "1 Gbit/s", "latency": latency} for x in combinations(names, 2)
        ],
        "workload": {"weights": "int4", "max_context": 2048},
    }
    work.mkdir(parents=True, exist_ok=True)
    (path := work / "boards.yaml").write_text(json.dumps(stated))
    return load_target(path)


def problem(count: int, latency: str, work: Path) -> tuple[Profile, Target]:
    """The model is traced for one pair, since the boards are alike."""
    profile, pair = models.problems(_MODEL, cluster(2, "0", work), work)["int4"]
    target = replace(cluster(count, latency, work), workload=pair.workload)
    return replace(profile, on_device=dict.fromkeys(target.devices, profile.layers_on("pi0"))), target


def _row(decision: Decision, prompt_tokens: int) -> list[str]:
    first_s, token_s = decision.prediction.first_token_s, decision.prediction.per_token_s
    assert first_s and token_s
    sites = dict.fromkeys(",".join(each.site for each in route) for route in decision.plan.phases.values())
    rates = f"{prompt_tokens / first_s:.1f}", f"{1 / token_s:.2f}"
    return [" then ".join(sites), *rates, f"{decision.prediction.energy_j:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/planning"))
    parser.add_argument("--latencies", nargs="+", default=["0.1 ms", "0.5 ms", "5 ms"], help="one way")
    parser.add_argument("--boards", nargs="+", type=int, default=[1, 2, 4, 8])
    given, rows = parser.parse_args(), []
    for latency in given.latencies:
        for count in given.boards:
            profile, target = problem(count, latency, given.work)
            started = time.process_time()
            cells = _row(choose_plan(profile, target), target.workload.prompt_tokens)
            rows.append([latency, count, *cells, f"{time.process_time() - started:.2f}"])
    header = (
        "latency",
        "boards",
        "plan",
        "prefill, tokens/s",
        "decode, tokens/s",
        "J a request",
        "search, CPU s",
    )
    show(f"{_MODEL} at int4 on gigabit links: predictions", header, rows)


if __name__ == "__main__":
    main()
