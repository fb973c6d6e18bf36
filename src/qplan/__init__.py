"""Plans, splits and compiles PyTorch models for edge devices.

The names in `__all__` are the public interface. Every submodule is internal, and may change in any release.
"""

import importlib
import os
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# The engines report usage by default, and read these when they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

__all__ = [
    "Bundle",
    "BundleError",
    "Change",
    "CompileOptions",
    "CompileResult",
    "Completion",
    "DiffResult",
    "Difference",
    "Guess",
    "MismatchError",
    "Move",
    "NoPlanError",
    "PlanOptions",
    "PlanResult",
    "Prediction",
    "QplanError",
    "Quality",
    "Sampling",
    "Speech",
    "Stage",
    "Verification",
    "__version__",
    "compile",
    "diff",
    "load",
    "plan",
]
# Searched in this order on first use, the lightest first, so that `import qplan` costs nothing.
_HOMES = ("errors", "api", "runtime", "runtime.inputs.images")

if TYPE_CHECKING:
    from qplan.api import (
        Change,
        CompileOptions,
        CompileResult,
        Difference,
        DiffResult,
        Move,
        PlanOptions,
        PlanResult,
        Prediction,
        Quality,
        Stage,
        Verification,
        compile,
        diff,
        load,
        plan,
    )
    from qplan.errors import MismatchError, NoPlanError, QplanError
    from qplan.runtime import Bundle, BundleError, Completion, Sampling, Speech
    from qplan.runtime.inputs.images import Guess
else:

    def __getattr__(name: str) -> object:
        for home in _HOMES if name in __all__ else ():
            if hasattr(module := importlib.import_module(f"{__name__}.{home}"), name):
                return getattr(module, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
