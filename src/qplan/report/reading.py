"""Reads a summary from a bundle's manifest, or from a saved plan."""

import json
from pathlib import Path
from typing import NoReturn

from qplan import __version__
from qplan.data.saved import PLAN_FORMAT, PLAN_VERSION, parse_summary
from qplan.data.summary import Summary
from qplan.errors import QplanError, first_line
from qplan.runtime.format import manifest

_VERSIONS = {manifest.FORMAT: manifest.READS, PLAN_FORMAT: (PLAN_VERSION,)}


def read_summary(bundle: Path) -> Summary:
    """Reads a bundle's folder, its manifest alone, or what `--json` printed. No other file is read."""
    path = bundle
    try:
        if bundle.is_dir():
            path = bundle / manifest.FILE
        elif bundle.is_file() and bundle.suffix != ".json":
            raise QplanError(
                f"{bundle}: it is not a bundle; name the folder that `qplan compile` wrote,"
                " or explain a model with `qplan plan MODEL --explain`"
            )
        data = json.loads(path.read_bytes(), parse_constant=_not_a_number)
    except OSError as error:
        raise QplanError(f"{path}: {error.strerror}; name a folder that `qplan compile` wrote") from error
    except (ValueError, RecursionError) as error:
        raise _damaged(path, first_line(error)) from error
    if not isinstance(data, dict) or data.get("format") not in tuple(_VERSIONS):
        raise QplanError(f"{path}: it is not a bundle's manifest; name a folder that `qplan compile` wrote")
    if data.get("version") not in (versions := _VERSIONS[data["format"]]):
        raise QplanError(
            f"{path}: it has format version {data.get('version')!r:.20}, and qplan {__version__} reads"
            f" version {versions[-1]} or lower; use the qplan that compiled it, or open its report.html"
        )
    try:
        return parse_summary(data)
    except ValueError as error:
        raise _damaged(path, str(error)) from error


def _not_a_number(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a number")


def _damaged(path: Path, cause: str) -> QplanError:
    return QplanError(f"{path}: it is damaged ({cause}); copy the bundle again, or compile it again")
