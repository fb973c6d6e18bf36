"""The predictor's tables in docs/benchmarks.md, from whatever has been measured."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean, median

import numpy as np
from benchmarks.planning.accuracy.cases import CASES, ENGINES
from benchmarks.planning.accuracy.compare import Data, Point
from benchmarks.planning.tables import show

from qplan.calibration.fit import Like
from qplan.data.rates import Calibration
from qplan.data.target import Target
from qplan.evaluation.screening.candidates import ScreenedModel, short_list

HELD_OUT = [name for name, case in CASES.items() if case.held_out]
_DECODED = 63  # of the default workload's request, by which plans are chosen
_COLUMNS = ["plans", "mean error", "bias", "worst", "R²", "in the interval"]


def report(work: Path) -> None:
    sets = {"no": Data(work, corrected=False), "yes": Data(work, corrected=True)}
    targets = {key: data.calibrated(data.kits("quiet")) for key, data in sets.items()}
    points = {key: list(data.points(targets[key], HELD_OUT, "quiet")) for key, data in sets.items()}
    plain = _uncalibrated(targets["no"])
    points["no, and from the data sheet"] = list(sets["no"].points(plain, HELD_OUT, "quiet"))
    rows = (
        [phase, key, *_figures(own), *_spread(own)]
        for phase in ("prefill", "decode", "forward")
        for key, every in points.items()
        if (own := [each for each in every if each.phase == phase])
    )
    show(
        "Held-out plans",
        ["phase", "drift corrected", *_COLUMNS, "range of the rounds", "odd against even"],
        rows,
    )
    show(
        "Choosing",
        ["drift corrected", "within 5%", "worst loss"],
        ([k, *_choices(p)] for k, p in points.items()),
    )
    transfers = (row for key, data in sets.items() for row in _transfers(data, targets[key], key))
    show("Transfer: decode", ["to", "drift corrected", "from", *_COLUMNS], transfers)
    show("Under load", ["predictor", "phase", *_COLUMNS], _ablation(sets["no"]))
    show(
        "Peak memory",
        ["plans of", "count", "within 10%", "over 3% under", "least", "most"],
        _memory(sets["no"], plain),
    )
    show(
        "Screening",
        ["model", "weights", "bits a byte", "predicted", "measured", "kept", "on the measured front"],
        _screening(sets["no"], targets["no"], points["no"]),
    )


def _uncalibrated(target: Target) -> Target:
    return replace(target, devices={name: replace(d, calibrations=()) for name, d in target.devices.items()})


def _figures(points: Sequence[Point]) -> list[object]:
    measured, predicted = np.array([(each.measured_s, each.predicted_s) for each in points]).T
    errors = predicted / measured - 1
    explained = 1 - ((predicted - measured) ** 2).sum() / ((measured - measured.mean()) ** 2).sum()
    inside = np.mean([each.interval_s[0] <= each.measured_s <= each.interval_s[1] for each in points])
    shares = f"{abs(errors).mean():.1%}", f"{errors.mean():+.1%}", f"{abs(errors).max():.0%}"
    return [len(points), *shares, f"{explained:.3f}", f"{inside:.0%}"]


def _spread(points: Sequence[Point]) -> list[str]:
    """The second is the error of a plan's own odd rounds, taken as a prediction of its even ones."""
    ranges = ((max(each.rounds_s) - min(each.rounds_s)) / each.measured_s for each in points)
    halves = (abs(median(each.rounds_s[::2]) / median(each.rounds_s[1::2]) - 1) for each in points)
    return [f"{mean(ranges):.0%}", f"{mean(halves):.1%}"]


def _requests(points: Iterable[Point]) -> dict[tuple[str, str, int], dict[str, np.ndarray]]:
    """By model, precision and length, and then by plan: a whole request's predicted and measured seconds."""
    found: dict = defaultdict(lambda: defaultdict(lambda: np.zeros(2)))
    for each in points:
        weights, _, plan = each.plan.partition(".")
        passes = _DECODED if each.phase == "decode" else 1
        if plan != "phases":  # its hand-over is spread over other tokens than these
            found[each.model, weights, each.length][plan] += passes * np.array(
                [each.predicted_s, each.measured_s]
            )
    return found


def _choices(points: Sequence[Point]) -> list[str]:
    losses = [
        min(plans.values(), key=lambda pair: pair[0])[1] / min(pair[1] for pair in plans.values()) - 1
        for plans in _requests(points).values()
        if len(plans) > 1
    ]
    return [f"{sum(loss <= 0.05 for loss in losses)} of {len(losses)}", f"{max(losses):.0%}"]


