"""Finds the pictures in a folder, and opens one with Pillow."""

import contextlib
import io
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import BundleError, require

# Pillow has other readers, and some start a program.
FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP", "AVIF")
_READ = "apng avif bmp gif heic heif hif jfif jpe jpeg jpg mpo pbm pgm pjp pjpeg png pnm ppm tif tiff webp"
# Most are TIFF files whose first picture, the one that Pillow would read, is a thumbnail.
_RAW = "3fr arw cr2 cr3 crw dcr dng erf iiq kdc mef mos mrw nef nrw orf pef raf raw rw2 rwl sr2 srf srw x3f"
_UNREAD = "dcm exr hdr j2k jp2 jxl jxr pcx psd qoi svg tga"  # listed all the same, to be refused by name
_SUFFIXES = {f".{suffix}" for suffix in f"{_READ} {_RAW} {_UNREAD}".split()}
_HEIF = rb"....ftyp(hei[cmsx]|hev[cx]|m[is]f1)"
_PICTURE = rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|....ftypavi[fs]|" + _HEIF
_HIDDEN = (".", "@eaDir", "__MACOSX")  # the last two are a Synology's thumbnails, and a Mac's in a zip file


def files_in(paths: Sequence[Path]) -> list[Path]:
    """A folder stands for the pictures in it, at any depth and in order of name, but for hidden ones."""
    found: list[Path] = []
    for path in paths:
        try:
            inside = sorted(_pictures_in(path, ())) if path.is_dir() else [path]
        except OSError as error:
            raise BundleError(f"{error.filename}: {error.strerror}; let this user read it") from error
        if not inside:
            raise BundleError(f"{path}: it holds no image; these are read: {', '.join(FORMATS)}")
        found += inside
    return found


def open_image(path: str | os.PathLike[str] | bytes) -> Any:
    """Of a file, or of its bytes. Raises as `PIL.Image.open` does, or a `BundleError` that names the cure."""
    library = require("PIL.Image")
    if isinstance(path, bytes):
        return library.open(io.BytesIO(path), formats=FORMATS)
    place = os.fspath(path)
    if Path(place).suffix.lower()[1:] in _RAW.split():
        raise BundleError(f"{place}: it is a camera's raw file; export it as JPEG or PNG")
    try:
        return library.open(path, formats=FORMATS)
    except library.UnidentifiedImageError:
        if not _begins_with(Path(place), _HEIF):
            raise
    try:
        import pillow_heif
    except ImportError as error:
        raise BundleError(
            f"{place}: Pillow alone cannot read HEIC; run: pip install pillow-heif, or convert it to JPEG"
        ) from error
    pillow_heif.register_heif_opener()
    return library.open(path, formats=("HEIF",))


def _pictures_in(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Links to folders are followed, unless they lead back."""
    if (real := folder.resolve()) in above:
        return
    for path in (each for each in folder.iterdir() if not each.name.startswith(_HIDDEN)):
        if path.is_dir():
            yield from _pictures_in(path, (*above, real))
        elif path.suffix.lower() in _SUFFIXES:
            yield from [path] * (path.is_file() or not path.exists())  # a broken link is refused by name
        elif _begins_with(path, _PICTURE):
            yield path


def _begins_with(path: Path, pattern: bytes) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return bool(re.match(pattern, file.read(16), re.DOTALL))
    return False
