"""Runs a bundle's emitted stages, and adds to its summary what that shows: their error and their quality."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from qplan.backends import emitter_for
from qplan.build import capabilities, quantisation
from qplan.build.emit.stage import Emitted
from qplan.build.planning import Planned
from qplan.build.verify import items
from qplan.build.verify.plans import verify_plans
from qplan.build.verify.runner import Runner
from qplan.data.request import Options
from qplan.data.summary import StandbyVerification, Summary
from qplan.runtime.format.manifest import Manifest


def check_devices(planned: Planned) -> None:
    """Raises, before any slow work, if this machine cannot build or verify the plan or its draft's."""
    for each in planned.with_draft:
        devices = [device for stage in each.decision.stages for device in stage.devices_in(each.target)]
        for device in devices:
            capabilities.check_device(device, dynamic=bool(each.program.axis_names))
            emitter_for(device).check(device)
        if static := next((device for device in devices if device.static_shapes), None):
            items.check_independent(each.model, each.program, static)


def verified(
    planned: Planned,
    quantised: quantisation.QuantisedModel | None,
    contents: Manifest,
    stages: Sequence[Emitted],
    runner: Runner,
    folder: Path,
    options: Options,
) -> Summary:
    """Raises if the stages differ from PyTorch, or have lost too much by quantisation."""
    task, program, target, progress = planned.model, planned.program, planned.target, options.progress
    real = task.real_cases(program, options, quantised.prepared.samples if quantised else None)
    main, others = verify_plans(
        task,
        program,
        planned.layers,
        planned.decision,
        target,
        contents,
        stages,
        runner,
        folder,
        real,
        progress,
    )
    standby = tuple(
        replace(each, verification=StandbyVerification(error=done.error, tolerance=done.tolerance))
        for each, done in zip(planned.summary.standby, others, strict=True)
    )
    summary = replace(planned.summary, standby=standby, verification=main)
    if not quantised:
        return summary
    progress(f"measuring quality on {quantised.prepared.samples.origin}")
    with runner.running(contents, [each.deterministic for each in stages]) as pipeline:
        quality = quantisation.measure_quality(task, quantised, pipeline, target)
    return replace(summary, quality=quality, quantisation=quantised.storage)
