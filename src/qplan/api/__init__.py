"""What `import qplan` offers. It imports torch and the engines only once a call needs them."""

from qplan.api.compiling import compile, plan
from qplan.api.loading import load
from qplan.api.options import CompileOptions, PlanOptions
from qplan.api.results import CompileResult, PlanResult, Prediction, Quality, Stage, Verification

__all__ = [
    "CompileOptions",
    "CompileResult",
    "PlanOptions",
    "PlanResult",
    "Prediction",
    "Quality",
    "Stage",
    "Verification",
    "compile",
    "load",
    "plan",
]
