"""A vision model as a pipeline of two stages, one core each, against one core alone."""

import json
import statistics
import sys
from collections.abc import Iterator

import bundles
import exports
from bundles import Bundle
from models import Model
from options import Options
from race import EngineVariant, race, started
from report import Result, ratio, table

from sections import Measure
from sections.forward import input_specs

_FRAMES = 12


def overlap(options: Options, model: Model) -> Measure:
    """The planner is given two cores and `throughput`. Unless pinned, it may give one core both ends."""
    plain = exports.plain(model)
    inputs = [word for spec in input_specs(plain) for word in ("--input", spec)]

    def bundle(backend: str, cores: int, *pin: str) -> Bundle:
        device = {"kind": "cpu", "backend": bundles.BACKENDS[backend], "threads": 1}
        name = f"{backend}-{cores}-cores{'-pinned' * bool(pin)}"
        target = model.folder / f"{name}.yaml"
        devices = {f"core{number}": device for number in range(cores)}
        target.write_text(json.dumps({"devices": devices, "objective": "throughput"}))
        return Bundle(name, bundles.compiled(options, model, name, "--target", target, *inputs, *pin))

    groups = [
        (bundle(backend, 1), bundle(backend, 2, "--split", "core0,core1"), bundle(backend, 2))
        for backend in options.backends
    ]
    field = [
        EngineVariant(each.name, [sys.executable], "plain.Stream", {"path": each.path, "sample": plain})
        for group in groups
        for each in group
    ]

    def measure() -> Iterator[Result]:
        with started(field) as workers:
            rates = race(workers, lambda name, _: workers[name].call("rate", _FRAMES), options.rounds)
        rows = [
            [
                two.engines,
                " ".join(stage["name"] for stage in two.stages("forward")),
                *(f"{statistics.median(rates[each.name]):.1f}" for each in (one, two)),
                f"**{ratio(rates[two.name], rates[one.name])}**",
            ]
            for one, *others in groups
            for two in others
        ]
        header = ["", "stages", "frames/s on one core", "on two", "ratio (target 1.6)"]
        yield Result(f"overlap-{model.label}", table(f"{model.label}, fp32", header, rows), rates)

    return measure
