"""A kit's own files: what it is to time, and with which releases."""

import contextlib
import hashlib
import importlib.metadata
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..errors import BundleError
from ..format.requirements import requirements_on
from . import VERSION

Kit = Mapping[str, Any]  # `entries`, `hosts` and `settings`
_FILE = "kit.json"
_PINNED = re.compile(r"^([\w-]+)(?:\[.*\])?[~=]=(\d+\.\d+)", re.MULTILINE)


def write_kit(folder: Path, kit: Kit) -> None:
    stored = {"format": "qplan-calibration-kit", "version": VERSION, "sha256": _digest(kit), "kit": kit}
    (folder / _FILE).write_text(json.dumps(stored), encoding="utf-8")


def read_kit(folder: Path) -> Kit:
    """An edited one is refused: its lengths and costs must stay those of its models."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads((folder / _FILE).read_bytes())
        if stored["sha256"] == _digest(stored["kit"]):
            return dict(stored["kit"])
    raise BundleError(f"{folder / _FILE}: it is missing, damaged or edited; copy the kit again")


def other_releases(folder: Path) -> Iterator[str]:
    """The results name the release that the kit was made for. A missing engine is refused when it loads."""
    path = folder / "requirements.txt"
    for name, wanted in _PINNED.findall("\n".join(requirements_on(path) if path.is_file() else ())):
        found = next((each.version for each in importlib.metadata.distributions(name=name)), wanted)
        if found.split(".")[:2] != wanted.split("."):
            yield (
                f"{name} {found} is installed, and its times will count as those of {wanted};"
                " run: pip install -r requirements.txt"
            )


def _digest(kit: Kit) -> str:
    return hashlib.sha256(json.dumps(kit, sort_keys=True).encode()).hexdigest()
