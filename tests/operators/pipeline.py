"""Takes a function through the steps of a compile, and runs the stage as a bundle's runner does.

It leaves out planning, the runner's copy and its process, which cost seconds and see no operator.
"""

import dataclasses
import functools
import inspect

import numpy as np
import torch
from harness import DEVICES, THREE_ENGINES

from qplan.build.emit.stage import write_stage
from qplan.data.plan import PlannedStage
from qplan.passes.canonical import canonicalise
from qplan.passes.costs import profile
from qplan.passes.interface import interface
from qplan.passes.layers import find_layers
from qplan.passes.lower import lower_stage
from qplan.passes.tasks import Forward
from qplan.passes.trace import trace
from qplan.runtime.executor.pipeline import Pipeline
from qplan.runtime.inputs import feeds
from qplan.target import load_target


@functools.cache
def _target():
    return load_target(THREE_ENGINES)


def _module(function, names):
    """torch.export reads the inputs' names from the signature."""

    def forward(self, *args, **kwargs):
        return function(*forward.__signature__.bind(self, *args, **kwargs).args[1:])

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    forward.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in ("self", *names)])
    return type("Samples", (torch.nn.Module,), {"forward": forward})()


def traced(function, specs):
    """The program of a module or a function of tensors. `specs` are its inputs, in order."""
    module = function if isinstance(function, torch.nn.Module) else _module(function, [x.name for x in specs])
    return trace(Forward("model", module.eval(), lambda x: module(**x), tuple(specs)))


def lowered(program):
    """The stage graph of a whole canonical program. It is costed too, as a compile would."""
    layers = find_layers(program)
    profile(program, layers, _target().workload)
    return lower_stage(program, layers, 0, len(layers), "stage").graph


def built(program, backend, folder):
    """A canonical program on one engine, as a function from arrays to a list of arrays."""
    target, layers = _target(), find_layers(program)
    stage = PlannedStage(DEVICES[backend], 0, len(layers))
    device = dataclasses.replace(stage.device_in(target), threads=1)
    emitted = write_stage(program, layers, stage, device, target.workload, folder, ["forward"])
    manifest = dataclasses.replace(
        interface(program), stages=[emitted.runnable], phases={"forward": [emitted.stage.name]}
    )
    pipeline, names = Pipeline(folder, manifest), [spec.name for spec in program.inputs]

    def run(*arrays):
        results = pipeline.forward(feeds.conform(manifest, dict(zip(names, arrays, strict=True))))
        return [np.array(result) for result in results.values()]

    return run


class Compiled:
    """A function of tensors, traced once for any number of back ends."""

    def __init__(self, function, specs):
        self.program = canonicalise(traced(function, specs))
        self.graph = lowered(self.program)

    def on(self, backend, folder):
        return built(self.program, backend, folder)
