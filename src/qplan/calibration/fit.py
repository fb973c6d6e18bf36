"""Checks results against the target, and fits them as the entries and links of its `calibration`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

import numpy as np

from qplan.backends import BACKENDS
from qplan.calibration.entries import MOST_STOLEN, calibrated
from qplan.calibration.results import ResultEntry, Results, TimedLink, Trips
from qplan.data.formats import FORMATS, FormatName
from qplan.data.rates import Calibration
from qplan.data.target import Device, Target
from qplan.data.timed import FAMILY_OF
from qplan.errors import QplanError
from qplan.target.calibration import engine_of, entry_text, may_be
from qplan.target.values import suggest

_BUSY_LOAD = 0.5


@dataclass
class Fitted:
    """Entries and links are as the target's file holds them."""

    entries: list[dict[str, Any]] = field(default_factory=list)
    links: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Like:
    """The calibrations that a transfer starts from."""

    name: str  # as it was given
    calibrations: Sequence[Calibration]

    @staticmethod
    def named(name: str, target: Target) -> "Like":
        device, _, backend = name.partition(":")
        if device not in target.devices:
            raise QplanError(
                f"--like {name}: {target.source} has no such device; {suggest(device, target.devices)}"
            )
        found = [
            each for each in target.devices[device].calibrations if backend.lower() in ("", each.backend)
        ]
        if not found:
            raise QplanError(
                f"--like {name}: {target.source} has no calibration of it that holds; calibrate it first"
            )
        return Like(device, found)

    @property
    def families(self) -> list[str]:
        return [*dict.fromkeys(FAMILY_OF[name] for each in self.calibrations for name in each.models)]

    def nearest(self, backend: str, weights: FormatName) -> Calibration:
        found = max(self.calibrations, key=lambda each: (each.weights == weights, each.backend == backend))
        return replace(found, like=f"{self.name} ({found.backend}, {found.weights})")


def fit(measured: Mapping[str, Results], target: Target, like: Like | None = None) -> Fitted:
    """`measured` is by place. Kits count first; then the benches of one engine and precision, together."""
    found, devices = Fitted(), dict(target.devices)
    batches: dict[tuple[str, ...], tuple[Results, ResultEntry]] = {}
    for place, results in sorted(measured.items(), key=lambda item: item[1].source == "bench"):
        found.links += [_link(link, target, place) for link in results.links]
        for entry in results.entries:
            if entry.failure:
                found.notes.append(f"{entry.label} is not measured: {entry.failure}")
                continue
            _check(entry, results, target, place)
            subject = entry.device, entry.backend, entry.weights, entry.activations
            key: tuple[str, ...] = (results.source, results.processor, *subject)
            runs = [*batches[key][1].runs, *entry.runs] if key in batches else entry.runs
            batches[key] = results, entry.model_copy(update={"runs": runs})
    texts = {}
    for key, (results, entry) in batches.items():
        device = replace(devices[entry.device], backend_spec=BACKENDS[entry.backend])
        new = calibrated(entry, results, device, like.nearest(entry.backend, entry.weights) if like else None)
        found.notes += _notes(entry, results, new, device.calibration(entry.weights, entry.activations))
        devices[device.name] = replace(device, calibrations=(new, *device.calibrations))
        texts[key[2:]] = entry_text(new, device)
    return replace(found, entries=[*texts.values()], notes=[*dict.fromkeys(found.notes)])


def _check(entry: ResultEntry, results: Results, target: Target, place: str) -> None:
    device: Device | None = target.devices.get(entry.device)
    cure = "make a new kit" if results.source == "kit" else "compile for this target, and bench again"
    if not device or device.digest != entry.hardware or FORMATS[entry.weights].rate not in device.peak_flops:
        raise QplanError(f"{place}: {entry.label:.80} is not as {target.source} now states it; {cure}")
    if entry.engine != (now := engine_of(entry.backend)):
        raise QplanError(f"{place}: it is of {entry.engine:.80}, and this is {now}; {cure}")
    if device.arch and results.arch not in (None, device.family):
        raise QplanError(
            f"{place}: it was measured on {results.arch}, and {entry.device} is {device.arch}; run it there"
        )
    if not may_be(device, results.processor):
        raise QplanError(
            f"{place}: it was measured on {results.processor}, and {entry.device} has {device.processor};"
            " run it there, or state that device's own figures and `processor`"
        )
    known = replace(device, backend_spec=BACKENDS[entry.backend]).calibration(
        entry.weights, entry.activations
    )
    if results.source == "bench" and known and known.processor != results.processor:
        raise QplanError(
            f"{place}: it was measured on {results.processor}, and {entry.device} is calibrated on"
            f" {known.processor}; run the bench there"
        )


def _notes(entry: ResultEntry, results: Results, new: Calibration, old: Calibration | None) -> list[str]:
    notes = [f"{entry.device}'s power stays modelled: {entry.unmetered}"] if entry.unmetered else []
    if (load := new.baseline.get("load", 0.0)) >= _BUSY_LOAD:
        notes.append(
            f"other processes kept about {load:.1f} CPUs busy, and the rates of {entry.device} are for that;"
            " calibrate a quiet machine to plan for one"
        )
    timed = {name for run in entry.runs for name in run.heads.values()}
    if old and (stirred := {n for n in old.models.keys() - timed if new.models.get(n) != old.models[n]}):
        families = " and ".join(sorted({FAMILY_OF[name] for name in stirred}))
        same = old.processor == new.processor
        fate = (
            "another condition, and are now scaled to this one" if same else f"{old.processor}, and are gone"
        )
        notes.append(f"the rates of {entry.label} for {families} were for {fate}; calibrate those again")
    if median(each.stolen for run in entry.runs for each in run.samples) > MOST_STOLEN:
        notes.append(
            f"other virtual machines took CPU time from most of {entry.device}'s runs; calibrate again later"
        )
    if results.source == "bench":
        used = sum(new.models.keys() >= {*run.heads.values()} for run in entry.runs)
        notes.append(f"{entry.label} took in {used} of run.py bench's records")
        if used < len(entry.runs):
            notes.append(
                "the others are of a kind of model that has no calm run to compare with; calibrate that first"
            )
    return notes


def _link(link: TimedLink, target: Target, place: str) -> dict[str, Any]:
    if any(target.hosts.get(name) != address for name, address in link.hosts.items()):
        raise QplanError(f"{place}: its hosts are not as {target.source} now states them; make a new kit")
    return {
        "hosts": [*link.hosts],
        "addresses": [*link.hosts.values()],
        **_line(link.trips, place),
        **({"exchange": _line(link.exchanges, place)} if link.exchanges else {}),
    }


def _line(trips: Trips, place: str) -> dict[str, str]:
    """Fits `latency + bytes / bandwidth`, with each size's relative error weighing alike."""
    sizes, seconds = np.array(trips).T
    terms = np.stack([1 / seconds, sizes / seconds], 1)
    latency_s, per_byte_s = np.linalg.lstsq(terms, np.ones(len(sizes)))[0]
    if latency_s < 1e-9 or per_byte_s < 1e-15:
        raise QplanError(
            f"{place}: a link's times do not rise with its frames' sizes; time it again when it is quiet"
        )
    return {"bandwidth": f"{8e-6 / per_byte_s:.4g} Mbit/s", "latency": f"{latency_s * 1e3:.3g} ms"}
