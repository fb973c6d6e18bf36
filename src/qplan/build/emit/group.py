"""Lowers one member's part of a stage that a tensor-parallel group runs."""

import dataclasses

from qplan.build.emit import deployment
from qplan.data.plan import PlannedStage
from qplan.data.precisions import EffectivePrecisions
from qplan.data.stage import StageGraph
from qplan.passes.layers import LayerNodes
from qplan.passes.lower import lower_stage
from qplan.passes.program import Program
from qplan.passes.shard import shard


def lower_member(
    program: Program,
    layers: tuple[LayerNodes, ...],
    stage: PlannedStage,
    rank: int,
    alike: bool,
    precisions: EffectivePrecisions,
) -> StageGraph:
    shares = [each.share for each in stage.members]
    own = shard(program, layers, stage.start, stage.stop, shares, rank, alike)
    name = deployment.stage_name(stage, rank)
    graph = lower_stage(own.program, own.layers, stage.start, stage.stop, name, precisions, own.reads)
    # A key names the same tensors wherever it is held, and these are only a part of the layer's.
    states = tuple(dataclasses.replace(spec, key=f"{spec.key}@{name}") for spec in graph.states)
    return dataclasses.replace(graph, states=states, in_group=True)
