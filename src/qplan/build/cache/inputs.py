"""The files that a compile is given, by content."""

import os
from pathlib import Path

from qplan.build.cache import digests
from qplan.build.cache.model_files import ModelFiles, parts_of, scripts_of
from qplan.data.request import Options, Source

_MOST_IMAGE_BYTES, _SIZES_ONLY = 2**30, "names and sizes"
# The bundle is the same whatever these are. Any other option is an input.
_NO_INPUTS = ("lock", "remeasure", "build_cache", "dump_dir", "progress")


class Inputs:
    """Each has its option's name as its role. The main model has `model`, and a PEFT folder's own `base`."""

    def __init__(self, source: Source, options: Options) -> None:
        given = {name: item for name, item in vars(options).items() if name not in _NO_INPUTS}
        sources = {"model": source} | {role: item for role, item in given.items() if isinstance(item, Source)}
        sources |= {
            f"{role}_{part}".removeprefix("model_"): other
            for role, each in sources.items()
            for part, other in parts_of(each).items()
        }
        self._paths = {role: item for role, item in given.items() if isinstance(item, Path)}
        self.settings = {role: item for role, item in given.items() if not isinstance(item, Path | Source)}
        self.settings["examples"] = {
            name: digests.of_bytes(x.tobytes()) for name, x in options.examples.items()
        }
        self.models = {role: ModelFiles.of(each) for role, each in sources.items()}
        self.files = self._hash_files()
        self.scripts = [script for each in sources.values() for script in scripts_of(each)]
        self.runs_code = bool(self.scripts) or any(each.trust for each in sources.values())

    @property
    def model_doubt(self) -> str | None:
        return next(filter(None, (files.doubt for files in self.models.values())), None)

    @property
    def models_have_changed(self) -> bool:
        return any(files.has_changed for files in self.models.values())

    @property
    def files_are_hashed(self) -> bool:
        """Whether each input has a hash. A pipe has none, since it can be read only once."""
        return all(hashes and _SIZES_ONLY not in hashes for hashes in self.files.values())

    @property
    def files_have_changed(self) -> bool:
        return self.files != self._hash_files()

    def _hash_files(self) -> dict[str, dict[str, str]]:
        return {role: _hashes(path) for role, path in self._paths.items()}


def _hashes(path: Path) -> dict[str, str]:
    """The step that reads it reports any fault."""
    try:
        if path.is_file():
            return {path.name: digests.of_file(path)}
        return _hash_images(path) if path.is_dir() else {}
    except OSError:
        return {}


def _hash_images(folder: Path) -> dict[str, str]:
    """Hashes a folder of images. Of a whole data set it takes only the sizes, and no bundle is kept."""
    from qplan.runtime import BundleError
    from qplan.runtime.inputs import image_files

    try:
        sizes = {path: path.stat().st_size for path in image_files.files_in([folder])}
    except BundleError:
        return {}
    names = [os.path.relpath(path, folder) for path in sizes]
    if sum(sizes.values()) > _MOST_IMAGE_BYTES:
        return {_SIZES_ONLY: digests.of_values(names, [*sizes.values()])}
    return {f"{folder.resolve().name}/": digests.of_values(names, digests.each(digests.of_file, sizes))}
