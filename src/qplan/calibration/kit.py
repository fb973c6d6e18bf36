"""Writes a calibration kit's models: each of the probes, for each engine and precision."""

import dataclasses
import functools
import json
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.fx import Node

from qplan.backends import emitter_for
from qplan.build import capabilities, summary
from qplan.build.emit import write
from qplan.build.emit.stage import write_stage
from qplan.build.planning import Traced, decide
from qplan.calibration import models
from qplan.calibration.job import CalibrationJob
from qplan.data.inputs import Axis
from qplan.data.plan import Search
from qplan.data.summary import as_json
from qplan.data.target import Device, Target, Workload
from qplan.data.timed import cost_model_names, costs_record
from qplan.errors import QplanError
from qplan.passes.costs import profile_on
from qplan.passes.interface import interface
from qplan.passes.interpret import as_inputs
from qplan.passes.program import Program
from qplan.passes.quantise import quantise
from qplan.planner.cost.support import why_unusable
from qplan.runtime.format import manifest
from qplan.runtime.inputs import feeds

NEW_TOKENS = 9
_LOADED = 4  # times its files: an engine may widen and repack them, and other programs need room


def write_models(
    target: Target, job: CalibrationJob, folder: Path, progress: Callable[[str], None]
) -> tuple[list[dict[str, Any]], set[str], list[str]]:
    """The kit's entries, what they need from pip, and notes on what is left out."""
    entries: dict[str, dict[str, Any]] = {}
    requirements: set[str] = set()
    skipped: dict[tuple[str, str], list[str]] = {}
    for name, probe in models.PROBES.items():
        if probe.family not in job.families:
            continue
        progress(f"tracing the {name} model")
        whole = probe.traced(name)
        for weights in job.precisions:
            workload = Workload(1, 1, models.CONTEXT, weights=weights, cache=target.workload.cache)
            if weights == target.workload.activations and not whole.program.autoregressive:
                workload = dataclasses.replace(workload, activations=target.workload.activations)
            in_form = functools.cache(functools.partial(quantised_model, whole, workload))
            for device in _engines(job.devices):
                alone = Target({device.name: device}, target.pools, workload=workload)
                traced = in_form(frozenset(whole.program.graph.nodes if device.capabilities.rotates else ()))
                key = f"{device.name}.{device.backend}.{weights}.{workload.activations}"
                progress(f"emitting it for {device.name} ({device.backend}, {weights})")
                try:
                    runs = list(_runs(traced, alone, f"{key}.{name}", probe.lengths))
                    requirements.update(write_model(traced, alone, folder / f"{key}.{name}"))
                except QplanError as error:
                    shutil.rmtree(folder / f"{key}.{name}", ignore_errors=True)
                    label = f"{device.name} ({device.backend}, {weights})"
                    skipped.setdefault((label, str(error).removeprefix(f"{device.place}: ")), []).append(name)
                else:
                    sensor = target.devices[device.name].sensor
                    entry: dict[str, Any] = {
                        **summary.identity(device, workload),
                        "sensor": sensor,
                        "arch": device.arch and device.family,
                        "runs": [],
                    }
                    entries.setdefault(key, entry)["runs"] += runs
    notes = [f"{label} leaves out {', '.join(names)}: {cause}" for (label, cause), names in skipped.items()]
    if not entries:
        raise QplanError(f"{target.source}: nothing can be calibrated: {'; '.join(notes)}")
    _group(entries, folder, min(device.memory_bytes for device in job.devices))
    return [*entries.values()], requirements, notes


def _group(entries: Mapping[str, dict[str, Any]], folder: Path, memory_bytes: int) -> None:
    """Those of a group are loaded together, and take turns."""
    group, loaded = 0, 0
    for key, entry in entries.items():
        size = _LOADED * sum(path.stat().st_size for path in folder.glob(f"{key}.*/**/*") if path.is_file())
        group, loaded = (group + 1, size) if loaded + size > memory_bytes else (group, loaded + size)
        entry["group"] = group


def quantised_model(traced: Traced, workload: Workload, rotating: Collection[Node] = ()) -> Traced:
    """With no care for quality: only its time counts."""
    program, cases = traced.program, []
    if workload.integer_activations:
        declared = interface(program)
        cases = [as_inputs(program, feeds.sample(declared, feeds.typical_sizes(declared)))]
    return dataclasses.replace(traced, program=quantise(program, workload, cases, rotating=rotating)[0])


def write_model(traced: Traced, target: Target, folder: Path, search: Search = Search()) -> list[str]:
    """The least that `Bundle` opens. It is not verified. Returns what it needs from pip."""
    for device in target.devices.values():
        capabilities.check_device(device, dynamic=bool(traced.program.axis_names))
        emitter_for(device).check(device)
    planned = decide(dataclasses.replace(traced, search=search), target)
    stages = [
        write_stage(traced.program, traced.layers, each, each.device_in(target), target.workload, folder)
        for each in planned.decision.stages
    ]
    contents = write.describe(traced.model, traced.program, planned.decision, target, stages, folder)
    data = {
        "format": manifest.FORMAT,
        "version": manifest.VERSION,
        "devices": as_json(planned.summary.devices),
    }
    (folder / manifest.FILE).write_text(json.dumps(data | dataclasses.asdict(contents)), encoding="utf-8")
    return [line for each in stages for line in each.artifact.requirements]


def at_length(program: Program, length: int) -> Program:
    """A text encoder's, with its costs taken at that length."""

    def moved(dim: int | Axis) -> int | Axis:
        return (
            dataclasses.replace(dim, typical=length)
            if isinstance(dim, Axis) and dim.name == "length"
            else dim
        )

    given = tuple(dataclasses.replace(each, shape=tuple(map(moved, each.shape))) for each in program.inputs)
    return dataclasses.replace(program, inputs=given)


def _engines(devices: Sequence[Device]) -> Iterator[Device]:
    """As the machine that runs the kit sees them."""
    for device in (dataclasses.replace(each, host=None, sensor=None) for each in devices):
        yield from map(device.through, device.engines) if device.engines else [device]


def _runs(traced: Traced, alone: Target, model: str, lengths: Sequence[int]) -> Iterator[dict[str, Any]]:
    (device,), program, profile = alone.devices.values(), traced.program, None
    for length in lengths or (0,):
        request: dict[str, Any] = {"sizes": {"length": length}} if length else {}
        if program.autoregressive:
            request = {"prompt_tokens": length, "new_tokens": NEW_TOKENS, "max_context": models.CONTEXT}
        if not (profile and program.autoregressive):
            profile = profile_on(
                program if program.autoregressive else at_length(program, length), traced.layers, alone
            )
        if reason := why_unusable(device, profile, alone):
            raise QplanError(reason)
        layers = costs_record(profile.layers_on(device.name))
        yield {"model": model, **request, "heads": cost_model_names(profile), "layers": layers}
