"""How saved results name their format. The runtime and the report are too slow to import for this."""

from collections.abc import Mapping
from typing import Any

from qplan import __version__

MANIFEST_FILE, BUNDLE_FORMAT = "manifest.json", "qplan-bundle"  # as in qplan.runtime.format.manifest
PLAN_FORMAT, PLAN_VERSION = "qplan-plan", 1  # of what `--json` prints, which a pipeline may keep


def as_saved(summary: Mapping[str, Any]) -> dict[str, Any]:
    return {"format": PLAN_FORMAT, "version": PLAN_VERSION, "qplan": __version__, **summary}
