"""Holds each plan of a bundle to PyTorch, the standbys as strictly as the main one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from qplan.build.emit.deployment import phases_of
from qplan.build.emit.stage import Emitted
from qplan.build.verify.cases import Point
from qplan.build.verify.forward import verify_forward
from qplan.build.verify.generation import verify_generation
from qplan.build.verify.images import ImageCase, verify_images
from qplan.build.verify.reference import Reference, reference_for
from qplan.build.verify.runner import Runner, Steps
from qplan.build.verify.tables import suspect_sizes
from qplan.data.plan import Decision, Plan
from qplan.data.summary import Verification
from qplan.data.target import Target
from qplan.passes import heap
from qplan.passes.layers import LayerNodes
from qplan.passes.program import Program
from qplan.passes.tasks import Task, VisionLM
from qplan.passes.vision.parts import tower_workload
from qplan.runtime.engines.base import Arrays
from qplan.runtime.format.manifest import Manifest
from qplan.runtime.format.phases import FORWARD


def verify_plans(
    task: Task,
    program: Program,
    layers: Sequence[LayerNodes],
    decision: Decision,
    target: Target,
    contents: Manifest,
    stages: Sequence[Emitted],
    runner: Runner,
    folder: Path,
    own: Sequence[Arrays],
    progress: Callable[[str], None],
) -> tuple[Verification, tuple[Verification, ...]]:
    """The results of the main plan and of each standby, as the bundle's own runner computes them."""
    suspects = suspect_sizes(program, [stage.device_in(target) for stage in decision.stages], target.workload)

    case = ImageCase.of(task, program) if isinstance(task, VisionLM) else None

    def verified(plan: Plan, step: str) -> Verification:
        progress(step)
        heap.trim()
        routed = replace(contents, phases=phases_of(plan, task.name))
        with runner.running(routed, stages) as pipeline:
            seeing = tuple(x for x in plan.stages if program.tower and layers[x.start].encodes)
            rest = {phase: tuple(x for x in run if x not in seeing) for phase, run in plan.phases.items()}
            reference = reference_for(task, program, layers, replace(plan, phases=rest), target)
            done = verify(reference, routed, pipeline, folder, stages, own, suspects)
            if case and task.tower and program.tower:
                own_target = replace(target, workload=tower_workload(target.workload))
                own_plan = replace(plan, phases={FORWARD: seeing})
                tower = reference_for(task.tower, program.tower, layers, own_plan, own_target)
                done = verify_images(case, tower, reference, pipeline, folder, done)
            pipeline.check()
        return done

    # These go first: the last plan to be verified leaves its known answer in the bundle.
    standbys = tuple(verified(each.plan, f"verifying the standby {each.name}") for each in decision.standbys)
    return verified(decision.plan, "verifying against PyTorch"), standbys


def verify(
    reference: Reference,
    contents: Manifest,
    pipeline: Steps,
    folder: Path,
    stages: Sequence[Emitted] = (),
    own: Sequence[Arrays] = (),
    suspects: Sequence[Point] = (),
) -> Verification:
    """Raises unless one plan agrees with its reference. Leaves an input and its answer in the bundle.

    `own` are the task's real cases. `suspects` are sizes that must be among those that are tried.
    """
    if reference.model.generates:
        done = verify_generation(reference, contents, pipeline, folder, next(iter(own), None))
    else:
        done = verify_forward(reference, contents, pipeline, folder, own, suspects)
    return replace(done, stages=tuple(emitted.verified for emitted in stages))
