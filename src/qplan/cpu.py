"""This CPU's instruction sets, for every part of the compiler. A bundle's runtime has to look for itself."""

import functools
import re
from pathlib import Path


@functools.cache
def flags() -> frozenset[str]:
    """As Linux names them. Empty on another system."""
    try:
        text = Path("/proc/cpuinfo").read_text(errors="replace")
    except OSError:
        return frozenset()
    found = re.search(r"^(?:flags|Features)\s*:(.*)$", text, re.MULTILINE)
    return frozenset(found[1].split() if found else ())
