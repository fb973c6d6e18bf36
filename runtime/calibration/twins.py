"""Keeps a twin's times out of a calibration."""

from ..format.manifest import StageEntry


def twin_cause(stage: StageEntry) -> str | None:
    """Why this machine would run the stage's twin, whose times say nothing of the device's own code."""
    if stage.backend != "tvm":
        return None
    from ..engines.tvm_library import cpu_mismatch

    graphs = [each["options"] for each in stage.options.get("graphs", {}).values()] or [stage.options]
    mismatch = cpu_mismatch(graphs[0]["libraries"][0])
    return mismatch and f"{stage.place} {mismatch}"
