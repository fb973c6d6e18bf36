"""The files that `run.py` reads and writes."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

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
    paths, taken = [output / (each.name + suffix) for each in sources], {each.resolve() for each in sources}
    for path in paths:
        if path.resolve() in taken:
            raise BundleError(
                f"{path}: it would replace an input or another result; use another folder, and distinct names"
            )
        taken.add(path.resolve())
    return paths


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


def show(text: str) -> None:
    sys.stdout.buffer.write(text.encode())  # a board's locale is often ASCII
    sys.stdout.buffer.flush()
