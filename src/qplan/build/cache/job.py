"""One compile as the cache sees it: what it depends on, and the bundle that an equal one has made."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from qplan.build import publish
from qplan.build.autotune import lock
from qplan.build.cache import digests, environment, user_code
from qplan.build.cache.inputs import Inputs
from qplan.build.cache.store import CacheMiss, Store, StoreEntry, default_folder
from qplan.data.plan import Search
from qplan.data.request import Options, Source, short_name
from qplan.data.saved import MANIFEST_FILE, parse_summary
from qplan.data.summary import Summary
from qplan.data.target import Target
from qplan.target import system


class CompileJob:
    """A compile's inputs and their cache keys. It imports no PyTorch, so a cached bundle comes at once."""

    def __init__(
        self, source: Source, target: Target, search: Search, options: Options, scratch: Path = Path()
    ) -> None:
        self.source, self.target, self.search, self.options = source, target, search, options
        self.scratch = scratch  # the folder for large temporary files
        # A dump needs every pass to run.
        self.store = Store(default_folder() if options.build_cache and not options.dump_dir else None)
        self.environment = environment.digest() if self.store.enabled else ""
        self.reused: list[str] = []
        self.inputs = Inputs(source, options)
        self._watch = user_code.CodeWatch(self.inputs.scripts)
        self._model_key = self._identify_models() if self.store.enabled else ""

    def restore(self, output: Path) -> tuple[Summary, lock.Lock] | None:
        """Puts an equal build's bundle in place. Returns its summary, and the measurements behind it."""
        if not self.store.enabled or self.options.remeasure or self.inputs.model_doubt:
            return None
        if not (entry := self.store.get("bundle", self._bundle_key())):
            return None
        measured = lock.Lock.model_validate(entry.record["measured"])
        if not user_code.are_unchanged(entry.record["reads"]) or self._is_contradicted(measured):
            return None
        if entry.record["trials"] != self._other_trials(measured):
            return None
        try:
            summary = parse_summary(entry.record["summary"])
        except ValueError:  # a figure that no reader accepts, such as a limit of 1e300
            return None
        self.options.progress("taking the bundle from the build cache")
        if _renewed(output, entry):
            publish.tidy(output)
        else:
            try:
                with publish.publishing(output) as folder:
                    self.store.copy(entry, folder)
            except CacheMiss:
                return None
        self.reused.append("bundle")
        assumptions = *self.target.notes, *(summary.assumptions or ())
        return dataclasses.replace(summary, assumptions=assumptions), measured

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Encloses every use of the model."""
        wanted = self.store.enabled and self.inputs.runs_code
        return self._watch.watching() if wanted else contextlib.nullcontext()

    @property
    def may_keep(self) -> bool:
        """Whether the code that runs is the code that the keys name."""
        if self.store.enabled and not environment.software_is_as_loaded():
            self.store.note("qplan or a package has changed since this process began, so nothing is kept")
            return False
        return self.store.enabled

    @property
    def _is_as_keyed(self) -> bool:
        """Whether the keys also cover the model, as it was read."""
        return self.may_keep and not self._doubt and not self.inputs.models_have_changed

    def keep(self, folder: Path, summary: Summary, measured: lock.Lock, sha256: Mapping[str, str]) -> None:
        """Caches the verified bundle in `folder`. `sha256` is of the files in its manifest."""
        if summary.predictor.busy:  # a later build on a quiet machine should time its engines
            return
        if self._is_as_keyed and self.inputs.files_are_hashed and not self.inputs.files_have_changed:
            own = tuple(note for note in summary.assumptions or () if note not in self.target.notes)
            record = {
                "summary": dataclasses.replace(summary, assumptions=own).as_dict(),
                "measured": measured.model_dump(),
                "trials": self._other_trials(measured),
                "reads": self._watch.reads,
            }
            files = {name: folder / name for name in (*sha256, MANIFEST_FILE)}
            self.store.put("bundle", self._bundle_key(), record, files, sha256)

    @property
    def notes(self) -> list[str]:
        """Why the cache did less than it might."""
        doubt = self._doubt if self.store.enabled and "bundle" not in self.reused else None
        again = [f"{self.source.short_name}: every build traces it again, as {doubt}"] if doubt else []
        return [*self.store.notes, *again]

    @property
    def _doubt(self) -> str | None:
        return self.inputs.model_doubt or self._watch.doubt

    def _identify_models(self) -> str:
        parts: list[object] = [self.environment, self.search.seed]
        for files in self.inputs.models.values():
            source = files.source
            model_class = source.model_class and Path(source.model_class).name
            adapter = source.adapter and short_name(source.adapter)
            named = dataclasses.replace(
                source, name=source.short_name, model_class=model_class, module=None, adapter=adapter
            )
            parts += [named, files.sha256, files.revision]
        if self.inputs.runs_code:  # it may read by a relative path, and import from any of these
            homes = [str(script.parent) for script in self.inputs.scripts]
            parts += [str(Path.cwd()), homes, [entry for entry in sys.path if entry not in homes]]
        return digests.of_values(parts)

    def _bundle_key(self) -> str:
        target, inputs = self.target, self.inputs
        # Which keys the file states matters, and where does not.
        placeless = dataclasses.replace(target, source="", notes=(), places=dict.fromkeys(target.places, ""))
        cpus = system.usable_cpus() if any(device.engines for device in target.devices.values()) else None
        return digests.of_values(self._model_key, placeless, self.search, inputs.settings, inputs.files, cpus)

    def _other_trials(self, measured: lock.Lock) -> str | None:
        """Hashes the lock file's trials, for a build that timed nothing and would follow a later one."""
        if measured.entries or not any(device.engines for device in self.target.devices.values()):
            return None
        return digests.of_bytes(lock.render(lock.Lock(entries=lock.read(self.options.lock).entries)))

    def _is_contradicted(self, measured: lock.Lock) -> bool:
        """Whether the lock file has other figures for the same trial. Those that it lacks, it will get."""
        known = lock.read(self.options.lock if measured.entries else None).entries
        return any(old.key == new.key and old != new for old in known for new in measured.entries)


def _renewed(output: Path, entry: StoreEntry) -> bool:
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
