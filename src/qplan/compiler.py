"""The whole compiler: model and target to a plan, and plan to a verified bundle."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qplan import capabilities, summary
from qplan.backends import backend_for
from qplan.bundle import draft as drafting
from qplan.bundle import lossy, publish, write
from qplan.bundle.reference import reference_for
from qplan.bundle.verify import running, verify
from qplan.data.plan import Decision
from qplan.data.target import Target
from qplan.passes.canonical import canonicalise
from qplan.passes.context import fit_context
from qplan.passes.costs import profile_on
from qplan.passes.layers import LayerNodes, find_layers
from qplan.passes.load import Source, load
from qplan.passes.model import Model
from qplan.passes.program import Program
from qplan.passes.trace import trace
from qplan.planner import choose_plan

Progress = Callable[[str], None]  # told of each step as it begins


@dataclasses.dataclass(frozen=True)
class Planned:
    model: Model
    target: Target
    program: Program
    layers: tuple[LayerNodes, ...]
    split: str | None
    seed: int
    decision: Decision
    summary: dict[str, Any]  # as `--json` prints it
    draft: "Planned | None" = None


def plan_model(
    source: Source,
    target: Target,
    split: str | None = None,
    seed: int = 0,
    progress: Progress = lambda _: None,
    weights: bool = False,
    draft: Source | None = None,
) -> Planned:
    progress(f"loading {source.name}")
    model = load(source, target.workload.prompt_tokens, weights)
    target, drafted = fit_context(model, target), None
    capabilities.check_activations(target, decoder=model.decoder is not None)
    if draft:
        progress(f"loading the draft, {draft.name}")
        small = drafting.paired(
            model, load(draft, target.workload.prompt_tokens, weights), target.workload.max_context
        )
        drafted = _plan(small, drafting.target_for(target), drafting.split_for(split), seed, progress)
    return _plan(model, target, split, seed, progress, drafted)


def compile_model(
    source: Source,
    target: Target,
    output: Path,
    split: str | None = None,
    seed: int = 0,
    progress: Progress = lambda _: None,
    samples: Path | None = None,
    draft: Source | None = None,
) -> dict[str, Any]:
    """Returns the plan's summary, with its verification. `output` changes only if everything succeeds."""
    publish.check_destination(output)
    capabilities.check_job(target)
    lossy.check_request(target, samples)
    planned = plan_model(source, target, split, seed, progress, weights=True, draft=draft)
    _check_devices(planned)
    with publish.publishing(output) as folder:
        return _build(planned, samples, folder, progress)


def _plan(
    model: Model,
    target: Target,
    split: str | None,
    seed: int,
    progress: Progress,
    draft: Planned | None = None,
) -> Planned:
    progress(f"tracing {model.place}")
    program = canonicalise(trace(model, target.workload.max_context or 0))
    layers = find_layers(program)
    progress(f"planning {len(layers)} layers")
    return _decide(model, target, program, layers, split, seed, draft)


def _decide(
    model: Model,
    target: Target,
    program: Program,
    layers: tuple[LayerNodes, ...],
    split: str | None,
    seed: int,
    draft: Planned | None,
) -> Planned:
    costs = profile_on(program, layers, target)
    room = drafting.leave_room(target, draft.decision.prediction.memory_bytes) if draft else target
    decision = choose_plan(costs, room, split=split, seed=seed)
    record = summary.summarise(model, program, target, costs, decision, draft.summary if draft else None)
    return Planned(model, target, program, layers, split, seed, decision, record, draft)


def _check_devices(planned: Planned) -> None:
    for each in filter(None, (planned, planned.draft)):
        for device in (each.target.devices[stage.device] for stage in each.decision.plan.stages):
            capabilities.check_device(device)
            backend_for(device).check(device)


def _build(planned: Planned, samples: Path | None, folder: Path, progress: Progress) -> dict[str, Any]:
    model, target, layers, draft = planned.model, planned.target, planned.layers, planned.draft
    narrowed = lossy.narrow_model(model, planned.program, target, samples, planned.seed, progress)
    if narrowed:  # the first plan assumed which matrices keep more bits
        planned = _decide(model, target, narrowed.program, layers, planned.split, planned.seed, draft)
        _check_devices(planned)
    program, plan, result, stages = planned.program, planned.decision.plan, dict(planned.summary), []
    for stage in plan.stages:
        device = target.devices[stage.device]
        progress(f"emitting layers {stage.start} to {stage.stop - 1} for {device.name} ({device.backend})")
        stages.append(write.write_stage(program, layers, stage, device, target.workload, folder))
    contents = write.describe(model, program, plan, target.workload, stages, folder)

    progress("verifying against PyTorch")
    with running(model, contents, folder) as pipeline:
        verification = verify(reference_for(model, program, plan, target), contents, pipeline, folder)
        result["verification"] = dataclasses.asdict(verification)
        if narrowed:
            progress(f"measuring quality on {narrowed.samples.origin}")
            result |= lossy.report(model, narrowed, pipeline, target)
    del pipeline  # its weights, ahead of the draft's
    if draft:
        (home := folder / drafting.FOLDER).mkdir()
        built = _build(draft, samples, home, lambda step: progress(f"draft: {step}"))
        result["draft"], contents = summary.of_draft(built), drafting.named_in(contents)
    progress("writing the bundle")
    write.finish(contents, stages, summary.for_bundle(result), folder)
    return result
