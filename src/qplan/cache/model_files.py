"""The files that a model is loaded from, found and hashed without loading it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from qplan.cache import digests
from qplan.data.request import Source, expanded
from qplan.data.shards import weight_map
from qplan.passes.quiet import quiet

# What transformers may read of a folder, which often holds logs and an optimiser's state too.
_IN_A_FOLDER = (
    *("*.json", "*.safetensors", "pytorch_model*.bin", "*.py", "*.jinja", "additional_chat_templates/*"),
    *("*.model", "*.spm", "*.tiktoken", "*.codes", "vocab*", "merges*", "tokenizer*"),
)
_CHECKPOINTS = ("*.pt", "*.pth", "*.bin", "*.ckpt")


@dataclass(frozen=True)
class ModelFiles:
    source: Source
    sha256: dict[str, str]  # by a name with no folder of this machine in it
    revision: str | None  # the commit, of a model on the hub
    doubt: str | None  # why these may not be all that the model depends on
    _stamps: object

    @classmethod
    def of(cls, source: Source) -> Self:
        """It raises nothing: the loader has better words for a file that is missing or wrong."""
        stamps, revision = _stamps(source), _revision(source) if source.on_hub else None
        try:
            paths = _paths(source)
            sha256 = dict(zip(paths, digests.each(digests.of_file, paths.values()), strict=True))
        except OSError:
            sha256 = {}
        doubt = None
        if source.module is not None:
            doubt = "it is a module in memory"
        elif not (sha256 or revision):
            doubt = "its files cannot be read"
        elif "adapter_config.json" in sha256:
            doubt = "it is an adapter for another model"
        elif source.trust and (revision or "config.json" in sha256):
            doubt = "with --trust, it may fetch code"
        return cls(source, sha256, revision, doubt, stamps)

    @property
    def has_changed(self) -> bool:
        if self.revision:
            from huggingface_hub import try_to_load_from_cache

            return (
                Path(str(try_to_load_from_cache(self.source.name, "config.json"))).parent.name
                != self.revision
            )
        return _stamps(self.source) != self._stamps


def scripts_of(source: Source) -> list[Path]:
    """The Python files that the user names."""
    references = () if source.module is not None else filter(None, (source.name, source.model_class))
    files = (text.rpartition(":")[0] for text in references)
    return [expanded(file).resolve() for file in files if file.endswith(".py")]


def _paths(source: Source) -> dict[str, Path]:
    if source.module is not None:
        return {}
    path = expanded(source.name)
    if path.name == "config.json" and path.is_file():
        path = path.parent
    folder = path if path.is_dir() else path.parent
    found = {os.path.relpath(file, folder): file for file in _data_files(path, bool(source.model_class))}
    found |= {file.name: file for file in scripts_of(source)}
    return {name: file for name, file in sorted(found.items()) if file.is_file()}


def _data_files(path: Path, checkpoints: bool) -> Iterator[Path]:
    if path.is_dir():
        for pattern in (*_IN_A_FOLDER, *(_CHECKPOINTS if checkpoints else ())):
            yield from (file for file in path.glob(pattern) if not file.name.startswith("."))
    elif path.is_file():
        yield path
        yield from (path.parent / name for name in weight_map(path).values())
    else:
        return
    for index in (path if path.is_dir() else path.parent).glob("*.index.json"):
        shards = {index.parent / name for name in weight_map(index).values()}
        if path.is_dir() or path in shards:
            yield from (index, *shards)


def _stamps(source: Source) -> object:
    try:
        found = {name: path.stat() for name, path in _paths(source).items()}
    except OSError:
        return None
    return {name: (each.st_ino, each.st_size, each.st_ctime_ns) for name, each in found.items()}


def _revision(source: Source) -> str | None:
    """Asks the hub as the loader does, and likewise takes the downloaded copy when offline."""
    from huggingface_hub import hf_hub_download

    try:
        with quiet():
            return Path(hf_hub_download(source.name, "config.json")).parent.name
    except Exception:
        return None
