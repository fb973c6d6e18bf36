"""The planner's predictions and choice against measurements, on two pinned workers at several link delays.

The workers and each link are calibrated as the manual says. Since a shared machine's speed drifts, every plan
is also predicted from the times of one worker in the same rounds. Exits with 1 if a choice is not the best.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from benchmarks.deployment import pinned
from benchmarks.deployment.setting import compiled, keys_for, parser, spread
from benchmarks.planning.tables import show
from fleet import Lab, write_target

if TYPE_CHECKING:
    from qplan.data.profile import Profile
    from qplan.data.target import Target

_FIRST, _SECOND = pinned.NAMES
_SPLITS = {"one": _FIRST, "pipeline": f"{_FIRST},{_SECOND}", "group": f"{_FIRST}+{_SECOND}"}
_PROMPT, _TOKENS, _LONG = 128, 64, 1024
_STEPS = ("device", "memory", "links", "long", "judge")
Timings = Mapping[str, Any]


def main() -> int:
    arguments = parser(__doc__, rounds=4)
    arguments.add_argument("--prefills", type=int, default=4, help="rounds of prefill")
    arguments.add_argument("--delays", nargs="+", type=float, default=[0, 1, 5], help="one way, in ms")
    arguments.add_argument(
        "--steps", nargs="+", choices=_STEPS, default=_STEPS, help="each keeps its results"
    )
    given = arguments.parse_args()
    given.threads = 1
    bench = _Bench(given)
    if given.prepare:
        return 0
    if "device" in given.steps:
        bench.time_device()
    if "memory" in given.steps:
        bench.time_memory()
    for delay_ms in given.delays if "links" in given.steps else ():
        bench.time_link(delay_ms)
        bench.time_plans(delay_ms)
    if "long" in given.steps:
        bench.time_long_prompt(given.delays[-1])
    return int("judge" in given.steps and not bench.judge())


class _Bench:
    def __init__(self, given: argparse.Namespace) -> None:
        self._given = given
        self._bundles = {
            "one": compiled(given, "one", {_FIRST: pinned.HOSTS[_FIRST]}),
            "pipeline": compiled(given, "pipeline", pinned.HOSTS),
            "group": compiled(given, "group", pinned.HOSTS, "+"),
        }
        self._home = self._bundles["one"].with_name("choices")
        self._kit, self._target = self._home / "kit", self._home / "target.yaml"
        if not self._kit.exists():
            self._home.mkdir(exist_ok=True)
            devices = {name: {"host": name, "backend": given.backend} for name in pinned.NAMES}
            workload = {"weights": given.weights, "prompt_tokens": _PROMPT, "new_tokens": _TOKENS}
            write_target(self._target, pinned.HOSTS, devices, workload=workload, objective="latency")
            options = [
                "--target",
                self._target,
                "--device",
                _FIRST,
                "--models",
                "decoders",
                "--kit",
                self._kit,
            ]
            _run(sys.executable, "-m", "qplan", "calibrate", *options)

    def time_device(self) -> None:
        found = _run("taskset", "-c", pinned.CORES[0], sys.executable, self._kit / "run.py")
        (self._home / "device.json").write_text(found)

    def time_memory(self) -> None:
        """Unlike two boards, the cores share one memory. Notes how much faster both read it than one."""
        arrays = {core: np.ones(2**26, np.float32) for core in pinned.CORES}

        def read(core: int) -> None:
            os.sched_setaffinity(0, [core])
            for _ in range(4):
                arrays[core].max()

        def rate(cores: list[int]) -> float:
            start = time.perf_counter()
            with ThreadPoolExecutor(len(cores)) as threads:
                list(threads.map(read, cores))
            return len(cores) / (time.perf_counter() - start)

        gains = [rate(pinned.CORES) / rate([core]) for core in pinned.CORES * 8]
        (self._home / "memory.json").write_text(json.dumps(gains))

    def time_link(self, delay_ms: float) -> None:
        kit, keys = [sys.executable, self._kit / "run.py"], ["--keys", keys_for(self._kit)]
        with Lab(*pinned.NAMES) as lab:
            if delay_ms:
                lab.delay(_SECOND, delay_ms)
            words = map(str, [*pinned.on(lab, _SECOND), *kit, "echo", "--host", _SECOND, *keys])
            with subprocess.Popen([*words], stderr=subprocess.PIPE) as echo:
                try:
                    assert echo.stderr and echo.stderr.readline().startswith(b"echoing")
                    found = _run(*pinned.on(lab, _FIRST), *kit, "links", "--host", _FIRST, *keys)
                finally:
                    echo.terminate()
        (self._home / f"link-{delay_ms:g}.json").write_text(found)

    def time_plans(self, delay_ms: float) -> None:
        with self._field(delay_ms, *_SPLITS) as field:
            decode = pinned.decode_rates(field, _PROMPT, self._given.rounds)
            prefill = pinned.prefill_rates(field, _PROMPT, self._given.prefills)
        (self._home / f"plans-{delay_ms:g}.json").write_text(
            json.dumps({"decode": decode, "prefill": prefill})
        )

    def time_long_prompt(self, delay_ms: float) -> None:
        with self._field(delay_ms, "one", "pipeline") as field:
            rates = pinned.prefill_rates(field, _LONG, self._given.prefills)
        ratios = [piped / one for piped, one in zip(rates["pipeline"], rates["one"], strict=True)]
        row = [spread(rates["one"], 1), spread(rates["pipeline"], 1), spread(ratios)]
        show(f"{_LONG} tokens at {delay_ms:g} ms, measured", ["one, tokens/s", "pipeline", "ratio"], [row])

    def judge(self) -> bool:
        from qplan.compiler import plan_model
        from qplan.passes.load import Source
        from qplan.target import load_target

        planned = plan_model(Source(self._given.model), load_target(self._target))
        rows, choices = [], []
        for delay_ms in self._given.delays:
            target = replace(self._calibrated(delay_ms), workload=planned.target.workload)
            timings = json.loads((self._home / f"plans-{delay_ms:g}.json").read_text())
            rows += [[f"{delay_ms:g}", *row] for row in _errors(planned.costs, target, timings)]
            choices.append([f"{delay_ms:g}", *_choice(planned.costs, target, timings)])
        errors = "predicted ÷ measured, by the kit", "by one worker's times"
        show("Times", ["delay, ms", "plan", "phase", "measured, ms", *errors], rows)
        header = "delay, ms", "a timed exchange", *(f"{name}, measured s" for name in _SPLITS)
        show("Choices", [*header, f"chosen for {_LONG} tokens", "chosen", "measured best"], choices)
        return all(chosen == best for *_, chosen, best in choices)

    def _calibrated(self, delay_ms: float) -> "Target":
        """The cores are alike, so the second takes the first's calibration. Their memory is a pool."""
        from qplan.calibration.fit import fit
        from qplan.calibration.results import read_results
        from qplan.data.target import Pool
        from qplan.target import load_target
        from qplan.target.editing import write_calibration

        results = {
            name: read_results(self._home / name) for name in ("device.json", f"link-{delay_ms:g}.json")
        }
        found, path = fit(results, load_target(self._target)), self._home / f"target-{delay_ms:g}.yaml"
        write_calibration(self._target, path, found.entries, found.links)
        target = load_target(path)
        first, gains = target.devices[_FIRST], json.loads((self._home / "memory.json").read_text())
        alike = {
            n: replace(d, calibrations=first.calibrations, pool="ram") for n, d in target.devices.items()
        }
        pool = Pool(bandwidth_bytes_s=statistics.median(gains) * first.bandwidth_bytes_s)
        return replace(target, devices=alike, pools={"ram": pool})

    @contextlib.contextmanager
    def _field(self, delay_ms: float, *names: str) -> Iterator[dict[str, pinned.Contestant]]:
        with contextlib.ExitStack() as stack:
            yield {
                name: stack.enter_context(pinned.on_workers(self._bundles[name], delay_ms)) for name in names
            }


