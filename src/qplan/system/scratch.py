"""Temporary folders that a killed process does not leave behind for good: the next one removes them."""

import contextlib
import glob
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from qplan.system.file_lock import file_lock

_TOKEN_BYTES = 6


@contextlib.contextmanager
def scratch_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """A temporary folder that is locked while in use, so that an abandoned one can be told and removed."""
    sweep(parent, prefix)
    with contextlib.ExitStack() as stack:
        while True:  # another process may take it for abandoned, before it is locked
            (path := parent / f"{prefix}{secrets.token_hex(_TOKEN_BYTES)}").mkdir(0o700)
            stack.callback(shutil.rmtree, path, ignore_errors=True)
            with contextlib.suppress(FileNotFoundError):
                stack.enter_context(file_lock(path))
                break
        yield path


def sweep(parent: Path, prefix: str, rescue: Callable[[Path], None] = lambda _: None) -> None:
    """Removes the abandoned ones, once `rescue` has seen each."""
    for found in parent.glob(f"{glob.escape(prefix)}*"):
        if re.fullmatch(f"[0-9a-f]{{{2 * _TOKEN_BYTES}}}", found.name.removeprefix(prefix)):
            with contextlib.suppress(OSError), file_lock(found, wait=False):
                if found.stat().st_uid == os.getuid():
                    rescue(found)
                    shutil.rmtree(found)
