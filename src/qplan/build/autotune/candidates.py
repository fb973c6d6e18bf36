"""What is known of one `auto` device's engines: which can be used, how fast they are, and which failed."""

import importlib
import platform
import re
from collections import Counter
from collections.abc import Iterable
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
from qplan.passes.exact_weights import exact_formats
from qplan.passes.file_weights import fate_of, is_quantised_file
from qplan.passes.program import Program
from qplan.passes.quantise.matrices import find_matrices
from qplan.target import system

_FOLDERS = re.compile(r"(?<![\w.])(?:/[^\s/'\"]+)+/")


@dataclass
class EngineCandidates:
    device: Device
    key: Key
    unusable: dict[str, str]  # why, by engine
    layers_tried: int = 0
    measured: dict[Backend, Measured] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)  # why, by the name of an EngineChoice
    failed_earlier: frozenset[str] = frozenset()  # those that the lock file gave
    generates: bool = False  # the model is a decoder with no encoder
    rotating: frozenset[Backend] = frozenset()  # those that are timed on rotated weights
    disturbed: bool = False  # other processes voided its trial

    @classmethod
    def open(cls, device: Device, graph: str, workload: Workload, program: Program) -> Self:
        versions, unusable, decoder = {}, {}, program.autoregressive
        for backend in device.engines:
            try:
                versions[backend] = _version(device.through(backend), workload, program)
            except QplanError as error:
                unusable[str(backend)] = str(error).removeprefix(f"{device.place}: ")
        effective = {name: effective_precisions(program, device.through(name), workload) for name in versions}
        if any(each.exact for each in effective.values()):  # the same graph then reads fewer bytes
            graph += "".join(
                f" {n} {name}" for name, n in sorted(Counter(exact_formats(program).values()).items())
            )
        if is_quantised_file(program):  # a matrix's format then depends on the file's
            forms = Counter(fate_of(weight, workload) for weight in find_matrices(program))
            graph += "".join(f" {n} {name}" for name, n in sorted(forms.items()))
        key = Key(
            graph=graph,
            weights=workload.weights,
            bits=workload.bits,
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
        return cls(
            device,
            key,
            unusable,
            generates=decoder and not (program.encoder_input or program.tower),
            rotating=frozenset(name for name, each in effective.items() if each.rotates),
        )

    def unrotated(self, workload: Workload, program: Program) -> Self:
        """Its engines that prefer rotated weights, to be timed on the plain ones of a shared layer."""
        specs = {name: self.device.engines[name] for name in sorted(self.rotating)}
        plain = {name: replace(x, on_cpu=replace(x.on_cpu, rotates=False)) for name, x in specs.items()}
        return self.open(
            replace(self.device, engines=plain), f"{self.key.graph} unrotated", workload, program
        )

    @property
    def entry(self) -> LockEntry:
        return LockEntry(
            key=self.key, layers_tried=self.layers_tried, measured=self.measured, failed=self.failed
        )

    def recall(self, entry: LockEntry) -> None:
        self.layers_tried, self.measured, self.failed = entry.layers_tried, entry.measured, dict(entry.failed)

    def fail(self, name: str, reason: str) -> None:
        """Marks a choice as failed. The cause goes into the lock file, so without its cure or any folder."""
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
        working = self._ranked(self.measured.keys() - self.failed.keys())
        return [choice for choice in working if choice.name not in self.failed]

    def faster_but_failed(self) -> EngineChoice | None:
        """What would have ranked first, had nothing failed."""
        best = self._ranked(self.measured)[0]
        return None if best in self.choices() else best

    def device_for(self, choice: EngineChoice) -> Device:
        prefill = self.device.through(choice.prefill) if choice.prefill else None
        return replace(self.device.through(choice.backend), prefill=prefill, handover_s=choice.handover_s)

    @property
    def trial(self) -> Trial:
        engines = {
            str(backend): EngineTrial(
                **vars(figures.timing), request_s=figures.timing.request_s(self._decoded_tokens)
            )
            for backend, figures in self.measured.items()
        }
        return Trial(layers_tried=self.layers_tried, engines=engines)

    def _ranked(self, engines: Iterable[Backend]) -> list[EngineChoice]:
        """These engines and their worthwhile pairs, fastest first.

        A pair shares one set of weights, so both its engines must have been timed on that form of them. An
        encoder-decoder hands no cache over, so one engine serves both its phases.
        """
        return [
            each
            for each in ranked({name: self.measured[name].timing for name in engines}, self._decoded_tokens)
            if not each.prefill
            or (self.generates and (each.prefill in self.rotating) == (each.backend in self.rotating))
        ]

    @property
    def _decoded_tokens(self) -> int:
        return max(0, (self.key.new_tokens or 0) - 1)  # prefill gives the first


def _version(device: Device, workload: Workload, program: Program) -> str:
    """The engine's version. Raises if this machine cannot build for it, or it cannot hold the workload."""
    effective_precisions(program, device, workload)
    try:
        emitter_for(device).check(device)
    except (ImportError, OSError) as error:  # installed, but its libraries do not load
        raise QplanError(f"it cannot be imported ({first_line(error)}); reinstall it") from error
    return str(importlib.import_module(device.backend_spec.modules[0]).__version__)
