"""Where OpenVINO keeps the models that it has compiled on this device, so that later starts are quicker."""

import hashlib
import os
import shutil
from pathlib import Path

from ..format.manifest import FILE

_SOURCE = "source"  # in each entry: the path of the model that it was compiled from


def cache_folder(model: Path) -> Path | None:
    """None where nothing can be kept, or need be: a bundle with no manifest is still being built.

    OpenVINO's own key covers its version, the device and the properties, but not the weights' file.
    """
    model = model.resolve()
    if not any((folder / FILE).is_file() for folder in model.parents[:3]):
        return None
    try:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "qplan", "openvino")
        entry = root / _key(model)
        if not (entry / _SOURCE).exists():
            entry.mkdir(parents=True, exist_ok=True)
            (entry / _SOURCE).write_bytes(os.fsencode(model))
            _drop_stale(root)
    except (OSError, RuntimeError):  # the latter: this user has no home
        return None
    return entry if os.access(entry, os.W_OK) else None


def _key(model: Path) -> str:
    """Copying can keep a file's time of modification, but never its time of change."""
    stats = [path.stat() for path in (model, model.with_suffix(".bin"))]
    identity = (model, [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats])
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


def _drop_stale(root: Path) -> None:
    """Each entry holds a copy of the weights, so those of bundles that have changed or gone must go too."""
    for note in root.glob(f"*/{_SOURCE}"):
        try:
            current = _key(Path(os.fsdecode(note.read_bytes()))) == note.parent.name
        except (OSError, ValueError):
            current = False
        if not current:
            shutil.rmtree(note.parent, ignore_errors=True)
