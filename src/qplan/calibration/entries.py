"""From measurements to a device's calibration: static rates, the telemetry path, and power."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median

from qplan.calibration import telemetry
from qplan.calibration.power import fit_power
from qplan.calibration.results import RequestResult, ResultEntry, Results, Sample
from qplan.data.formats import FORMATS
from qplan.data.rates import Calibration, CostModel
from qplan.data.target import Device, Workload
from qplan.planner import fitting
from qplan.planner.constants import CONSTANTS
from qplan.runtime.telemetry.gate import distance, signals
from qplan.target.conditions import in_condition, threads_of, whole_gate

MOST_STOLEN = 0.05
_CALM = 2 * telemetry.MOVED  # two conditions that are nearer count as one


def calibrated(
    entry: ResultEntry, results: Results, device: Device, like: Calibration | None = None
) -> Calibration:
    """Fits an entry's cost models: a kit replaces them, and a bench refines them. `device` has its engine."""
    known = device.calibration(entry.weights, entry.activations)
    known = known if known and known.processor == results.processor else None
    refines = known is not None and results.source == "bench"
    baseline = known.baseline if known and refines else _usual(entry)
    threads = threads_of(device, results.cpus)

    def moved(sample: Sample) -> dict[str, float]:
        return signals(sample.figures, baseline, threads, results.cpus)

    def is_calm(sample: Sample) -> bool:
        return distance(moved(sample)) < _CALM if results.source == "bench" else not sample.competing

    start = known if refines else like
    models = dict(known.models) if known else {}
    if known and distance(signals(baseline, known.baseline, threads, results.cpus)) >= _CALM:
        models = _carried_over(known, device, baseline)
    for names in {tuple(run.heads.values()): run.heads for run in entry.runs}.values():
        runs = [run for run in entry.runs if run.heads == names]
        earlier = {
            phase: start.models[name] for phase, name in names.items() if start and name in start.models
        }
        if requests := [
            found for run in runs if (found := _timed(run, entry, device, [*filter(is_calm, run.samples)]))
        ]:
            kind = "decode" in names, "convolution" in names.values()
            assumed = CONSTANTS.rates_of(
                device, Workload(weights=entry.weights, activations=entry.activations), *kind
            )
            fitted = fitting.calibrate(assumed, requests, earlier, same_device=refines)
        else:
            fitted = earlier
        for phase, model in fitted.items():
            # A gate is about the device and its engine, so new static rates keep it.
            learned = models[names[phase]].gate if names[phase] in models else {}
            seen = [
                telemetry.Observation(moved(sample), sample.seconds[phase] / usual_s)
                for run in runs
                if (usual_s := _usual_s(run, phase, [*filter(is_calm, run.samples)], model, entry, device))
                for sample in run.samples
                if not is_calm(sample)
            ]
            gate = telemetry.train(whole_gate(device, names[phase], learned), learned, seen)
            models[names[phase]] = replace(model, gate=gate)
    power = fit_power(entry, device, models) or (known.power if known else None)
    origin = start.like if start else None
    return Calibration(
        entry.backend,
        entry.weights,
        results.processor,
        models,
        entry.activations,
        results.cpus,
        baseline,
        power,
        origin,
    )


def undisturbed(stolen: Sequence[float]) -> list[int]:
    """The rounds to keep: those that a hypervisor left alone, or else the two that it took least from."""
    return [i for i, share in enumerate(stolen) if share <= max(MOST_STOLEN, *sorted(stolen)[:2])]


def _carried_over(known: Calibration, device: Device, baseline: Mapping[str, float]) -> dict[str, CostModel]:
    """An entry has one condition, so cost models that are not measured again become predictions for it."""
    (found,) = in_condition(replace(device, calibrations=(known,)), baseline).calibrations
    return {
        name: CostModel(fitting.slowed(model.rates, model.slowdown), model.stretch - 1, model.gate)
        for name, model in found.models.items()
    }


def _usual(entry: ResultEntry) -> dict[str, float]:
    """The middle one, by load, of the conditions that were not the kit's own doing."""
    found = [sample.figures for run in entry.runs for sample in run.samples if not sample.competing]
    return sorted(found, key=lambda figures: figures.get("load", 0.0))[(len(found) - 1) // 2]


def _run(run: RequestResult, phase: str, entry: ResultEntry, device: Device, seconds: float) -> fitting.Run:
    return fitting.Run(
        run.load(device, phase),
        device.peak_flops[FORMATS[entry.weights].rate],
        device.bandwidth_bytes_s,
        seconds,
    )


def _timed(
    run: RequestResult, entry: ResultEntry, device: Device, samples: Sequence[Sample]
) -> fitting.TimedRequest | None:
    if not samples:
        return None
    samples = [samples[index] for index in undisturbed([each.stolen for each in samples])]
    medians = {phase: median(each.seconds[phase] for each in samples) for phase in run.heads}
    return fitting.TimedRequest(run.model, {p: _run(run, p, entry, device, s) for p, s in medians.items()})


def _usual_s(
    run: RequestResult,
    phase: str,
    calm: Sequence[Sample],
    model: CostModel,
    entry: ResultEntry,
    device: Device,
) -> float:
    """Measured if it can be, so that the static path's own error is not learned as a slowdown."""
    if calm:
        return median(each.seconds[phase] for each in calm)
    return _run(run, phase, entry, device, 1.0).predicted_s(model.rates)
