"""A model with no decode phase, at fp32, against plain ONNX Runtime and plain OpenVINO."""

import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

import bundles
import exports
import numpy as np
from bundles import Bundle
from models import Model
from options import Options
from race import EngineVariant, race, started
from report import Result, fastest, ratio, table

from sections import Measure

_PASSES = 3


def input_specs(plain: Path) -> list[str]:
    arrays = np.load(plain / "inputs.npz")
    return [f"{name}={a.dtype}[{','.join(map(str, a.shape))}]" for name, a in arrays.items()]


def forward(options: Options, model: Model) -> Measure:
    """All have the same fixed shapes and the same engines' versions, and must match PyTorch."""
    plain = exports.plain(model)
    specs = input_specs(plain)
    inputs = [word for spec in specs for word in ("--input", spec)]
    ours = [
        Bundle(f"qplan {name}", bundles.compiled(options, model, name, *bundles.target(model, name), *inputs))
        for name in options.backends
    ]
    peers = {
        "ONNX Runtime": ("onnx_runtime", plain / "model.onnx"),
        "OpenVINO, from PyTorch": ("open_vino", plain / "model.xml"),
        "OpenVINO, from ONNX": ("open_vino", plain / "model.onnx"),
    }
    field = [
        EngineVariant(
            name, [sys.executable], "plain.Forward", {"engine": engine, "path": path, "sample": plain}
        )
        for name, (engine, path) in ({b.name: ("bundle", b.path) for b in ours} | peers).items()
    ]

    def measure() -> Iterator[Result]:
        with started(field) as workers:
            rates = race(
                workers, lambda name, _: workers[name].call("rate", _PASSES), 2 * options.rounds, [peers]
            )
        best, ms = (
            fastest(rates, peers),
            {name: f"{1e3 / statistics.median(r):.1f}" for name, r in rates.items()},
        )
        rows = [
            [f"{b.name} ({b.engines})", ms[b.name], f"**{ratio(rates[b.name], rates[best])}**"] for b in ours
        ]
        rows += [[name, ms[name], ""] for name in peers]
        header = ["", "ms a pass", f"rate / that of {best} (target 1.0)"]
        yield Result(f"forward-{model.label}", table(f"{model.label}, fp32, {specs[0]}", header, rows), rates)

    return measure
