"""Builds a bundle beside its destination and swaps it in last, so a reader sees the old one or the new."""

import contextlib
import ctypes
import errno
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from qplan.data.saved import BUNDLE_FORMAT, MANIFEST_FILE
from qplan.errors import QplanError
from qplan.system.file_lock import file_lock
from qplan.system.scratch import scratch_folder, sweep

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_destination(output: Path, dump_dir: Path | None = None) -> None:
    try:
        folder = output.resolve()
        if dump_dir and dump_dir.resolve().is_relative_to(folder):
            raise QplanError(f"{dump_dir}: a bundle replaces all of {output}; give --dump-dir another folder")
        if not (parent := next(filter(Path.exists, folder.parents), folder)).is_dir():
            raise QplanError(f"{output}: {parent} is a file; choose another folder with -o")
        if folder.exists() and (
            not folder.is_dir() or (any(folder.iterdir()) and _listed_files(folder) is None)
        ):
            raise QplanError(
                f"{output}: it exists and is not a bundle, so it is left alone; choose another folder with -o"
            )
    except OSError as error:
        raise QplanError(f"{output}: {error.strerror}; choose another folder with -o") from error
    except RuntimeError as error:  # as Python before 3.13 reports a loop of links
        raise QplanError(f"{output}: {error}; choose another folder") from error
    if Path.cwd().is_relative_to(folder):
        raise QplanError(
            f"{output}: a bundle replaces its whole folder, and you are inside this one;"
            " choose another with -o"
        )


@contextlib.contextmanager
def publishing(output: Path) -> Iterator[Path]:
    """Yields an empty folder, which becomes `output` if the block succeeds. Files of the user's own stay."""
    folder = output.resolve()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        tidy(output)
        with scratch_folder(folder.parent, _prefix(folder)) as workspace:
            (staging := workspace / "new").mkdir()
            yield staging
            check_destination(output)
            if folder.exists() or not _moved(staging, folder):
                # Or the files of a bundle that another compile swaps in could be taken for the user's.
                with file_lock(folder):
                    _keep_foreign_files(folder, staging)
                    _swap(staging, folder)
    except OSError as error:
        raise QplanError(
            f"{output}: the bundle cannot be written: {error.strerror or error}; free some space,"
            " or choose another folder with -o"
        ) from error


def tidy(output: Path) -> None:
    """Removes what killed compiles have left beside it."""
    folder = output.resolve()
    sweep(folder.parent, _prefix(folder), lambda abandoned: _rescue(abandoned, folder))


def _prefix(folder: Path) -> str:
    return f".{folder.name}.qplan-"


def _moved(new: Path, folder: Path) -> bool:
    """Renames `new` to `folder`, unless another compile got there first."""
    try:
        new.rename(folder)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return False
        raise
    return True


def _rescue(abandoned: Path, folder: Path) -> None:
    """Puts the old bundle back, if a compile was killed between the two renames of a swap."""
    if (abandoned / "old").exists() and (abandoned / "new").exists() and not folder.exists():
        (abandoned / "old").rename(folder)


def _listed_files(folder: Path) -> set[str] | None:
    """The files that a bundle's manifest lists, or None if the folder is not a bundle."""
    try:
        data = json.loads((folder / MANIFEST_FILE).read_text(encoding="utf-8"))
        return {MANIFEST_FILE, *data["files"]} if data["format"] == BUNDLE_FORMAT else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _keep_foreign_files(old: Path, new: Path) -> None:
    listed = _listed_files(old) or set()
    ours = {*map(Path, listed), *(parent for name in listed for parent in Path(name).parents)}
    for path in old.rglob("*"):
        name = path.relative_to(old)
        if name in ours or "__pycache__" in name.parts:
            continue
        if path.is_dir() and not path.is_symlink():
            (new / name).mkdir(parents=True, exist_ok=True)
            shutil.copymode(path, new / name)
            continue
        if os.path.lexists(new / name):
            raise QplanError(
                f"{path}: the new bundle has a file of this name, and this one is yours; move it away"
            )
        (new / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(path, new / name, follow_symlinks=False)
        except OSError:  # a file system without hard links
            shutil.copy2(path, new / name, follow_symlinks=False)


def _swap(new: Path, old: Path) -> None:
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange and exchange(_AT_FDCWD, os.fsencode(new), _AT_FDCWD, os.fsencode(old), _RENAME_EXCHANGE) == 0:
        return
    # This system cannot exchange two folders in one step.
    aside = new.with_name("old")
    try:
        old.rename(aside)
        new.rename(old)
    finally:
        if not old.exists():
            aside.rename(old)
