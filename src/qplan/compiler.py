"""The whole compiler: model and target to a plan, and plan to a verified bundle."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qplan import capabilities, summary
from qplan.backends import backend_for
from qplan.bundle import publish, write
from qplan.bundle.reference import Reference
from qplan.bundle.verify import verify
from qplan.data.plan import Decision
from qplan.data.precisions import held
from qplan.data.target import Target
from qplan.passes.canonical import canonicalise
from qplan.passes.context import fit_context
from qplan.passes.costs import profile
from qplan.passes.layers import LayerNodes, find_layers
from qplan.passes.load import Source, load
from qplan.passes.model import Model
from qplan.passes.program import Program
from qplan.passes.quantise import quantise
from qplan.passes.trace import trace
from qplan.planner import choose_plan

Progress = Callable[[str], None]  # told of each step as it begins


@dataclasses.dataclass(frozen=True)
class Planned:
    model: Model
    target: Target
    program: Program
    layers: tuple[LayerNodes, ...]
    decision: Decision
    summary: dict[str, Any]  # as `--json` prints it


def plan_model(
    source: Source,
    target: Target,
    split: str | None = None,
    seed: int = 0,
    progress: Progress = lambda _: None,
    weights: bool = False,
) -> Planned:
    progress(f"loading {source.name}")
    model = load(source, target.workload.prompt_tokens, weights)
    target = fit_context(model, target)
    progress("tracing")
    program = canonicalise(trace(model, target.workload.max_context or 0))
    layers = find_layers(program)
    costs = profile(program, layers, target.workload)
    progress(f"planning {len(layers)} layers")
    decision = choose_plan(costs, target, split=split, seed=seed)
    return Planned(
        model, target, program, layers, decision, summary.summarise(model, program, target, costs, decision)
    )


def compile_model(
    source: Source,
    target: Target,
    output: Path,
    split: str | None = None,
    seed: int = 0,
    progress: Progress = lambda _: None,
) -> dict[str, Any]:
    """Returns the plan's summary, with its verification. `output` changes only if everything succeeds."""
    publish.check_destination(output)
    capabilities.check_job(target)
    planned = plan_model(source, target, split, seed, progress, weights=True)
    plan = planned.decision.plan
    for device in (target.devices[stage.device] for stage in plan.stages):
        capabilities.check_device(device)
        backend_for(device).check(device)

    program = quantise(planned.program, planned.target.workload)
    with publish.publishing(output) as folder:
        stages = []
        for stage in plan.stages:
            device = target.devices[stage.device]
            progress(
                f"emitting layers {stage.start} to {stage.stop - 1} for {device.name} ({device.backend})"
            )
            stages.append(
                write.write_stage(program, planned.layers, stage, device, planned.target.workload, folder)
            )
        contents = write.describe(
            planned.model, planned.program, plan, planned.target.workload, stages, folder
        )
        progress("verifying against PyTorch")
        caches = {held(target.devices[stage.device], target.workload).cache for stage in plan.stages}
        reference = Reference(
            planned.model, program, next(p for p in ("int8", "fp16", "fp32") if p in caches)
        )
        result = {
            **planned.summary,
            "verification": dataclasses.asdict(verify(reference, contents, folder)),
        }
        progress("writing the bundle")
        write.finish(contents, stages, summary.for_bundle(result), folder)
    return result