def _transfers(data: Data, target: Target, corrected: str) -> Iterator[list[object]]:
    """Each takes one round of the int8 decoders: ten runs."""

    def decode(found: Target, engine: str, mode: str) -> list[Point]:
        every = data.points(found, HELD_OUT, mode, only=f"int8.{engine}")
        return [each for each in every if each.phase == "decode"]

    def one_round(mode: str, engine: str) -> dict:
        kit = data.raw[f"kit.decoders.int8.{mode}"]
        (entry,) = (each for each in kit["entries"] if each["backend"] == engine)
        runs = [{**run, "samples": run["samples"][:1]} for run in entry["runs"]]
        return {mode: {**kit, "entries": [{**entry, "runs": runs}]}}

    pairs = [(a, b) for a in ENGINES for b in ENGINES if a != b]
    for title, mode, suffix, ways in (
        ("one thread", "one-thread", "-1", [(each, each) for each in ENGINES]),
        ("another engine", "quiet", "", pairs),
    ):
        found = defaultdict(list)
        for source, engine in ways if f"kit.decoders.int8.{mode}" in data.raw else ():
            known, kit = target.devices[source].calibrations, one_round(mode, engine)
            moved = tuple(replace(each, backend=engine) for each in known)
            blind = replace(
                target,
                devices={**target.devices, engine: replace(target.devices[engine], calibrations=moved)},
            )
            found["the source, with no run"] += decode(blind, engine, mode)
            found["ten runs alone"] += decode(data.calibrated(kit, None, suffix), engine, mode)
            found["the source and ten runs"] += decode(
                data.calibrated(kit, Like(source, known), suffix), engine, mode
            )
        yield from ([title, corrected, name, *_figures(points)] for name, points in found.items())


def _ablation(data: Data) -> Iterator[list[object]]:
    if not (kits := data.kits("loaded")):
        return
    trained = data.calibrated(kits)

    def with_gates(change: dict[str, float] | None) -> Target:
        def changed(calibration: Calibration) -> Calibration:
            heads = {
                k: replace(h, gate={} if change is None else {**h.gate, **change})
                for k, h in calibration.models.items()
            }
            return replace(calibration, models=heads)

        devices = {
            n: replace(d, calibrations=tuple(map(changed, d.calibrations)))
            for n, d in trained.devices.items()
        }
        return replace(trained, devices=devices)

    for name, target, telemetry in (
        ("static path alone", trained, False),
        ("telemetry, untrained", with_gates(None), True),
        ("telemetry, gate held open", with_gates({"bias": 100.0}), True),
        ("telemetry and gate", trained, True),
    ):
        points = list(data.points(target, HELD_OUT, "loaded", telemetry))
        for phase in ("prefill", "decode"):
            yield [name, phase, *_figures([p for p in points if p.phase == phase and p.load != "none"])]
        yield [name, "both, with no load", *_figures([p for p in points if p.load == "none"])]


def _memory(data: Data, target: Target) -> Iterator[list[object]]:
    errors = defaultdict(list)
    for model in HELD_OUT:
        for plan, found in data.raw.get(f"{model}.memory", {}).items():
            prediction = data.predict(target, model, plan, CASES[model].lengths[-1])
            engine, kind = plan.partition(".")[2], "decoders" if prediction.per_token_s else "other models"
            key = f"{kind}, {engine}" if engine in ENGINES else "splits in one process"
            errors[key].append(sum(prediction.memory_bytes.values()) / found["VmHWM"] - 1)
    for key, own in sorted(errors.items()):
        counts = sum(abs(each) <= 0.1 for each in own), sum(each < -0.03 for each in own)
        yield [key, len(own), *counts, f"{min(own):+.1%}", f"{max(own):+.1%}"]


def _screening(data: Data, target: Target, points: Sequence[Point]) -> Iterator[list[object]]:
    """Each candidate at its shorter prompt, on the engine that is predicted to be fastest."""
    requests, predicted, measured = _requests(points), [], []
    for model in HELD_OUT:
        length = CASES[model].lengths[0]
        for weights, score in data.raw.get(f"{model}.quality", {}).items():
            plans = requests[model, weights, length]
            engine = min(plans.keys() & set(ENGINES), key=lambda name: plans[name][0])
            prediction = data.predict(target, model, f"{weights}.{engine}", length)
            for candidates, seconds in zip((predicted, measured), plans[engine], strict=True):
                candidates.append(
                    ScreenedModel(model, weights, score, replace(prediction, latency_s=seconds))
                )
    truth = {(each.model, each.weights): each for each in short_list(measured, "latency_s", False)}
    for each in short_list(predicted, "latency_s", False):
        true = truth[each.model, each.weights]
        seconds = (f"{one.prediction.latency_s:.2f} s" for one in (each, true))
        yield [
            each.model,
            each.weights,
            f"{each.score:.3f}",
            *seconds,
            *(not one.dropped for one in (each, true)),
        ]
