"""Adds `native/` to a bundle: a C library and a small program that run it with no Python.

The C, in `templates/native/`, is the same for every model. A model's part is two small files of data.
"""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from qplan.build.emit.stage import Emitted
from qplan.build.native import binaries, description, token_texts, verify
from qplan.build.verify.runner import Runner
from qplan.data.saved import DRAFT_FOLDER
from qplan.runtime.errors import BundleError
from qplan.runtime.format.manifest import File, Manifest, StageEntry
from qplan.runtime.format.phases import DECODE, ENCODE, PREFILL, VISION
from qplan.runtime.generation.settings import GenerationSettings
from qplan.runtime.inputs.tokenizer import Tokenizer

NATIVE_FOLDER = "native"
_DESCRIPTION, _TEXTS = f"{NATIVE_FOLDER}/model.bin", f"{NATIVE_FOLDER}/tokens.bin"


def suits(contents: Manifest, folder: Path) -> bool:
    """Whether `add` will give this bundle one."""
    return _is_expected(contents, folder) and not any(_obstacles(contents, folder))


def add(
    contents: Manifest,
    stages: Sequence[Emitted],
    runner: Runner,
    folder: Path,
    listed: Callable[[Path], File],
    place: str,
) -> tuple[str, ...]:
    """Writes and verifies it, if every stage is a library that C can call. Returns notes for the user.

    The bundle must have been verified against PyTorch.
    """
    if not _is_expected(contents, folder):
        return ()
    if obstacle := next(_obstacles(contents, folder), None):
        return (f"the bundle has no {NATIVE_FOLDER}/, since {obstacle}; run it with run.py",)
    (home := folder / NATIVE_FOLDER).mkdir()
    shutil.copyfile(binaries.SOURCES / binaries.HEADER, home / binaries.HEADER)
    binaries.write_binaries(_libraries(contents.stages[0])[0]["machine"], home)
    has_text = write_data(contents, folder, listed)
    with runner.running(contents, stages) as python:
        verify.verify(contents, python, folder, has_text, place)
    if contents.decoder and contents.decoder.tokenizer and not has_text:
        return (f"{NATIVE_FOLDER}/ gives ids and no text, since a token's text depends on its neighbours",)
    return ()


def write_data(contents: Manifest, folder: Path, listed: Callable[[Path], File] = File.of) -> bool:
    """Writes the model's own part. Returns whether its tokens have text."""
    decoder, table = contents.decoder, None
    if decoder and decoder.tokenizer:
        table = token_texts.table_of(Tokenizer(folder, decoder), decoder.vocabulary)
    if table:
        (folder / _TEXTS).write_bytes(table)
    described = description.describe(contents, _TEXTS if table else None, lambda name: listed(folder / name))
    (folder / _DESCRIPTION).write_bytes(described)
    return bool(table)


def _is_expected(contents: Manifest, folder: Path) -> bool:
    """A draft's bundle is only a part of another."""
    return folder.name != DRAFT_FOLDER and all(map(_libraries, contents.stages))


def _libraries(stage: StageEntry) -> list[dict[str, str]]:
    """Those of its own, or of its graphs, that have the C interface of `templates/executor/stage.h`."""
    parts = [stage.options, *(graph["options"] for graph in stage.options.get("graphs", {}).values())]
    libraries = [library for options in parts for library in options.get("libraries", ())]
    return libraries if all("abi" in library for library in libraries) else []


def _obstacles(contents: Manifest, folder: Path) -> Iterator[str]:
    """What the Python runner does for this bundle, and the C does not."""
    stages, phases = contents.stages, contents.phases
    if contents.deployment and contents.deployment.hosts:
        yield "it has stages on other hosts"
    if any(stage.members for stage in stages):
        yield "the C library does not run a tensor-parallel group"
    if ENCODE in phases:
        yield "the C library does not run an encoder-decoder"
    if VISION in phases:
        yield "the C library reads no images"
    if any("graphs" in stage.options for stage in stages):
        yield "the Python runner feeds its stages, for their static shapes or their bias by distance"
    if phases.get(PREFILL) != phases.get(DECODE):
        yield "its cache is handed from one device to another"
    if len({_libraries(stage)[0]["machine"] for stage in stages}) > 1:
        yield "its stages are for different architectures"
    for tensor in (tensor for stage in stages for tensor in stage.outputs):
        if tensor.dtype not in description.DTYPES:
            yield f"the C library has no {tensor.dtype}, which {tensor.name} holds"
    if os.statvfs(folder).f_flag & os.ST_NOEXEC:
        yield "no program may run where it is written, so none could be verified"
    if contents.decoder:
        try:
            GenerationSettings.of(contents.decoder)
        except BundleError as error:
            yield str(error).partition(";")[0]
