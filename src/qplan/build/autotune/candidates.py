"""What is known of one `auto` device's engines: which can be used, how fast they are, and which failed."""

import importlib
import platform
import re
from dataclasses import dataclass, field, replace
from typing import Self

from qplan import __version__
from qplan.backends import emitter_for
from qplan.build.autotune.lock import Key, LockEntry, Measured
from qplan.build.autotune.rule import EngineChoice, ranked
from qplan.data.summary import EngineTrial, Trial
from qplan.data.target import Backend, Device, Workload
from qplan.errors import QplanError, first_line
from qplan.passes.effective_precision import effective_precisions
from qplan.passes.program import Program
from qplan.target import system

_FOLDERS = re.compile(r"(?<![\w.])(?:/[^\s/'\"]+)+/")


@dataclass
class EngineCandidates:
    device: Device
    key: Key
    unusable: dict[str, str]  # why, by engine
    layers_tried: int = 0
    measured: dict[Backend, Measured] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)  # why, by the name of a Choice
    failed_earlier: frozenset[str] = frozenset()  # those that the lock file gave
    generates: bool = False  # the model is a decoder with no encoder
    disturbed: bool = False  # other processes voided its trial

    @classmethod
    def open(cls, device: Device, graph: str, workload: Workload, program: Program) -> Self:
        versions, unusable, decoder = {}, {}, program.autoregressive
        for backend in device.engines:
            try:
                versions[backend] = _version(device.through(backend), workload, program)
            except QplanError as error:
                unusable[str(backend)] = str(error).removeprefix(f"{device.place}: ")
        key = Key(
            graph=graph,
            weights=workload.weights,
            cache=workload.cache if decoder else None,
            activations=workload.activations,
            prompt_tokens=workload.prompt_tokens if decoder else None,
            new_tokens=workload.new_tokens if decoder else None,
            max_context=workload.max_context if decoder else None,
            processor=system.cpu_name(),
            arch=device.arch or platform.machine(),
            threads=device.threads or system.usable_cpus(),
            engines=versions,
            qplan=__version__,
        )
        return cls(device, key, unusable, generates=decoder and not program.encoder_input)

    @property
    def entry(self) -> LockEntry:
        return LockEntry(
            key=self.key, layers_tried=self.layers_tried, measured=self.measured, failed=self.failed
        )

    def recall(self, entry: LockEntry) -> None:
        self.layers_tried, self.measured, self.failed = entry.layers_tried, entry.measured, dict(entry.failed)

    def fail(self, name: str, reason: str) -> None:
        """Keeps the cause, without its cure or any folder: it goes into the lock file and the bundle."""
        cause = reason.partition(";")[0].partition(", so no bundle")[0]
        self.failed[name] = _FOLDERS.sub("", cause)

    def is_like(self, other: "EngineCandidates") -> bool:
        """Whether what is learned of one holds for the other. They then share an entry in the lock file."""
        return (self.key, self.device.timed) == (other.key, other.device.timed)

    @property
    def by_rule(self) -> list[Backend]:
        """The usable engines. The best for decoders come first for one, and last for any other model."""
        specs = self.device.engines
        usable = sorted(self.key.engines, key=lambda name: specs[name].best_for_decoders != self.generates)
        return usable or [self.device.backend]  # whose check then gives the error

    def choices(self) -> list[EngineChoice]:
        """Best first. With no figures, a fixed rule ranks them."""
        if not self.measured:
            return [EngineChoice(backend) for backend in self.by_rule if backend not in self.failed]
        timings = {name: figures.timing for name, figures in self.measured.items() if name not in self.failed}
        return [choice for choice in ranked(timings, self._decoded_tokens) if choice.name not in self.failed]

    def faster_but_failed(self) -> EngineChoice | None:
        """What would have ranked first, had nothing failed."""
        timings = {name: figures.timing for name, figures in self.measured.items()}
        best = ranked(timings, self._decoded_tokens)[0]
        return None if best in self.choices() else best

    def device_for(self, choice: EngineChoice) -> Device:
        prefill = self.device.through(choice.prefill) if choice.prefill else None
        return replace(self.device.through(choice.backend), prefill=prefill, handover_s=choice.handover_s)

    def report(self) -> Trial:
        engines = {
            str(backend): EngineTrial(
                **vars(figures.timing), request_s=figures.timing.request_s(self._decoded_tokens)
            )
            for backend, figures in self.measured.items()
        }
        return Trial(layers_tried=self.layers_tried, engines=engines)

    @property
    def _decoded_tokens(self) -> int:
        return max(0, (self.key.new_tokens or 0) - 1)  # prefill gives the first


def _version(device: Device, workload: Workload, program: Program) -> str:
    """Raises if this machine cannot build for the engine, or the engine cannot hold the workload."""
    effective_precisions(program, device, workload)
    try:
        emitter_for(device).check(device)
    except (ImportError, OSError) as error:  # installed, but its libraries do not load
        raise QplanError(f"it cannot be imported ({first_line(error)}); reinstall it") from error
    return str(importlib.import_module(device.backend_spec.modules[0]).__version__)
