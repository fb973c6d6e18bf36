"""What `qplan.diff` returns: a comparison's findings, with the ways to print them."""

import dataclasses
from typing import Any

from qplan.report.diff import wording
from qplan.report.diff.changes import DiffFindings


class DiffResult(DiffFindings):
    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {"passed": self.passed, **dataclasses.asdict(self)}

    def as_markdown(self) -> str:
        """What `--markdown` prints."""
        return wording.as_markdown(self)
