"""One compile as the cache sees it: what it depends on, and the bundle that an equal one has made."""

import contextlib
import dataclasses
import importlib.metadata
import os
import platform
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qplan import __version__
from qplan.auto import lock
from qplan.bundle import publish
from qplan.cache import digests, environment, user_code
from qplan.cache.model_files import ModelFiles, scripts_of
from qplan.cache.store import Entry, Miss, Store, default_folder
from qplan.data.plan import Search
from qplan.data.request import Options, Source
from qplan.data.saved import MANIFEST_FILE
from qplan.data.target import Target
from qplan.target import system

_LIBRARIES = ("torch", "transformers", "tokenizers", "numpy", "onnx", "onnx-ir", "onnxscript", "jinja2")
_MOST_IMAGE_BYTES, _SIZES_ONLY = 2**30, "names and sizes"
# The bundle is the same whatever these are. Any other option is part of its key.
_NO_INPUTS = ("lock", "remeasure", "build_cache", "dump_dir", "progress")


class Job:
    """It imports no PyTorch, so a build that has nothing to do ends at once."""

    def __init__(self, source: Source, target: Target, search: Search, options: Options) -> None:
        self.options, self._target, self._search = options, target, search
        # A dump needs every pass to run.
        self.store = Store(default_folder() if options.build_cache and not options.dump_dir else None)
        self.environment = environment.digest() if self.store.enabled else ""
        self.reused: list[str] = []
        given = {f.name: getattr(options, f.name) for f in dataclasses.fields(options)}
        self._given = {name: item for name, item in given.items() if name not in _NO_INPUTS}
        sources = {"model": source} | {k: item for k, item in self._given.items() if isinstance(item, Source)}
        self._models = {role: ModelFiles.of(each) for role, each in sources.items()}
        self._files = self._hash_files()
        self._scripts = [script for each in sources.values() for script in scripts_of(each)]
        self._runs_code = bool(self._scripts) or any(each.trust for each in sources.values())
        self._watch = user_code.Watch(self._scripts)
        self._model_key = self._identify_models() if self.store.enabled else ""

    def restore(self, output: Path) -> dict[str, Any] | None:
        """Puts an equal build's bundle in place, and returns its summary."""
        if not self.store.enabled or self.options.remeasure or any(m.doubt for m in self._models.values()):
            return None
        if not (entry := self.store.get("bundle", self._bundle_key())):
            return None
        measured = lock.Lock.model_validate(entry.record["measured"])
        if not user_code.are_unchanged(entry.record["reads"]) or self._is_contradicted(measured):
            return None
        if entry.record["trials"] != self._other_trials(measured):
            return None
        self.options.progress("taking the bundle from the build cache")
        if _renewed(output, entry):
            publish.tidy(output)
        else:
            try:
                with publish.publishing(output) as folder:
                    self.store.copy(entry, folder)
            except Miss:
                return None
        self.reused.append("bundle")
        summary = entry.record["summary"]
        return self.finish(
            {**summary, "assumptions": [*self._target.notes, *summary["assumptions"]]}, measured
        )

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Encloses every use of the model."""
        return self._watch.watching() if self.store.enabled and self._runs_code else contextlib.nullcontext()

    def trace_key(self, place: str, *shapes: object) -> str | None:
        """None where only tracing can tell what the model computes."""
        if not self.store.enabled or self._doubt:
            return None
        role = [role for role, files in self._models.items() if files.source.name == place]
        return digests.of_values(self._model_key, role, shapes)

    @property
    def reads(self) -> user_code.Reads:
        return self._watch.reads

    @property
    def may_keep(self) -> bool:
        """Whether the code that runs is the code that the keys name."""
        if self.store.enabled and not environment.software_is_as_loaded():
            self.store.note("qplan or a package has changed since this process began, so nothing is kept")
            return False
        return self.store.enabled

    @property
    def is_as_keyed(self) -> bool:
        """Whether the keys also cover the model, as it was read."""
        changed = any(files.has_changed for files in self._models.values())
        return self.may_keep and not self._doubt and not changed

    def keep(
        self, folder: Path, summary: Mapping[str, Any], measured: lock.Lock, sha256: Mapping[str, str]
    ) -> None:
        """`folder` holds a verified bundle, and `sha256` is of the files in its manifest."""
        hashed = not any(_SIZES_ONLY in files for files in self._files.values())
        if self.is_as_keyed and hashed and self._files == self._hash_files():
            own = [note for note in summary["assumptions"] if note not in self._target.notes]
            record = {
                "summary": {**summary, "assumptions": own},
                "measured": measured.model_dump(),
                "trials": self._other_trials(measured),
                "reads": self.reads,
            }
            files = {name: folder / name for name in (*sha256, MANIFEST_FILE)}
            self.store.put("bundle", self._bundle_key(), record, files, sha256)

    def finish(self, summary: Mapping[str, Any], measured: lock.Lock) -> dict[str, Any]:
        """Once the bundle is in place: writes the lock file, and adds what was reused to the summary."""
        notes = [*summary["assumptions"], *self.store.notes]
        if self.store.enabled and "bundle" not in self.reused and (doubt := self._doubt):
            notes.append(f"{summary['model']}: every build traces it again, as {doubt}")
        return {
            **summary,
            "assumptions": [*notes, *lock.keep(self.options.lock, measured)],
            "reused": self.reused,
        }

    def provenance(self, measured: lock.Lock) -> dict[str, Any]:
        """The manifest's `build`. It is the same with the cache and without."""
        inputs = {
            role: {"revision": files.revision} if files.revision else files.sha256
            for role, files in self._models.items()
        }
        inputs |= {"target": {"file": self._target.sha256} if self._target.sha256 else {}, **self._files}
        inputs["lock"] = {} if measured == lock.Lock() else {"used": digests.of_bytes(lock.render(measured))}
        tools = {"qplan": __version__, "python": platform.python_version()}
        return {
            "inputs": {role: hashes for role, hashes in inputs.items() if hashes},
            "search": dataclasses.asdict(self._search),
            "tools": tools | {name: importlib.metadata.version(name) for name in _LIBRARIES},
        }

    @property
    def _doubt(self) -> str | None:
        return next(filter(None, (files.doubt for files in self._models.values())), None) or self._watch.doubt

    def _hash_files(self) -> dict[str, dict[str, str]]:
        """Those that the options name. The step that reads one reports any fault."""
        found: dict[str, dict[str, str]] = {}
        for role, path in self._given.items():
            with contextlib.suppress(OSError):
                if isinstance(path, Path) and path.is_file():
                    found[role] = {path.name: digests.of_file(path)}
                elif isinstance(path, Path) and path.is_dir():
                    found[role] = _hash_images(path)
        return found

    def _identify_models(self) -> str:
        parts: list[object] = [self.environment, self._search.seed]
        for files in self._models.values():
            source = files.source
            model_class = source.model_class and Path(source.model_class).name
            named = dataclasses.replace(source, name=source.short_name, model_class=model_class, module=None)
            parts += [named, files.sha256, files.revision]
        if self._runs_code:  # it may read by a relative path, and import from any of these
            homes = [str(script.parent) for script in self._scripts]
            parts += [str(Path.cwd()), homes, [entry for entry in sys.path if entry not in homes]]
        return digests.of_values(parts)

    def _bundle_key(self) -> str:
        target = self._target
        plain = {name: item for name, item in self._given.items() if not isinstance(item, Path | Source)}
        # Which keys the file states matters, and where does not.
        placeless = dataclasses.replace(target, source="", notes=(), places=dict.fromkeys(target.places, ""))
        cpus = system.usable_cpus() if any(device.engines for device in target.devices.values()) else None
        return digests.of_values(self._model_key, placeless, self._search, plain, self._files, cpus)

    def _other_trials(self, measured: lock.Lock) -> str | None:
        """A build that left its `auto` devices idle and untimed would follow any trial that came later."""
        if measured.entries or not any(device.engines for device in self._target.devices.values()):
            return None
        return digests.of_bytes(lock.render(lock.Lock(entries=lock.read(self.options.lock).entries)))

    def _is_contradicted(self, measured: lock.Lock) -> bool:
        """Whether the lock file has other figures for the same trial. Those that it lacks, it will get."""
        known = lock.read(self.options.lock if measured.entries else None).entries
        return any(old.key == new.key and old != new for old in known for new in measured.entries)


def _renewed(output: Path, entry: Entry) -> bool:
    """If `output` is that bundle already, marks it as new for Make, and spares the copy."""
    try:
        if digests.of_file(output / MANIFEST_FILE) != entry.files[MANIFEST_FILE].sha256:
            return False
        found = digests.each(lambda name: digests.of_file(output / name), entry.files)
        if found != [blob.sha256 for blob in entry.files.values()]:
            return False
        for name in (".", *entry.files):
            if "/" not in name:
                os.utime(output / name)
    except OSError:
        return False
    return True


def _hash_images(folder: Path) -> dict[str, str]:
    """A whole data set would take long to read, so its bundle is not kept. Its quantised weights are."""
    from qplan.runtime import BundleError, images

    try:
        sizes = {path: path.stat().st_size for path in images.files_in([folder])}
    except BundleError:
        return {}
    names = [os.path.relpath(path, folder) for path in sizes]
    if sum(sizes.values()) > _MOST_IMAGE_BYTES:
        return {_SIZES_ONLY: digests.of_values(names, [*sizes.values()])}
    return {f"{folder.resolve().name}/": digests.of_values(names, digests.each(digests.of_file, sizes))}
