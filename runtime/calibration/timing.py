"""Times a kit's models, and notes beside each run the machine's condition and the energy that it took."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..bundle import Bundle
from ..engines import Chunk, twin_cause
from ..errors import BundleError
from ..format.phases import DECODE
from ..inputs import feeds
from ..telemetry.condition import read_condition, stolen_s
from ..telemetry.energy import metered_gpus
from ..telemetry.meters import Meter, find_meter, open_meter
from ..telemetry.sysfs import SensorError
from . import architecture
from .competitors import competing, for_training

Timer = Callable[[Bundle, Mapping[str, Any], Meter | None], dict[str, Any]]
_ENOUGH_S = 30.0  # for each entry; on a slow device, no third round begins after this long
_SETTLING_S, _METERED_S = 0.5, 1.0  # for a steady power: the wait, and then the span of its mean


def time_request(bundle: Bundle, run: Mapping[str, Any], meter: Meter | None = None) -> dict[str, Any]:
    """`seconds` by phase, as the planner counts them, and with a meter the mean `watts`."""
    marks = []

    def mark() -> None:
        marks.append((meter.joules() if meter else 0.0, time.perf_counter()))

    if bundle.task.generates:
        ids = _prompt(bundle, run)
        (answer,) = bundle.answers(
            ids, max_new_tokens=run["new_tokens"], ignore_eos=True, speculation=False, generation_config=False
        )
        batch = bundle.batch(1)
        batch.add([answer])
        mark()
        while not answer.ids:
            batch.step()
        mark()
        while batch:
            batch.step()
        passes = {"prefill": 1, "decode": len(answer.ids) - 1}
    else:
        arrays = _arrays(bundle, run)
        bundle.infer(arrays)  # a deployed model meets the same shapes again and again
        mark()
        bundle.infer(arrays)
        passes = {"forward": 1}
    mark()
    steps = dict(zip(passes, np.diff(marks, axis=0).tolist(), strict=True))
    found = {"seconds": {phase: seconds / passes[phase] for phase, (_, seconds) in steps.items()}}
    return found | ({"watts": {phase: j / s for phase, (j, s) in steps.items()}} if meter else {})


def sustained_watts(bundle: Bundle, run: Mapping[str, Any], meter: Meter) -> dict[str, float]:
    """By phase, while it runs over and over: for a meter that lags, which would miss a single request."""
    if not bundle.task.generates:
        arrays = _arrays(bundle, run)
        return {"forward": _watts_during(lambda: bundle.infer(arrays), meter)}
    ids, executor = _prompt(bundle, run), bundle.pipeline
    return {
        "prefill": _watts_during(lambda: executor.prefill(0, ids), meter),
        "decode": _watts_during(lambda: executor.step(ids[:1], [Chunk(0, len(ids), 1)], DECODE), meter),
    }


def _watts_during(work: Callable[[], object], meter: Meter) -> float:
    marks = []
    for seconds in (_SETTLING_S, _METERED_S):
        end = time.perf_counter() + seconds
        work()
        while time.perf_counter() < end:
            work()
        marks.append((meter.joules(), time.perf_counter()))
    (start_j, start_s), (end_j, end_s) = marks
    return (end_j - start_j) / (end_s - start_s)


def _prompt(bundle: Bundle, run: Mapping[str, Any]) -> list[int]:
    return np.random.default_rng(0).integers(0, bundle.decoder.vocabulary, run["prompt_tokens"]).tolist()


def _arrays(bundle: Bundle, run: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return feeds.sample(bundle.manifest, feeds.typical_sizes(bundle.manifest) | run.get("sizes", {}))


def take_sample(bundle: Bundle, run: Mapping[str, Any], meter: Meter | None = None) -> dict[str, Any]:
    """Of a warm model, with the share of its time that was `stolen`."""
    if bundle.task.generates:  # the system may have dropped its mapped weights while the others ran
        bundle.generate([0], max_new_tokens=1, speculation=False)
    before_s, start = stolen_s(), time.perf_counter()
    found = time_request(bundle, run, meter)
    return {**found, "stolen": round(min(1.0, (stolen_s() - before_s) / (time.perf_counter() - start)), 3)}


def measure(
    folder: Path,
    entries: Sequence[dict[str, Any]],
    settings: Mapping[str, Any],
    timer: Timer = take_sample,
    load: Callable[[Path], Bundle] = Bundle,
) -> None:
    """Adds `samples` to each entry's runs, or gives it a `failure`.

    All take turns, so that a slow spell of the machine falls on every engine and request alike.
    """
    subjects = [_Subject(entry, folder, timer) for entry in entries]

    def each(action: Callable[[_Subject], None]) -> None:
        for subject in (subject for subject in subjects if "failure" not in subject.entry):
            try:
                action(subject)
            except BundleError as error:  # the other engines and devices still count
                subject.entry["failure"] = str(error).replace(f"{folder}/", "")

    each(lambda subject: subject.prepare(load, settings["meter"]))
    start = time.perf_counter()
    for index in range(settings["rounds"]):
        if index < 2 or time.perf_counter() - start < _ENOUGH_S * len(subjects):
            each(_Subject.take_round)
    each(_Subject.take_power)
    for competitors in for_training() if settings["under_load"] else ():
        with competing(competitors):
            each(_Subject.take_disturbed_round)


class _Subject:
    """One entry of a kit, loaded."""

    def __init__(self, entry: dict[str, Any], folder: Path, timer: Timer) -> None:
        self.entry, self._folder, self._timer = entry, folder, timer
        self._sensor, self._arch = entry.pop("sensor", None), entry.pop("arch", None)
        self._bundles: dict[str, Bundle] = {}
        self._meter: Meter | None = None

    def prepare(self, load: Callable[[Path], Bundle], meter: str) -> None:
        longest = {run["model"]: run for run in self.entry["runs"]}
        self._bundles = {name: load(self._folder / name) for name in longest}
        self._check_machine()
        self._meter = _meter(next(iter(self._bundles.values())), self.entry, meter)
        for name, run in longest.items():  # loads it, and sizes its buffers
            time_request(self._bundles[name], run)

    def _check_machine(self) -> None:
        cure = "run the kit on that device, or correct its `arch` and make a new kit"
        if self._arch not in (None, here := architecture()):
            raise BundleError(f"{self.entry['device']} is {self._arch}, and this machine is {here}; {cure}")
        for stage in (stage for bundle in self._bundles.values() for stage in bundle.manifest.stages):
            if cause := twin_cause(stage):
                raise BundleError(f"{cause}, so only its slower twin could be timed; {cure}")

    def take_round(self) -> None:
        self._take(self.entry["runs"], None if self._meter and self._meter.lags else self._meter)

    def take_power(self) -> None:
        """At rest with the models loaded, which keeps a GPU awake; and at work, for a meter that lags."""
        if not (meter := self._meter):
            return
        self.entry["idle_w"] = _watts_during(lambda: time.sleep(_SETTLING_S), meter)
        self.entry["meter"] = meter.name
        for run in self.entry["runs"] if meter.lags else ():
            run["samples"][-1]["watts"] = sustained_watts(self._bundles[run["model"]], run, meter)

    def take_disturbed_round(self) -> None:
        """Of each model's shortest request. A meter would count the competitors too."""
        self._take({run["model"]: run for run in reversed(self.entry["runs"])}.values(), None, competing=True)

    def _take(self, runs: Iterable[dict[str, Any]], meter: Meter | None, **flags: bool) -> None:
        condition = read_condition(self._sensor)
        for run in runs:
            sample = self._timer(self._bundles[run["model"]], run, meter)
            run.setdefault("samples", []).append({**sample, "condition": condition, **flags})


def _meter(bundle: Bundle, entry: dict[str, Any], spec: str) -> Meter | None:
    """One that is named must work."""
    if spec != "auto":
        return None if spec == "model" else open_meter(spec)
    try:
        return find_meter(metered_gpus(bundle.folder, bundle.manifest), processor=False)
    except SensorError as error:
        entry["unmetered"] = str(error)
        return None
