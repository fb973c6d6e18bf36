"""This CPU's instruction sets, for every part of the compiler. A bundle's runtime has to look for itself."""

import ctypes
import functools
import platform
import re
from pathlib import Path

_REQUEST_AMX = (158, 0x1023, 18)  # the system call that a sandbox may refuse


def family(arch: str | None) -> str:
    """A device's `arch` without its level, as `uname -m` prints it. With none, this machine's."""
    return arch.replace("x86-64", "x86_64").partition("-v")[0] if arch else platform.machine()


def is_native(arch: str | None) -> bool:
    """Whether a device's `arch`, at whichever level, is this machine's architecture."""
    return family(arch) == platform.machine()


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
