"""Lowers one stage, has its back end emit it, and describes the result."""

import dataclasses
from collections.abc import Collection
from pathlib import Path

import onnx_ir as ir

from qplan.backends import BACKENDS, emission
from qplan.build.emit import deployment, group
from qplan.data.formats import FORMATS
from qplan.data.plan import PlannedStage
from qplan.data.stage import CONV_STATE, Artifact, dims_of, dtype_of
from qplan.data.summary import VerifiedStage
from qplan.data.target import Device, Workload
from qplan.errors import EngineError, QplanError, first_line, raise_if_exhausted
from qplan.passes.effective_precision import effective_precisions
from qplan.passes.hook import NO_DUMP, Hook
from qplan.passes.layers import LayerNodes
from qplan.passes.lower import lower_stage
from qplan.passes.program import Program
from qplan.runtime.format import manifest


@dataclasses.dataclass(frozen=True)
class Emitted:
    stage: manifest.StageEntry
    artifact: Artifact
    suits_drafts: bool  # whether several tokens in a pass are cheap, and cannot change which token is best

    @property
    def runnable(self) -> manifest.StageEntry:
        """The stage as the build machine can run it."""
        if (other := self.artifact.stand_in) is None:
            return self.stage
        options = {**self.stage.options, **other.options}
        return dataclasses.replace(self.stage, runs_on=other.runs_on, options=options)

    @property
    def deterministic(self) -> "Emitted":
        """For a figure that the bundle records. Most engines' results vary with their threads."""
        if BACKENDS[self.stage.backend].deterministic:
            return self
        return dataclasses.replace(self, stage=dataclasses.replace(self.stage, threads=1))

    @property
    def verified(self) -> VerifiedStage:
        stage, other = self.stage, self.artifact.stand_in
        built_for = self.artifact.built_for or stage.runs_on
        if other is None:
            return VerifiedStage(stage.name, stage.device, built_for, built_for, "itself")
        return VerifiedStage(stage.name, stage.device, built_for, other.ran_on or other.runs_on, other.how)


def write_stage(
    program: Program,
    layers: tuple[LayerNodes, ...],
    stage: PlannedStage,
    device: Device,
    workload: Workload,
    folder: Path,
    phases: Collection[str] = ("prefill", "decode"),
    hook: Hook = NO_DUMP,
    alike: bool = True,
) -> Emitted:
    """`phases` are those that run it: with static shapes, each needs a graph of its own.

    Of a group, this is the part of the member `device`. `alike`: all its members round alike.
    """
    effective = effective_precisions(program, device, workload)
    rank = stage.devices.index(device.name) if stage.members else 0
    name = deployment.stage_name(stage, rank)
    if stage.members:
        graph = hook.run(f"lower.{name}", group.lower_member, program, layers, stage, rank, alike, effective)
    else:
        bounds = stage.start, stage.stop
        graph = hook.run(f"lower.{name}", lower_stage, program, layers, *bounds, name, effective)
    graph = emission.with_checks(graph, device)
    widths = sorted({min(device.chunk, program.max_context) if phase == "prefill" else 1 for phase in phases})
    widths = [1] if program.encoder_input else widths  # its decoder's prompt is a few tokens
    inputs, outputs = (
        [_tensor(value) for value in side if not str(value.name).startswith(CONV_STATE)]
        for side in (graph.graph.inputs, graph.graph.outputs)
    )
    # Unless an engine sums in one order at every width, rounding magnifies the last bits.
    rounds = (
        any(weight.format.integer for weight in graph.quantised.values())
        or (bool(graph.caches) and FORMATS[graph.cache_precision].lossy)
        or FORMATS[graph.arithmetic].lossy
    )
    # With static shapes, a draft costs a whole chunk, or a pass for each token.
    suits_drafts = not device.static_shapes and (device.capabilities.batch_invariant or not rounds)
    home = deployment.home_of(device)
    (folder / home).mkdir(parents=True, exist_ok=True)
    try:
        artifact = emission.emit(graph, device, folder / home, widths)
    except OSError:
        raise
    except Exception as error:  # each engine has exception types of its own
        raise_if_exhausted(error, device.place)
        cause = (
            str(error)
            if isinstance(error, QplanError)
            else f"{first_line(error)}; try another back end for them"
        )
        span = f"{layers[stage.start].name} to {layers[stage.stop - 1].name}"
        raise EngineError(
            f"{device.place}: the {device.backend} back end cannot compile the layers {span}: {cause}",
            device.name,
            device.backend,
        ) from error
    file = (home / artifact.file).as_posix()
    return Emitted(
        manifest.StageEntry(
            graph.name,
            device.name,
            device.backend,
            device.runs_on,
            device.threads,
            file,
            inputs,
            outputs,
            graph.states,
            {**artifact.options, "arithmetic": effective.arithmetic},
            [deployment.stage_name(stage, each) for each in range(len(stage.members))],
        ),
        artifact,
        suits_drafts,
    )


def _tensor(value: ir.Value) -> manifest.Tensor:
    return manifest.Tensor(str(value.name), dtype_of(value), dims_of(value))
