"""The lines of a bundle's requirements.txt that hold on one system."""

import operator
import platform
import re
import sys
from pathlib import Path

_COMPARE = {"<": operator.lt, ">=": operator.ge, "==": operator.eq, "!=": operator.ne}


def requirements_on(file: Path, python: str | None = None, machine: str | None = None) -> list[str]:
    """Without their markers, of which it reads only those that qplan writes. The default is this system."""
    facts = {
        "python_version": python or "{}.{}".format(*sys.version_info),
        "platform_machine": machine or platform.machine(),
        "sys_platform": "linux" if machine else sys.platform,
    }

    def holds(name: str, sign: str, value: str) -> bool:
        width = max(len(facts[name]), len(value))  # so that 3.9 comes before 3.11
        return bool(_COMPARE[sign](facts[name].rjust(width), value.rjust(width)))

    pattern = rf'({"|".join(facts)}) ({"|".join(_COMPARE)}) "(.*?)"'
    lines = (line.partition(";") for line in file.read_text(errors="replace").splitlines())
    return [
        line
        for line, _, marker in lines
        if line[:1].isalnum() and all(holds(*test) for test in re.findall(pattern, marker))
    ]
