"""Loads a bundle's stages into an executor, and lends its cache slots to one scheduler at a time."""

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .check import check_once
from .engines import Engine, open_engine
from .engines.deferred import DeferredEngine
from .errors import require
from .executor.base import Executor
from .executor.pipeline import Pipeline
from .format.manifest import Manifest, StageEntry, read_manifest
from .format.phases import VISION
from .format.token_inputs import HIDDEN
from .generation.budget import CacheBudget, slots_within
from .generation.scheduler import Scheduler
from .generation.speculation.draft import DraftModel
from .generation.speculation.head import MtpDraft
from .generation.speculation.pacing import PassCosts
from .integrity.files import Files
from .integrity.watch import WeightsWatch
from .links import Links
from .tasks.base import TaskRunner

if TYPE_CHECKING:
    from .hosts.launcher import Launcher

MOST_SLOTS = 16  # unless the plan or the caller asks for more


class Loader:
    """Owns the executor, and reloads it if more slots are needed. `Bundle` describes the options."""

    def __init__(
        self, task: TaskRunner, watch: WeightsWatch, links: Links, slots: int | None, within_plan: bool
    ) -> None:
        self._task, self._watch, self._links = task, watch, links
        self._manifest, self._files = task.manifest, task.files
        self._overlap = self._manifest.overlap * links.replicas
        self._slots, self._grows, self._within_plan = slots or 1, slots is None, within_plan or slots is None
        if within_plan:
            self._slots = min(self._slots, slots_within(self._manifest, self._overlap, self._slots))
        self._launcher: Launcher | None = None
        self._budget: CacheBudget | None = None  # None while each slot may hold a full context
        self._costs = PassCosts()
        self._scheduler: Scheduler | None = None
        self.devices: list[str] = []  # that have run the current scheduler's steps

    @functools.cached_property
    def executor(self) -> Executor:
        """Loaded on first use, so that a bad request is refused at once."""
        with contextlib.ExitStack() as unwinding:
            with self._files.reading():
                self._watch.start()
                executor = _open(
                    self._files.folder, self._manifest, self._slots, self._launched(), self._deferred()
                )
                unwinding.callback(executor.close)
                check_once(self._task, executor)
            unwinding.pop_all()
        shared = self._within_plan and self._slots > self._overlap
        self._budget = CacheBudget(self._manifest, self._overlap) if shared else None
        return executor

    def take_over(self) -> Executor:
        """The executor, for a caller that steps its slots itself. The current scheduler ends."""
        self._end_scheduler()
        return self.executor

    def scheduler(self, size: int, draft: bool, reuse: bool) -> Scheduler:
        """A new one, for about `size` sequences at once. The current one ends."""
        self._end_scheduler()
        # An engine's slots are fixed when it loads. Unused ones take no memory, so it reloads only once.
        # If the folder no longer holds this bundle, sequences take turns in the slots that there are.
        if self._grows and min(size, self._most_slots) > self._slots and self._files.is_intact():
            self._slots = self._most_slots
            self._unload()
        self.devices = self.executor.track_devices()
        parts = (self.executor, self._costs, self.draft if draft else None)
        options: dict[str, Any] = {"reuse": reuse, "budget": self._budget, "watch": self._watch}
        if size > 1 and self._overlap > 1 and len(self.executor.devices) * self._links.replicas > 1:
            from .generation.overlap import PipelinedScheduler

            self._scheduler = PipelinedScheduler(*parts, microbatches=self._manifest.groups, **options)
        else:
            self._scheduler = Scheduler(*parts, **options)
        return self._scheduler

    def close(self) -> None:
        self._end_scheduler()
        self._unload()
        if self._launcher:
            self._launcher.close()
        self._launcher = None

    @functools.cached_property
    def draft(self) -> DraftModel | None:
        if not (decoder := self._manifest.decoder) or decoder.draft is None:
            return None
        with self._files.reading():  # its files are among this bundle's, and it cannot change a token
            manifest = read_manifest(folder := self._files.folder / decoder.draft)
            assert manifest.decoder
            is_head = any(x.name == f"in.{HIDDEN}" for stage in manifest.stages for x in stage.inputs)
            return (MtpDraft if is_head else DraftModel)(
                _open(folder, manifest, 1, Links()), manifest.decoder
            )

    @functools.cached_property
    def _most_slots(self) -> int:
        return slots_within(self._manifest, self._overlap, MOST_SLOTS)

    def _launched(self) -> Links:
        """The links to the workers, once Ray has started those that it is to."""
        if self._links.ray and self._manifest.deployment and not self._launcher:
            require("zmq")
            from .hosts.launcher import Launcher

            self._launcher = Launcher(self._files.folder, self._manifest.deployment, self._links)
        return self._launcher.links if self._launcher else self._links

    def _deferred(self) -> dict[str, Engine]:
        """The stages of a vision tower, which load with the first image."""
        tower = self._manifest.phases.get(VISION, ())
        stages = (stage for stage in self._manifest.stages if stage.name in tower)
        return {x.name: DeferredEngine(x, functools.partial(_load_later, self._files, x)) for x in stages}

    def _unload(self) -> None:
        if loaded := vars(self).pop("executor", None):
            loaded.close()

    def _end_scheduler(self) -> None:
        if self._scheduler is not None:
            self._scheduler.close()
        self._scheduler = None


def _load_later(files: Files, stage: StageEntry) -> Engine:
    with files.reading():
        return open_engine(stage, files.folder, 1, 0)


def _open(
    folder: Path, manifest: Manifest, slots: int, links: Links, engines: Mapping[str, Engine] | None = None
) -> Executor:
    if manifest.deployment is None:
        return Pipeline(folder, manifest, slots, engines)
    from .supervision.start import supervised

    return supervised(folder, manifest, slots, links)
