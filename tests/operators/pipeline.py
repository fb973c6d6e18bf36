"""Takes samples through the steps of a compile, and runs the stage as a bundle's runner does.

It leaves out planning, the runner's copy and its process, which cost seconds and see no operator.
"""

import dataclasses
import functools
import inspect
import re
import tempfile
import traceback
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from harness import DEVICES, THREE_ENGINES
from torch.utils import _pytree as pytree

from operators.judge import fault_in
from operators.values import MAY_DECLINE, trials_of
from qplan.build.emit import write
from qplan.build.emit.stage import write_stage
from qplan.data.inputs import Input
from qplan.data.plan import PlannedStage
from qplan.errors import QplanError
from qplan.passes.canonical import canonicalise
from qplan.passes.costs import profile
from qplan.passes.layers import find_layers
from qplan.passes.lower import lower_stage
from qplan.passes.model import Model
from qplan.passes.trace import trace
from qplan.runtime import BundleError
from qplan.runtime.executor.pipeline import Pipeline
from qplan.runtime.inputs import feeds
from qplan.target import load_target

# From best to worst. `failed` is a traceback, a crash, or a refusal that names no operator.
OUTCOMES = ("right", "refused", "failed", "wrong")
_LIMITS = re.compile("which OpenVINO would round|NaN or infinity reaches|gets NaN|too far outside")
_NAMED = re.compile(r"\b(aten|prims|torch_nn)\.\w+|\(calling \w+|must return tensors")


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


class Compiled:
    """A function of tensors, traced once. `specs` are its inputs, in order."""

    def __init__(self, function, specs):
        module = (
            function if isinstance(function, torch.nn.Module) else _module(function, [x.name for x in specs])
        )
        self.program = canonicalise(trace(Model("model", module.eval(), lambda x: module(**x), tuple(specs))))
        self.layers = find_layers(self.program)
        profile(self.program, self.layers, _target().workload)

    def on(self, backend, folder):
        """A function from arrays to a list of arrays."""
        target, stage = _target(), PlannedStage(DEVICES[backend], 0, len(self.layers))
        device = dataclasses.replace(stage.device_in(target), threads=1)
        emitted = write_stage(self.program, self.layers, stage, device, target.workload, folder, ["forward"])
        manifest = dataclasses.replace(
            write.interface(self.program), stages=[emitted.runnable], phases={"forward": [emitted.stage.name]}
        )
        pipeline, names = Pipeline(folder, manifest), [spec.name for spec in self.program.inputs]

        def run(*arrays):
            results = pipeline.forward(feeds.conform(manifest, dict(zip(names, arrays, strict=True))))
            return [np.array(result) for result in results.values()]

        return run


class Batch:
    """Samples side by side in one model. If that fails, each operator is tried alone, then each sample."""

    def __init__(self, calls):
        self._calls, self._counts, self._error = calls, [], None
        self._own = [[tensor.numpy() for tensor in call.tensors] for call in calls]
        self._spare = [] if any(self._own) else [np.zeros(1, np.float32)]  # a model needs an input
        specs = [Input(f"x{i}", array.dtype.name, array.shape) for i, array in enumerate(self._arrays())]
        try:
            self._compiled = Compiled(self._forward, specs)
            lower_stage(self._compiled.program, self._compiled.layers, 0, len(self._compiled.layers), "stage")
        except Exception as error:
            self._error = _refusal(error)

    def _arrays(self, index=None, arrays=None):
        """Each sample's own values, but for the one at `index`."""
        given = [arrays if place == index else own for place, own in enumerate(self._own)]
        return [array for own in (*given, self._spare) for array in own]

    def _forward(self, *tensors):
        given = iter(tensors)
        results = [call([next(given) for _ in call.places]) for call in self._calls]
        self._counts = [len(result) for result in results]
        return pytree.tree_leaves(results)

    @functools.cached_property
    def _parts(self):
        groups = [list(calls) for _, calls in groupby(self._calls, lambda call: (call.name, call.dtype))]
        groups = groups if groups[1:] else [[call] for call in self._calls]
        return [Batch(calls) for calls in groups] if groups[1:] else []

    @functools.cached_property
    def _trials(self):
        return [list(trials_of(call)) for call in self._calls]

    def verdicts(self, backend):
        """For each sample, its outcome, the reason, and the kinds of value that got an error."""
        error = self._error
        with tempfile.TemporaryDirectory() as folder:
            try:
                if not error:
                    run = self._compiled.on(backend, Path(folder))
                    run(*self._arrays())
            except Exception as raised:
                error = _refusal(raised)
            if not error:
                return [self._verdict(index, run) for index in range(len(self._calls))]
        if self._parts:
            return [verdict for part in self._parts for verdict in part.verdicts(backend)]
        return [{"sample": str(self._calls[0]), "outcome": error[0], "why": error[1], "declined": []}]

    def _verdict(self, index, run):
        call, start, faults, declined = self._calls[index], sum(self._counts[:index]), {}, set()
        outcome = "right" if self._trials[index] else "failed"
        for trial in self._trials[index]:
            try:
                found = run(*self._arrays(index, trial.arrays))
            except BundleError as error:
                if trial.expected is None:
                    continue
                declined.add(trial.kind)
                if trial.kind not in MAY_DECLINE and not _is_past_limits(trial, error):
                    outcome, faults[trial.kind] = max(outcome, "failed", key=OUTCOMES.index), str(error)
                continue
            if fault := fault_in(call.name, trial, found[start : start + self._counts[index]]):
                outcome, faults[trial.kind] = "wrong", fault
        why = "; ".join(f"{kind}: {fault}" for kind, fault in faults.items())
        return {"sample": str(call), "outcome": outcome, "why": why, "declined": sorted(declined)}


def _is_past_limits(trial, error):
    """Whether a check stopped a number that the values made too large, and named the operator."""
    return trial.kind != "its own values" and _NAMED.search(str(error)) and _LIMITS.search(str(error))


def _refusal(error):
    if isinstance(error, QplanError | BundleError):
        return "refused" if _NAMED.search(str(error)) else "failed", str(error)
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if "site-packages" not in frame.filename
    ]
    where = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[:-4:-1])
    return "failed", f"{type(error).__name__} at {where}: {str(error)[:300]}"
