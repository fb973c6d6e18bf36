"""The index of a checkpoint that is in several files."""

import json
from pathlib import Path

_MOST_INDEX_BYTES = 64 << 20


def weight_map(index: Path) -> dict[str, str]:
    """Of a sharded checkpoint's index, each weight's file. Empty for any other file."""
    try:
        data = json.loads(index.read_bytes()) if index.stat().st_size <= _MOST_INDEX_BYTES else None
    except (OSError, ValueError, RecursionError):
        return {}
    files = data.get("weight_map") if isinstance(data, dict) else None
    return files if isinstance(files, dict) and all(isinstance(x, str) for x in files.values()) else {}
