"""`qplan.diff`."""

from collections.abc import Mapping

from qplan.api.options import File
from qplan.api.results import PlanResult, summary_of
from qplan.data.request import expanded
from qplan.errors import QplanError
from qplan.report.diff.compare import compare
from qplan.report.diff.result import DiffResult
from qplan.report.diff.thresholds import read
from qplan.report.reading import read_summary


def diff(
    old: File | PlanResult, new: File | PlanResult, thresholds: Mapping[str, str | float] | None = None
) -> DiffResult:
    """What changed between two bundles or plans. A change past its threshold raises nothing: see `passed`.

    `thresholds` are as `--threshold` takes them: `{"latency": "2 ms", "memory": "off"}`. A bare share
    goes under `all`.
    """
    if not isinstance(thresholds, Mapping | None):
        raise QplanError(f"thresholds={thresholds!r:.80}: give a dict, such as {{'latency': '10%'}}")
    limits = read(thresholds or {})
    before, after = (
        summary_of(x) if isinstance(x, PlanResult) else read_summary(expanded(x)) for x in (old, new)
    )
    return compare(before, after, limits)
