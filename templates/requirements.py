"""The lines of a bundle's requirements.txt: for this system, and for those where these have no wheels."""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from qplan.errors import QplanError

_NEW, _OLD = 'python_version >= "3.11"', 'python_version < "3.11"'
# The last releases for Python 3.10, which is JetPack 6's. tests/boards runs bundles on them.
_LAST_FOR_OLD = {
    "onnxruntime": "~=1.23.2",
    "onnxruntime-gpu": "~=1.23.2",
    "openvino": "~=2026.4.1",
    "pillow": ">=12.3",
    "starlette": ">=1.7",
    "uvicorn": ">=0.54",
}


def rival_builds(requirements: Iterable[str]) -> list[str]:
    """Vendors' builds of ONNX Runtime. They overwrite one another, and each includes the CPU's provider."""
    return sorted(line for line in requirements if line.startswith("onnxruntime-"))


def installable(requirements: Collection[str]) -> list[str]:
    """The lines that pip can install together. Raises if the plan needs rival builds."""
    builds = rival_builds(requirements)
    if builds[1:]:
        raise QplanError(
            f"the plan needs both {builds[0]} and {builds[1]}, which overwrite each other;"
            " give one of those devices another back end"
        )
    return sorted(line for line in requirements if not (builds and line.startswith("onnxruntime~")))


def requirements_in(file: Path) -> list[str]:
    """Those that verify the bundle, without their markers. Any after an empty line are for other systems."""
    lines = file.read_text(encoding="utf-8").partition("\n\n")[0].splitlines()
    return [line.partition(";")[0] for line in lines if line and not line.startswith("#")]


def by_system(requirements: Iterable[str]) -> tuple[list[str], list[str]]:
    """The lines with their environment markers, and the lines that replace some of them elsewhere."""
    groups = [[*_marked(line)] for line in requirements]
    return [group[0] for group in groups], [line for group in groups for line in group[1:]]


def _marked(line: str) -> Iterator[str]:
    package = re.split(r"[~=<>]", line)[0]
    name = package.partition("[")[0]
    if name == "onnxruntime-directml":  # elsewhere, the bundle's other stages still need an engine
        yield f'{line}; sys_platform == "win32"'
        yield 'onnxruntime; sys_platform != "win32"'
    elif name not in _LAST_FOR_OLD:
        yield line
    else:
        yield f"{line}; {_NEW}"
        older = f"{package}{_LAST_FOR_OLD[name]}; {_OLD}"
        if name == "onnxruntime-gpu":
            yield f'{older} and platform_machine != "aarch64"'
            yield "# On JetPack 6, install NVIDIA's own build of it, 1.24 or later: PyPI has none."
        else:
            yield older
