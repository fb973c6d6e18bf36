"""Makes the summary of a plan from the planner's decision."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from qplan import __version__
from qplan.build import capabilities
from qplan.build.sharing import remarks
from qplan.data.formats import bits_of
from qplan.data.plan import Alternative, Decision, Plan
from qplan.data.precisions import EffectivePrecisions
from qplan.data.profile import Profile
from qplan.data.request import short_name
from qplan.data.summary import (
    AlternativeSummary,
    BenchModel,
    DeviceSummary,
    LayerSummary,
    Phase,
    PoolSummary,
    SearchTime,
    Stage,
    StagesByPhase,
    StandbySummary,
    Summary,
    Trial,
    WorkloadSummary,
)
from qplan.data.target import Device, Target, Workload
from qplan.data.timed import cost_model_names, costs_record
from qplan.passes.effective_precision import effective_precisions, is_convolutional
from qplan.passes.program import Program, value
from qplan.passes.quantise.matrices import held_bytes
from qplan.passes.tasks import Task
from qplan.planner.cost.support import calibration_of, cost_model_of, idle_w
from qplan.target.calibration import engine_of
from qplan.target.conditions import threads_of, whole_gate

_OBJECTIVES = ("energy", "latency", "utilization")


@dataclass(frozen=True)
class EngineReasons:
    """Why an `auto` device has the engine that it has."""

    trial: Trial | None
    notes: tuple[str, ...]
    assumptions: tuple[str, ...]  # remarks that a bundle must not hold
    busy: bool  # other processes voided its trial


def summarise(
    model: Task,
    program: Program,
    target: Target,
    profile: Profile,
    decision: Decision,
    engines: Mapping[str, EngineReasons],
    draft: Summary | None,
) -> Summary:
    objective, limits = target.objective, dataclasses.asdict(target.limits)
    used = {name: each for name, each in engines.items() if name in decision.plan.devices}
    notes = *_notes(program, target, profile, decision.plan), *remarks(decision, target)
    return Summary(
        qplan=__version__,
        model=short_name(model.place),
        workload=_workload(model, program, target, decision.plan),
        objective=objective.name or {key: getattr(objective, key) for key in _OBJECTIVES},
        limits={key: limit for key, limit in limits.items() if limit is not None},
        devices={name: _device(device, target.workload) for name, device in target.devices.items()},
        pools={name: PoolSummary(memory_bytes=pool.usable_bytes) for name, pool in target.pools.items()},
        idle_power_w={name: idle_w(device, target) for name, device in target.devices.items()},
        plan=_stages(decision.plan, target),
        prediction=decision.prediction,
        predictor=_bench_model(profile, target, decision, any(each.busy for each in engines.values())),
        trials={name: each.trial for name, each in used.items() if each.trial},
        single_device=decision.single_device,
        memory={name: parts._asdict() for name, parts in decision.memory.items()},
        unused=decision.unused,
        front=tuple(_alternative(each, target) for each in decision.front),
        rejected=tuple(_alternative(each, target) for each in decision.rejected),
        standby=tuple(
            StandbySummary(
                without=each.without,
                plan=_stages(each.plan, target),
                prediction=each.prediction,
                missed=each.missed,
            )
            for each in decision.standbys
        ),
        layers=tuple(
            LayerSummary(name=layer.name, **{phase: own[index] for phase, own in decision.scores.items()})
            for index, layer in enumerate(profile.layers)
        ),
        uncosted=profile.uncosted,
        notes=(
            *model.notes,
            *notes,
            *decision.notes,
            *(note for each in used.values() for note in each.notes),
        ),
        draft=draft.as_draft() if draft else None,
        assumptions=(*target.notes, *(note for each in used.values() for note in each.assumptions)),
        search=SearchTime(seconds=decision.search_s),
    )


def _workload(model: Task, program: Program, target: Target, plan: Plan) -> WorkloadSummary:
    workload = target.workload
    request = model.request(program, workload)
    if model.generates:
        effective = (
            effective_precisions(program, stage.device_in(target), workload) for stage in plan.stages
        )
        request["cache"] = min((each.cache for each in effective), key=bits_of)
    if "inputs" in request:
        request["inputs"] = tuple(request["inputs"])
    return WorkloadSummary(
        **request, weights=workload.weights, bits=workload.bits, activations=workload.activations
    )


def _notes(program: Program, target: Target, profile: Profile, plan: Plan) -> Iterator[str]:
    """On what the cost rules, the compiler and the plan's engines lack."""
    workload = target.workload
    for operator, where in profile.uncosted.items():
        yield f"{operator} in {where} has no cost rule, so its FLOPs are a guess"
    yield from (f"{key}: {gap}" for key, gap in capabilities.job_gaps(target))
    effective = [effective_precisions(program, stage.device_in(target), workload) for stage in plan.stages]
    yield from dict.fromkeys(note for each in effective for note in each.notes)
    yield from _on_bits(program, workload, effective)
    floats = (workload.weights, workload.activations) == ("int8", "fp32") and is_convolutional(program)
    if floats and any(each.weights == "int8" for each in effective):  # one that widens them says so
        yield (
            "convolutions run on integers only if their inputs are integers too;"
            " add --activations int8 --samples FILE.npz"
        )


