"""The files that `run.py` reads and writes."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..bundle import Bundle
from ..errors import BundleError


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    import zipfile  # `generate` starts sooner without it

    try:
        with path.open("rb") as source, np.lib.npyio.NpzFile(source) as archive:
            return dict(archive)
    except OSError as error:
        raise BundleError(f"{path}: {error.strerror or error}; check the path") from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise BundleError(
            f"{path}: it is no archive of plain arrays ({error}); write it with numpy.savez,"
            " or give an image to --image"
        ) from error


def write_arrays(file: BinaryIO, arrays: Mapping[str, np.ndarray]) -> None:
    import zipfile

    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():  # numpy.savez cannot write one named `file`
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def destinations(sources: Sequence[Path], output: Path, suffix: str = "") -> list[Path]:
    """Where each source's result goes: `output` itself, or the source's name and `suffix` in that folder."""
    if len(sources) == 1:
        return [output]
    if not output.is_dir():
        raise BundleError(f"{output}: several inputs need a folder for their results; make it first")
    return [output / (each.name + suffix) for each in sources]


def check_apart(results: Sequence[Path], sources: Sequence[Path], bundle: Bundle) -> None:
    """Raises if a result would replace an input, another result, or a file of the bundle."""
    taken = set(map(_identity, sources))
    for path in results:
        if (identity := _identity(path)) in taken and (path.is_file() or not path.exists()):
            raise BundleError(
                f"{path}: it would replace an input or another result; use another folder, or distinct names"
            )
        real, folder = Path(os.path.realpath(path)), bundle.files.folder
        if real.is_relative_to(folder) and real.relative_to(folder).as_posix() in bundle.files.listed:
            raise BundleError(f"{path}: it would replace a file of the bundle; choose another name")
        taken.add(identity)


def _identity(path: Path) -> object:
    """The same through any link, and in any case of the letters where the file system ignores that."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


@contextlib.contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """Fails before the work if it cannot write, and replaces the file only after the work has succeeded."""
    direct = path.exists() and not path.is_file()  # a pipe or a device must not be replaced
    target = path if direct else path.resolve()
    partial = path if direct else target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        if not direct:
            partial.replace(target)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise BundleError(f"{path}: it cannot be written: {error.strerror}; choose another place") from error
    finally:
        if not direct and partial.exists():
            partial.unlink()


def printable(line: str) -> str:
    """A file's name or a label could hold a terminal's escapes."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)


def show(text: str) -> None:
    sys.stdout.buffer.write(text.encode())  # a board's locale is often ASCII
    sys.stdout.buffer.flush()
