"""A summary in a file: how it names its format, and how it is checked when it is read back."""

import functools
from typing import Any

from qplan import __version__
from qplan.data.summary import Summary

MANIFEST_FILE, BUNDLE_FORMAT = "manifest.json", "qplan-bundle"  # as in the runtime, which is slow to import
DRAFT_FOLDER = "draft"  # in a bundle
PLAN_FORMAT, PLAN_VERSION = "qplan-plan", 1  # of what `--json` prints, which a pipeline may keep


def as_saved(summary: Summary) -> dict[str, Any]:
    """What `--json` prints."""
    return {"format": PLAN_FORMAT, "version": PLAN_VERSION, "qplan": __version__, **summary.as_dict()}


def parse_summary(data: object) -> Summary:
    """From JSON that anyone may have edited. Raises `ValueError`, with the key and the cause."""
    from pydantic import ValidationError

    try:
        summary: Summary = summary_adapter().validate_python(data)
    except ValidationError as error:
        fault = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, fault['loc']))!r:.100}: {fault['msg']}") from error
    _check_plan(summary)
    _check_devices(summary)
    return summary


@functools.cache
def summary_adapter() -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(Summary)


def _check_plan(summary: Summary) -> None:
    if list(summary.plan) not in (["prefill", "decode"], ["forward"]):
        raise ValueError(f"the plan's phases are {list(summary.plan)}")
    job = summary.workload
    if summary.generates and None in (job.prompt_tokens, job.new_tokens, job.max_context):
        raise ValueError("its workload lacks the numbers of tokens")
    for phase, stages in summary.plan.items():
        first = summary.first_layer(phase) if job.inputs else 0
        edges = [first, *(edge for s in stages for edge in (s.layers.start, s.layers.stop))]
        edges.append(len(summary.layers))
        if edges[::2] != edges[1::2] or not stages or not all(stage.layers for stage in stages):
            raise ValueError(f"the {phase} stages do not run each layer once")
        for layer in summary.layers:
            layer.score(phase)


def _check_devices(summary: Summary) -> None:
    draft, verification = summary.draft, summary.verification
    plans = [summary.plan, *([draft.plan] if draft else [])]
    others = (each.plan for each in (*summary.front, *summary.rejected, *summary.standby))
    for stage in (stage for plan in (*plans, *others) for stages in plan.values() for stage in stages):
        sizes = len(stage.devices or ()), len(stage.shares or ())
        if sizes[0] != sizes[1] or sizes[0] == 1 or stage.members[0] != stage.device:
            raise ValueError(f"the stage on {stage.device!r:.40} has devices and shares that do not agree")
    named = {name for plan in plans for stages in plan.values() for stage in stages for name in stage.members}
    named.update(summary.single_device, summary.memory, summary.unused, summary.trials)
    named.update(summary.prediction.temperature_c, draft.prediction.memory_bytes if draft else ())
    named.update(stage.device for stage in (verification.stages if verification else ()))
    if unknown := named - summary.devices.keys():
        raise ValueError(f"it has no device {min(unknown)!r}")
