"""`qplan.diff`."""

from collections.abc import Mapping
from pathlib import Path

from qplan.api.options import File
from qplan.api.results import PlanResult
from qplan.comparison.changes import DiffResult


def diff(
    old: File | PlanResult, new: File | PlanResult, thresholds: Mapping[str, str | float] | None = None
) -> DiffResult:
    """What changed between two bundles or plans. A change past its threshold raises nothing: see `passed`.

    `thresholds` are as `--threshold` takes them: `{"latency": "2 ms", "memory": "off"}`.
    """
    from qplan.comparison.compare import compare
    from qplan.comparison.thresholds import read
    from qplan.report import read_summary

    limits = read(thresholds or {})
    before, after = (x.as_dict() if isinstance(x, PlanResult) else read_summary(Path(x)) for x in (old, new))
    return compare(before, after, limits)
