"""A calibrated target's predictions against measurements, on models and lengths that the kit does not have.

Run `qplan calibrate` on TARGET first. Run this once with --prepare; then run nothing else while it measures.
"""

import argparse
import pickle
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from benchmarks.planning.tables import show

from qplan.data.profile import Profile
from qplan.data.target import Target, Workload
from qplan.planner import choose_plan
from qplan.runtime import Bundle
from qplan.runtime.calibration import time_request
from qplan.target import load_target

MODELS = ("distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
_NEW_TOKENS, _CONTEXT = 9, 1024
_FIELDS = {"prefill": "first_token_s", "decode": "per_token_s"}


class Result(NamedTuple):
    choice: tuple[str, int]  # the model and the prompt's length: what a user would choose a plan for
    rounds_s: list[float]
    calibrated_s: float
    interval_s: tuple[float, float]
    datasheet_s: float

    @property
    def measured_s(self) -> float:
        return statistics.median(self.rounds_s)


def engines(target: Target) -> Iterator[tuple[str, Target]]:
    """Each calibrated engine and precision, as a target of its own."""
    for name, device in target.devices.items():
        for each in device.calibrations:
            alone = device.through(each.backend) if device.engines else device
            workload = Workload(1, 1, _CONTEXT, weights=each.weights)
            yield (
                f"{name}.{each.backend}.{each.weights}",
                Target({name: alone}, target.pools, workload=workload),
            )


def prepare(model: str, target: Target, work: Path) -> None:
    from qplan.calibration.kit import write_model
    from qplan.data.plan import Search
    from qplan.frontend import trace_model
    from qplan.passes.costs import profile_on
    from qplan.passes.load import Source
    from qplan.passes.quantise import quantise

    whole, _ = trace_model(Source(model), next(engines(target))[1], Search(), weights=True)
    narrowed = {}
    for key, alone in engines(target):
        if (weights := alone.workload.weights) not in narrowed:
            narrowed[weights] = replace(whole, program=quantise(whole.program, alone.workload)[0])
        traced, folder = narrowed[weights], work / Path(model).name / key
        write_model(traced, alone, folder)
        (folder / "profile.pickle").write_bytes(
            pickle.dumps(profile_on(traced.program, traced.layers, alone))
        )


def measure(folder: Path, alone: Target, prompts: Sequence[int], rounds: int) -> Iterator[tuple[str, Result]]:
    bundle, profile = Bundle(folder), pickle.loads((folder / "profile.pickle").read_bytes())
    assert isinstance(profile, Profile)
    time_request(bundle, 8, 3, rounds)
    times = [{n: time_request(bundle, n, _NEW_TOKENS, seed) for n in prompts} for seed in range(rounds)]
    plain = {name: replace(device, calibrations=()) for name, device in alone.devices.items()}
    for prompt in prompts:
        job = replace(alone, workload=replace(alone.workload, prompt_tokens=prompt, new_tokens=_NEW_TOKENS))
        ours, sheet = (choose_plan(profile, each).prediction for each in (job, replace(job, devices=plain)))
        for phase, field in _FIELDS.items():
            predicted = getattr(ours, field), ours.interval[field], getattr(sheet, field)
            yield phase, Result((folder.parent.name, prompt), [t[prompt][phase] for t in times], *predicted)


def row(results: Sequence[Result]) -> list[object]:
    measured = np.array([each.measured_s for each in results])
    ours, sheet = np.array([(each.calibrated_s, each.datasheet_s) for each in results]).T
    choices = defaultdict(list)
    for each in results:
        choices[each.choice].append(each)
    near = sum(
        min(plans, key=lambda each: each.calibrated_s).measured_s <= 1.05 * min(p.measured_s for p in plans)
        for plans in choices.values()
    )
    return [
        len(results),
        *(f"{np.abs(found / measured - 1).mean():.1%}" for found in (ours, sheet)),
        f"{1 - ((ours - measured) ** 2).sum() / ((measured - measured.mean()) ** 2).sum():.3f}",
        f"{statistics.mean(r.interval_s[0] <= r.measured_s <= r.interval_s[1] for r in results):.0%}",
        f"{near} of {len(choices)}",
        f"{statistics.mean((max(r.rounds_s) - min(r.rounds_s)) / r.measured_s for r in results):.1%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path, metavar="TARGET")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--prompts", nargs="+", type=int, default=(40, 200, 600))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", type=Path, default=Path("build/accuracy"))
    parser.add_argument("--prepare", action="store_true", help="emit the models, and measure nothing")
    given = parser.parse_args()
    if not any(engines(target := load_target(given.target))):
        parser.error(f"{given.target} has no calibration that holds; run qplan calibrate")
    results = defaultdict(list)
    for model in given.models:
        if given.prepare:
            prepare(model, target, given.work)
            continue
        for key, alone in engines(target):
            for phase, found in measure(
                given.work / Path(model).name / key, alone, given.prompts, given.rounds
            ):
                print(key, phase, found, file=sys.stderr, flush=True)
                results[phase].append(found)
    header = ["phase", "plans", "mean error", "uncalibrated", "R²", "in the interval", "best within 5%"]
    if results:
        show("Held-out plans", [*header, "range of the rounds"], ([p, *row(r)] for p, r in results.items()))


if __name__ == "__main__":
    main()
