"""Reads the names of a classifier's classes."""

import json
from pathlib import Path
from typing import Any

from qplan.errors import QplanError

_MOST_BYTES = 16 << 20
_FORMS = "give one name a line, or JSON: a list, index to name, or name to index"


def read_labels(file: Path) -> list[str]:
    """In the order of the model's scores."""
    try:
        with file.open("rb") as stream:
            content = stream.read(_MOST_BYTES + 1)
        if content[_MOST_BYTES:]:
            raise ValueError(f"it is over {_MOST_BYTES >> 20} MiB")
        text = content.decode(json.detect_encoding(content)).strip()
        is_json = file.suffix.lower() == ".json" or text.startswith(("{", '["', "[\n", "[\r"))
        labels = _from_json(json.loads(text)) if is_json else [line.strip() for line in text.splitlines()]
        if "" in labels:  # dropping it would shift every later class
            raise ValueError(f"label {labels.index('') + 1} is empty")
    except OSError as error:
        raise QplanError(f"{file}: {error.strerror}; give --labels a file") from error
    except UnicodeDecodeError as error:
        raise QplanError(f"{file}: it is not UTF-8 text; save it as that") from error
    except (ValueError, RecursionError) as error:
        raise QplanError(f"{file}: {error}; {_FORMS}") from error
    return labels


def _from_json(data: Any) -> list[str]:
    if isinstance(data, dict):
        by_name = all(type(item) is int for item in data.values())  # as ImageFolder's class_to_idx
        named = {str(index): name for name, index in data.items()} if by_name else data
        if named.keys() != {str(index) for index in range(len(data))}:
            raise ValueError(f"its indices are not 0 to {len(data) - 1}")
        data = [named[str(index)] for index in range(len(data))]
    if not isinstance(data, list) or not all(isinstance(name, str) for name in data):
        raise ValueError("its labels are not all text")
    return data
