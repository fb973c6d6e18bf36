"""A decision as plain data: what `--json` prints, and what a bundle records."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from qplan.build import capabilities
from qplan.data.plan import Alternative, Decision, Plan, Standby
from qplan.data.profile import Profile
from qplan.data.request import short_name
from qplan.data.target import Device, Precision, Target, Workload
from qplan.data.timed import cost_model_names, costs_record
from qplan.data.weights import BITS
from qplan.passes.effective_precision import effective_precisions, is_convolutional
from qplan.passes.program import Program
from qplan.passes.tasks import Task
from qplan.planner.cost.support import calibration_of, cost_model_of, idle_w
from qplan.target.calibration import engine_of
from qplan.target.conditions import threads_of, whole_gate

_OBJECTIVES = ("energy", "latency", "utilization")


def summarise(
    model: Task,
    program: Program,
    target: Target,
    profile: Profile,
    decision: Decision,
    draft: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    workload, objective = target.workload, target.objective
    request = model.request(program, workload)
    holds = {
        stage: effective_precisions(program, stage.device_in(target), workload)
        for stage in decision.plan.stages
    }
    if model.generates:
        request["cache"] = min((each.cache for each in holds.values()), key=BITS.__getitem__)
    precisions = list(dict.fromkeys(note for each in holds.values() for note in each.notes))
    floats = (workload.weights, workload.activations) == ("int8", "fp32") and is_convolutional(program)
    if floats and any(each.weights == "int8" for each in holds.values()):  # one that widens them says so
        precisions.append(
            "convolutions run on integers only if their inputs are integers too;"
            " add --activations int8 --samples FILE.npz"
        )
    uncosted = [
        f"{operator} in {where} has no cost rule, so its FLOPs are a guess"
        for operator, where in profile.uncosted.items()
    ]
    gaps = [f"{key}: {gap}" for key, gap in capabilities.job_gaps(target)]
    return {
        "model": name_of(model),
        "workload": {**request, "weights": workload.weights, "activations": workload.activations},
        "objective": objective.name or {key: getattr(objective, key) for key in _OBJECTIVES},
        "limits": {
            key: limit for key, limit in dataclasses.asdict(target.limits).items() if limit is not None
        },
        "devices": {name: _device(device, workload.weights) for name, device in target.devices.items()},
        "pools": {name: {"memory_bytes": pool.usable_bytes} for name, pool in target.pools.items()},
        "idle_power_w": {name: idle_w(device, target) for name, device in target.devices.items()},
        "plan": _plan(decision.plan, target),
        "prediction": dataclasses.asdict(decision.prediction),
        "predictor": _predictor(profile, target, decision),
        "trials": {},  # filled in for `auto` devices that were measured
        "single_device": {
            name: alone and dataclasses.asdict(alone) for name, alone in decision.single_device.items()
        },
        "memory": {name: parts._asdict() for name, parts in decision.memory.items()},
        "unused": dict(decision.unused),
        "front": [_alternative(each, target) for each in decision.front],
        "rejected": [_alternative(each, target) for each in decision.rejected],
        "standby": [
            {"without": list(each.without), **_alternative(each, target)} for each in decision.standbys
        ],
        "layers": [
            {
                "name": layer.name,
                **{phase: dataclasses.asdict(scores[index]) for phase, scores in decision.scores.items()},
            }
            for index, layer in enumerate(profile.layers)
        ],
        "uncosted": dict(profile.uncosted),
        "notes": [*model.notes, *uncosted, *gaps, *precisions, *decision.notes],
        "assumptions": list(target.notes),
        "search": {"seconds": decision.search_s},
        **({"draft": of_draft(draft)} if draft else {}),
    }


def _predictor(profile: Profile, target: Target, decision: Decision) -> dict[str, Any]:
    """For `run.py bench`: what lets it predict for the machine's condition, and be fed to a calibration."""
    workload, plan, gates = target.workload, decision.plan, []
    for phase, stages in plan.phases.items():
        for stage in stages:
            device = stage.device_in(target)
            found, head = (
                calibration_of(device, phase, workload),
                cost_model_of(device, profile, phase, workload),
            )
            if found and head and device.host is None:
                gates.append(
                    {
                        "phase": phase,
                        "seconds": sum(
                            s.seconds[device.name] for s in decision.scores[phase][stage.start : stage.stop]
                        ),
                        "slowdown": head.slowdown,
                        "gate": whole_gate(device, cost_model_names(profile)[phase], head.gate),
                        "baseline": dict(found.baseline),
                        "threads": threads_of(device, found.cpus),
                        "cpus": found.cpus,
                        "processor": found.processor,
                    }
                )
    device, entry = plan.stages[0].device_in(target), None
    if len(plan.stages) == 1 and device.host is None and (heads := cost_model_names(profile)):
        entry = {
            **identity(device, workload),
            "heads": heads,
            "layers": costs_record(profile.layers_on(device.name)),
        }
    return {"gates": gates, "entry": entry}


def identity(device: Device, workload: Workload) -> dict[str, str]:
    """What a measurement is of, as an entry of a calibration names it."""
    return {
        "device": device.name,
        "backend": device.backend,
        "weights": workload.weights,
        "activations": workload.activations,
        "engine": engine_of(device.backend),
        "hardware": device.digest,
    }


def name_of(model: Task) -> str:
    return short_name(model.place)


def _device(device: Device, weights: Precision) -> dict[str, Any]:
    keys = (
        "kind",
        "preset",
        "bandwidth_bytes_s",
        "pool",
        "max_temperature_c",
        "static_shapes",
        "thermal_resistance_c_w",
    )
    return {
        "peak_flops": device.peak_flops.get(weights),
        "memory_bytes": device.usable_bytes,
        **{key: getattr(device, key) for key in keys},
    }


def _plan(plan: Plan, target: Target) -> dict[str, list[dict[str, Any]]]:
    return {
        phase: [
            {
                "device": each.device,
                "backend": each.device_in(target).backend,
                "layers": [each.start, each.stop],
            }
            for each in stages
        ]
        for phase, stages in plan.phases.items()
    }


def _alternative(alternative: Alternative | Standby, target: Target) -> dict[str, Any]:
    return {
        "plan": _plan(alternative.plan, target),
        "prediction": dataclasses.asdict(alternative.prediction),
        "missed": list(alternative.missed),
    }


def of_draft(summary: Mapping[str, Any]) -> dict[str, Any]:
    """What the main model's summary repeats of its draft's."""
    return {key: summary[key] for key in ("model", "plan", "prediction", "quality") if key in summary}


def for_bundle(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Without what varies from one build to the next, or may name a path on the build machine.

    A verification's error is an engine's last bits, which its number of threads changes. The tolerance stays.
    """

    def steady(part: Mapping[str, Any]) -> dict[str, Any]:
        return {**part, "verification": {k: item for k, item in part["verification"].items() if k != "error"}}

    kept = {key: item for key, item in steady(summary).items() if key not in ("search", "assumptions")}
    return {**kept, "standby": [*map(steady, summary["standby"])]}
