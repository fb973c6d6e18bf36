"""Tells a model file's format from its content, and says what a file is when it is no model."""

import zipfile
import zlib
from pathlib import Path
from typing import Literal

from qplan.data.shards import weight_map
from qplan.errors import QplanError

Format = Literal["pickle", "exported", "torchscript", "safetensors", "shards", "gguf"]

AGAIN = "save or download it again"
_ORIGINAL = "give the PyTorch model that it was made from"
_OTHERS = {  # by offset and magic
    (0, b"version https://git-lfs"): "a Git LFS pointer, not the model; run `git lfs pull`",
    (0, b"/annex/objects/"): "a git-annex pointer, not the model; run `git annex get`",
    **{
        (0, magic): f"a file of llama.cpp from before GGUF; {_ORIGINAL}"
        for magic in (b"tjgg", b"lmgg", b"fmgg")
    },
    (4, b"TFL3"): f"a TensorFlow Lite model; {_ORIGINAL}",
    (4, b"ET1"): f"an ExecuTorch program; {_ORIGINAL}",
    (2, b"\x12\x07pytorch"): f"an ONNX model; {_ORIGINAL}",
    (0, b"\x89HDF"): "an HDF5 file, as Keras saves; qplan takes PyTorch models",
    (0, b"\x93NUMPY"): "a numpy array, not a model; check the path",
    (0, b"\x1f\x8b"): "compressed with gzip; unpack it first",
    (257, b"ustar"): "a tar archive; unpack it first",
    (0, b"<!doctype html"): f"a web page, as a failed download leaves; {AGAIN}",
    (0, b"<!DOCTYPE html"): f"a web page, as a failed download leaves; {AGAIN}",
    (0, b"<html"): f"a web page, as a failed download leaves; {AGAIN}",
}


def recognise(path: Path, place: str) -> Format:
    try:
        with path.open("rb") as file:
            head = file.read(512)
    except OSError as error:
        raise QplanError(f"{place}: it cannot be read: {error.strerror}; check its permissions") from error
    if not head:
        raise QplanError(f"{place}: the file is empty; {AGAIN}")
    if head.startswith(b"GGUF"):
        return "gguf"
    if head[8:10] == b'{"' and head[4:8] == bytes(4):  # ahead of pickle: its length may begin with 0x80
        return "safetensors"
    if head.startswith(b"PK\x03\x04"):
        return _archive(path, place)
    if head.startswith(b"\x80"):
        return "pickle"
    if head.lstrip().startswith(b"{") and weight_map(path):
        return "shards"
    if path.suffix == ".py":
        raise QplanError(f"{place}: name what builds the model too, as in {place}:Net")
    for (offset, magic), what in _OTHERS.items():
        if head.startswith(magic, offset):
            raise QplanError(f"{place}: it is {what}")
    if path.suffix == ".gguf":
        raise QplanError(f"{place}: it does not begin as a GGUF file does; {AGAIN}, and join any parts")
    raise QplanError(
        f"{place}: it was written by neither torch.save nor torch.export.save;"
        " give such a file, or for a Hugging Face model the folder that holds its config.json"
    )


def _archive(path: Path, place: str) -> Format:
    try:
        if not zipfile.is_zipfile(path):
            raise QplanError(f"{place}: it is an archive that was cut short; {AGAIN}")
        with zipfile.ZipFile(path) as archive:
            names = {name.partition("/")[2] for name in archive.namelist()}
            if not names & {"archive_format", "data.pkl"}:
                held = ", ".join(archive.namelist()[:3])[:100]
                raise QplanError(f"{place}: it is a zip archive of other files ({held}); unpack it first")
            # torch reads no checksum, so a flipped bit would become a wrong weight. It can also write none.
            for entry in filter(lambda entry: entry.CRC, archive.infolist()):
                with archive.open(entry) as content:
                    while content.read(1 << 20):
                        pass
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, RuntimeError) as error:
        raise QplanError(f"{place}: the archive is damaged ({error}); {AGAIN}") from error
    return (
        "exported" if "archive_format" in names else "torchscript" if "constants.pkl" in names else "pickle"
    )
