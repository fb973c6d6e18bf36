"""This CPU's instruction sets, for every part of the compiler. A bundle's runtime has to look for itself."""

import ctypes
import functools
import re
from pathlib import Path

_REQUEST_AMX = (158, 0x1023, 18)  # the system call that a sandbox may refuse


@functools.cache
def flags() -> frozenset[str]:
    """As Linux names them. Empty on another system."""
    try:
        text = Path("/proc/cpuinfo").read_text(errors="replace")
    except OSError:
        return frozenset()
    found = re.search(r"^(?:flags|Features)\s*:(.*)$", text, re.MULTILINE)
    listed = frozenset(found[1].split() if found else ())
    refused = "amx_tile" in listed and ctypes.CDLL(None).syscall(*map(ctypes.c_long, _REQUEST_AMX))
    return listed - {"amx_tile"} if refused else listed
