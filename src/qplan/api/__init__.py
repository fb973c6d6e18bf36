"""What `import qplan` offers. It imports torch and the engines only once a call needs them."""

from qplan.api.comparing import diff
from qplan.api.compiling import compile, plan
from qplan.api.loading import load
from qplan.api.options import CompileOptions, PlanOptions
from qplan.api.results import CompileResult, PlanResult
from qplan.data.plan import Prediction
from qplan.data.summary import Quality, Stage, Verification
from qplan.report.diff.changes import Change, Difference, Move
from qplan.report.diff.result import DiffResult

__all__ = [
    "Change",
    "CompileOptions",
    "CompileResult",
    "DiffResult",
    "Difference",
    "Move",
    "PlanOptions",
    "PlanResult",
    "Prediction",
    "Quality",
    "Stage",
    "Verification",
    "compile",
    "diff",
    "load",
    "plan",
]