def _on_bits(program: Program, workload: Workload, effective: Sequence[EffectivePrecisions]) -> Iterator[str]:
    """Where the weights take more than their formats say, or than was asked."""
    if any(each.format.levels for each in program.quantised.values()) and not any(
        x.rotates for x in effective
    ):
        yield (
            "the weights were rounded for TVM on a CPU, but their real sizes moved them to an engine that"
            " holds them as int8; pin the devices with --split"
        )
    if workload.bits and all(each.rotates for each in effective):
        held = held_bytes(program, workload, workload.weights, rotates=True)
        mean = 8 * sum(held.values()) / max(1, sum(value(weight).numel() for weight in held))
        if mean > workload.bits + 0.005:
            yield f"with their scales the matrices take {mean:.2f} bits a weight, and not {workload.bits:g}"


def _bench_model(profile: Profile, target: Target, decision: Decision, busy: bool) -> BenchModel:
    workload, plan, gates = target.workload, decision.plan, []
    for phase, stages in plan.phases.items():
        for stage in stages:
            device = stage.device_in(target)
            found, fitted = (
                calibration_of(device, phase, workload),
                cost_model_of(device, profile, phase, workload),
            )
            if found and fitted and device.host is None and not stage.members:
                gates.append(
                    {
                        "phase": phase,
                        "seconds": sum(
                            s.seconds[device.name] for s in decision.scores[phase][stage.start : stage.stop]
                        ),
                        "slowdown": fitted.slowdown,
                        "gate": whole_gate(device, cost_model_names(profile)[phase], fitted.gate),
                        "baseline": dict(found.baseline),
                        "threads": threads_of(device, found.cpus),
                        "cpus": found.cpus,
                        "processor": found.processor,
                    }
                )
    device, entry = plan.stages[0].device_in(target), None
    if (
        len(plan.stages) == len(plan.devices) == 1
        and device.host is None
        and (names := cost_model_names(profile))
    ):
        entry = {
            **identity(device, workload),
            "heads": names,
            "layers": costs_record(profile.layers_on(device.name)),
        }
    return BenchModel(gates=tuple(gates), entry=entry, busy=busy or None)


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


def _device(device: Device, workload: Workload) -> DeviceSummary:
    return DeviceSummary(
        peak_flops=device.peak_flops.get(workload.format.rate),
        memory_bytes=device.usable_bytes,
        kind=device.kind,
        preset=device.preset,
        bandwidth_bytes_s=device.bandwidth_bytes_s,
        pool=device.pool,
        max_temperature_c=device.max_temperature_c,
        static_shapes=device.static_shapes,
        thermal_resistance_c_w=device.thermal_resistance_c_w,
    )


def _stages(plan: Plan, target: Target) -> StagesByPhase:
    return {
        cast(Phase, phase): tuple(
            Stage(
                device=each.device,
                backend=each.device_in(target).backend,
                layers=range(each.start, each.stop),
                devices=each.devices if each.members else None,
                shares=tuple(member.share for member in each.members) or None,
            )
            for each in stages
        )
        for phase, stages in plan.phases.items()
    }


def _alternative(alternative: Alternative, target: Target) -> AlternativeSummary:
    plan = _stages(alternative.plan, target)
    return AlternativeSummary(plan=plan, prediction=alternative.prediction, missed=alternative.missed)
