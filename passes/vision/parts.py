"""A vision-language model is two programs, whose layers are planned as one run. This tells them apart."""

from dataclasses import replace
from typing import NamedTuple

from qplan.data.target import Workload
from qplan.passes.layers import LayerNodes
from qplan.passes.program import Program


class ProgramPart(NamedTuple):
    """What a stage is lowered from. The tower's layers come first, so they keep their numbers."""

    program: Program
    layers: tuple[LayerNodes, ...]
    workload: Workload


def part_at(program: Program, layers: tuple[LayerNodes, ...], workload: Workload, start: int) -> ProgramPart:
    """For a stage that begins at the layer `start`. Any other model is its own one part."""
    if program.tower and layers[start].encodes:
        return ProgramPart(
            program.tower, tuple(each for each in layers if each.encodes), tower_workload(workload)
        )
    return ProgramPart(program, layers, workload)


def tower_workload(workload: Workload) -> Workload:
    """A tower keeps 8 bits: its time goes into arithmetic, which fewer would not make faster."""
    return replace(workload.with_weights("int8"), activations="fp32") if workload.format.integer else workload
