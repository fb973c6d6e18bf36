"""What a stage needs besides when a tensor-parallel group runs it: its refusals, and each member's graph."""

import dataclasses

from qplan.build.emit import deployment
from qplan.data.plan import Decision, PlannedStage
from qplan.data.precisions import EffectivePrecisions
from qplan.data.stage import StageGraph
from qplan.data.target import Target
from qplan.errors import QplanError
from qplan.passes import ops
from qplan.passes.layers import LayerNodes
from qplan.passes.lower import lower_stage
from qplan.passes.program import Program, is_call
from qplan.passes.shard import shard
from qplan.passes.shard.costs import obstacle


def check(program: Program, layers: tuple[LayerNodes, ...], decision: Decision, target: Target) -> None:
    """Raises if some plan has a group that cannot be built."""
    for plan in decision.plans:
        for stage in (each for each in plan.stages if each.members):
            place = f"{program.place}: the group {stage.site}"
            if reason := obstacle(layers, target.workload):
                raise QplanError(f"{place} cannot run it, since {reason}; join its devices with commas")
            for other in (each for each in plan.stages if each != stage):
                common = layers[max(stage.start, other.start) : min(stage.stop, other.stop)]
                if any(is_call(node, *ops.STATEFUL) for layer in common for node in layer.nodes):
                    raise QplanError(
                        f"{place} divides a cache among its members, which cannot be handed to or from"
                        f" another stage, on {other.site}; give the group the same layers in both phases"
                    )


def lower_member(
    program: Program,
    layers: tuple[LayerNodes, ...],
    stage: PlannedStage,
    rank: int,
    precisions: EffectivePrecisions,
) -> StageGraph:
    own = shard(program, layers, stage.start, stage.stop, [each.share for each in stage.members], rank)
    name = deployment.stage_name(stage, rank)
    graph = lower_stage(own.program, own.layers, stage.start, stage.stop, name, precisions, own.reads)
    # A key names the same tensors wherever it is held, and these are only a part of the layer's.
    states = tuple(dataclasses.replace(spec, key=f"{spec.key}@{name}") for spec in graph.states)
    return dataclasses.replace(graph, states=states, in_group=True)