def _measured_s(timings: Timings, name: str) -> dict[str, float]:
    prefill, decode = (statistics.median(timings[phase][name]) for phase in ("prefill", "decode"))
    return {"prefill": _PROMPT / prefill, "decode": 1 / decode}


def _errors(profile: "Profile", target: "Target", timings: Timings) -> Iterator[list[str]]:
    from qplan.data.plan import Search
    from qplan.planner import choose_plan

    alone_s = _measured_s(timings, "one")
    tried = replace(
        target,
        devices={name: replace(device, calibrations=()) for name, device in target.devices.items()},
        trials={(name, device.backend): alone_s for name, device in target.devices.items()},
    )
    for name, split in _SPLITS.items():
        found = [choose_plan(profile, each, Search(split)).prediction for each in (target, tried)]
        for (phase, seconds), field in zip(
            _measured_s(timings, name).items(), ("first_token_s", "per_token_s"), strict=True
        ):
            ratios = (f"{getattr(each, field) / seconds:.2f}" for each in found)
            yield [name, phase, f"{seconds * 1e3:.1f}", *ratios]


def _choice(profile: "Profile", target: "Target", timings: Timings) -> list[str]:
    from qplan.planner import choose_plan

    def chosen(prompt_tokens: int) -> str:
        workload = replace(target.workload, prompt_tokens=prompt_tokens)
        plan = choose_plan(profile, replace(target, workload=workload)).plan
        if plan.phases["prefill"] != plan.phases["decode"]:
            routes = (",".join(f"{x.site}:{x.stop - x.start}" for x in own) for own in plan.phases.values())
            return " then ".join(routes)
        return "one" if len(plan.devices) == 1 else "group" if plan.stages[0].members else "pipeline"

    phases_s = {name: _measured_s(timings, name) for name in _SPLITS}
    request_s = {name: own["prefill"] + (_TOKENS - 1) * own["decode"] for name, own in phases_s.items()}
    (link,) = target.measured_links
    assert link.exchange_bytes_s and link.exchange_latency_s
    return [
        f"{link.exchange_latency_s * 1e3:.3g} ms, {link.exchange_bytes_s * 8e-6:.0f} Mbit/s",
        *(f"{seconds:.2f}" for seconds in request_s.values()),
        chosen(_LONG),
        chosen(_PROMPT),
        min(request_s, key=request_s.__getitem__),
    ]


def _run(*words: object) -> str:
    return subprocess.run([str(word) for word in words], check=True, stdout=subprocess.PIPE, text=True).stdout


if __name__ == "__main__":
    sys.exit(main())
