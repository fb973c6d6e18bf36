"""The files that a model is loaded from, found and hashed without loading it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from qplan.build.cache import digests
from qplan.data.model_folder import ADAPTER_CONFIG, base_of, has_checkpoint, module_folders
from qplan.data.request import Source, expanded
from qplan.data.shards import weight_map
from qplan.passes.quiet import quiet

# What transformers may read of a folder, which often holds logs and an optimiser's state too.
_IN_A_FOLDER = (
    *("*.json", "*.safetensors", "*_model*.bin", "*.py", "*.jinja", "additional_chat_templates/*"),
    *("*.model", "*.spm", "*.tiktoken", "*.codes", "vocab*", "merges*", "tokenizer*"),
)
_CONFIGS = ("config.json", ADAPTER_CONFIG)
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
        """Hashes a model's files. A missing or wrong one is left to the loader, which has better words."""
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
        elif source.trust and (revision or "config.json" in sha256):
            doubt = "with --trust, it may fetch code"
        return cls(source, sha256, revision, doubt, stamps)

    @property
    def has_changed(self) -> bool:
        if self.revision:
            from huggingface_hub import try_to_load_from_cache

            files = (try_to_load_from_cache(self.source.name, name) for name in _CONFIGS)
            return self.revision not in {Path(str(file)).parent.name for file in files}
        return _stamps(self.source) != self._stamps


def parts_of(source: Source) -> dict[str, Source]:
    """The other models whose files go into this one: its adapter, and the base of a PEFT folder."""
    names = {"adapter": source.adapter and _folder(source.adapter), "base": _base(source)}
    return {part: Source(name, trust=source.trust) for part, name in names.items() if name}


def _folder(name: str) -> str:
    return str(path.parent) if (path := expanded(name)).is_file() else name


def _base(source: Source) -> str | None:
    if source.on_hub:
        file = _download(source.name, ADAPTER_CONFIG)
        return base_of(file.parent) if file else None
    if source.module is not None or source.model_class:
        return None
    path = expanded(source.name)
    folder = path.parent if path.name == "config.json" else path
    return None if has_checkpoint(folder) else base_of(folder)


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
            for folder in (path, *module_folders(path)):
                yield from (file for file in folder.glob(pattern) if not file.name.startswith("."))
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
    return next((file.parent.name for name in _CONFIGS if (file := _download(source.name, name))), None)


def _download(repository: str, name: str) -> Path | None:
    """Asks the hub as the loader does, and likewise takes the downloaded copy when offline."""
    from huggingface_hub import hf_hub_download

    try:
        with quiet():
            return Path(hf_hub_download(repository, name))
    except Exception:
        return None
