"""What `plan` and `compile` return: the public members of a summary."""

import copy
from pathlib import Path
from typing import Any

from qplan.data.plan import Prediction
from qplan.data.saved import as_saved
from qplan.data.summary import Quality, Stage, Summary, Verification


class PlanResult:
    def __init__(self, summary: Summary) -> None:
        self._summary = summary

    @property
    def plan(self) -> dict[str, tuple[Stage, ...]]:
        """By phase: `prefill` and `decode`, or `forward`."""
        return {str(phase): stages for phase, stages in self._summary.plan.items()}

    @property
    def layers(self) -> tuple[str, ...]:
        """The name of each layer, which a stage's `layers` index."""
        return tuple(layer.name for layer in self._summary.layers)

    @property
    def prediction(self) -> Prediction:
        return copy.deepcopy(self._summary.prediction)  # its dicts are the caller's to change

    @property
    def notes(self) -> tuple[str, ...]:
        """Remarks on the model and the plan, and what was assumed of the target."""
        return self._summary.remarks

    def explain(self, width: int = 100) -> str:
        """What `qplan explain` prints."""
        from qplan.report import as_text

        return as_text(self._summary, width)

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return as_saved(self._summary)

    def __repr__(self) -> str:
        devices = dict.fromkeys(stage.site for stages in self.plan.values() for stage in stages)
        return f"<{type(self).__name__}: {self._summary.model} on {', '.join(devices)}>"


class CompileResult(PlanResult):
    """A verified bundle. It serves as the path of its folder: `qplan.load(result)` opens it."""

    def __init__(self, summary: Summary, path: Path) -> None:
        super().__init__(summary)
        self.path = path

    @property
    def verification(self) -> Verification:
        assert self._summary.verification
        return self._summary.verification

    @property
    def quality(self) -> Quality | None:
        """What quantisation has lost, or None if nothing was quantised."""
        return self._summary.quality

    def __fspath__(self) -> str:
        return str(self.path)


def summary_of(result: PlanResult) -> Summary:
    """For qplan's own commands. A summary's fields are not public, but its JSON is."""
    return result._summary
