"""Fits a calibration to the kit's raw timings, with the product's code, and predicts each measured plan."""

import json
import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from benchmarks.planning.accuracy.cases import CONTEXT, ENGINES, NEW_TOKENS, target_in

from qplan.calibration.entries import MOST_STOLEN, undisturbed
from qplan.calibration.fit import Like, fit
from qplan.calibration.results import Results
from qplan.data.plan import Prediction
from qplan.data.target import Target, Workload
from qplan.planner import choose_plan
from qplan.target import load_target
from qplan.target.conditions import in_condition
from qplan.target.editing import write_calibration

FIELDS = {"prefill": "first_token_s", "decode": "per_token_s", "forward": "latency_s"}
_NEAREST = 15  # one reference run is as noisy as any other, so this many count together


class Point(NamedTuple):
    """One phase of one plan, at one length and load."""

    model: str
    plan: str
    length: int
    load: str
    phase: str
    rounds_s: list[float]
    predicted_s: float
    interval_s: tuple[float, float]

    @property
    def measured_s(self) -> float:
        return median(self.rounds_s)


class Data:
    """With `corrected`, each time is divided by how slow the reference ran around it."""

    def __init__(self, work: Path, corrected: bool) -> None:
        self.work = work
        self.raw = {path.stem: json.loads(path.read_text()) for path in sorted((work / "raw").glob("*.json"))}
        samples = [each for each in _samples(self.raw) if "reference" in each and not each.get("competing")]
        times = np.array([each["at"] for each in samples])
        robbed = np.array([each.get("stolen", 0.0) > MOST_STOLEN for each in samples])
        for phase in ("prefill", "decode") if corrected else ():
            seconds = np.array([each["reference"][phase] for each in samples])
            for sample in samples:
                # Those that the hypervisor disturbed say little of those that it did not.
                unlike = robbed != (sample.get("stolen", 0.0) > MOST_STOLEN)
                nearest = np.argsort(abs(times - sample["at"]) + 60 * unlike)[:_NEAREST]
                slow = np.median(seconds[nearest]) / np.median(seconds)
                for own in sample["seconds"].keys() & (
                    {"decode"} if phase == "decode" else {"prefill", "forward"}
                ):
                    sample["seconds"][own] /= slow

    def kits(self, mode: str) -> dict[str, Any]:
        return {
            name: data for name, data in self.raw.items() if name.startswith("kit.") and name.endswith(mode)
        }

    def calibrated(self, kits: Mapping[str, Any], like: Like | None = None, suffix: str = "") -> Target:
        """Through the target's file, as a user's would go. With a `suffix`, the kits ran on those devices."""
        devices, measured = target_in(self.work).devices, {}
        for name, kit in kits.items():
            entries = [
                {
                    **each,
                    "device": each["device"] + suffix,
                    "hardware": devices[each["device"] + suffix].digest,
                }
                for each in kit["entries"]
            ]
            measured[name] = Results.model_validate({**kit, "entries": entries})
        path = self.work / "here.yaml"
        write_calibration(path, path, fit(measured, target_in(self.work), like).entries)
        found = load_target(path)
        return replace(found, devices={e: replace(found.devices[e + suffix], name=e) for e in ENGINES})

    def predict(
        self, target: Target, model: str, plan: str, length: int, new: int = NEW_TOKENS
    ) -> Prediction:
        search, profiles = pickle.loads((self.work / "plans" / f"{model}.pickle").read_bytes())[plan]
        workload = Workload(length or 1, new, CONTEXT, weights=plan.partition(".")[0])
        return choose_plan(profiles[length], replace(target, workload=workload), search).prediction

    def points(
        self, target: Target, models: Sequence[str], mode: str, telemetry: bool = False, only: str = ""
    ) -> Iterator[Point]:
        for model in models:
            groups = defaultdict(list)
            for sample in self.raw.get(f"{model}.{mode}", ()):
                if only in ("", sample["plan"]):
                    groups[sample["plan"], sample["length"], sample["load"]].append(sample)
            for key, samples in sorted(groups.items()):
                samples = [samples[i] for i in undisturbed([each.get("stolen", 0.0) for each in samples])]
                read = {
                    name: median(s["condition"][name] for s in samples) for name in samples[0]["condition"]
                }
                devices = {n: in_condition(d, read if telemetry else {}) for n, d in target.devices.items()}
                found = self.predict(replace(target, devices=devices), model, *key[:2])
                for phase in samples[0]["seconds"]:
                    rounds, field = [each["seconds"][phase] for each in samples], FIELDS[phase]
                    yield Point(
                        model, *key, phase, rounds, getattr(found, field), found.interval.get(field, (0, 0))
                    )


def _samples(data: Any) -> Iterator[dict[str, Any]]:
    if isinstance(data, dict) and "condition" in data:
        yield data
    elif isinstance(data, dict | list):
        for part in data.values() if isinstance(data, dict) else data:
            yield from _samples(part)
