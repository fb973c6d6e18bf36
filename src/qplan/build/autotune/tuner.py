"""Gathers what is known of the engines of a target's `auto` devices: from the lock file, and by trials."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from qplan.build.autotune import lock, placeholders, sample
from qplan.build.autotune.candidates import EngineCandidates
from qplan.build.autotune.rule import EngineChoice
from qplan.build.autotune.timing import BusyError, run_trial
from qplan.build.planning import Planned, Traced
from qplan.build.quantisation import Prepared, calibrating
from qplan.build.sharing import Shares
from qplan.data.target import Target
from qplan.errors import NoPlanError, QplanError
from qplan.target import system


class Autotuner:
    """For one model on one target. It reads the `lock_file` and writes nothing; `selection` plans with it."""

    def __init__(
        self, traced: Traced, target: Target, lock_file: Path | None, remeasure: bool = False
    ) -> None:
        self.traced, self.target = traced, target
        self.first_failure: QplanError | None = None  # of an engine on the whole model
        # The sets of engines, as pairs of device and back end, on which the real weights did not fit.
        self.outgrown: dict[frozenset[tuple[str, str]], NoPlanError] = {}
        devices = [device for device in target.devices.values() if device.engines]
        timed = any(device.timed for device in devices)
        known = lock.read(lock_file if timed else None)
        models = filter(None, (traced, traced.draft)) if timed else ()
        graph = "+".join(sample.graph_digest(each.program, each.layers) for each in models)
        self.candidates = {
            device.name: EngineCandidates.open(device, graph, target.workload, traced.program)
            for device in devices
        }
        # A plan may give a layer's prefill to one device and its decoding to another.
        may_share = traced.program.autoregressive and len(target.devices) > 1
        self._unrotated = {
            name: each.unrotated(target.workload, traced.program)
            for name, each in self.candidates.items()
            if may_share and each.rotating and each.device.timed
        }
        if not remeasure:
            self._recall(known.entries)
            for each in self.candidates.values():
                each.failed_earlier = frozenset(each.failed)

    @property
    def untimed(self) -> list[EngineCandidates]:
        """Those that this machine could time, and has not."""
        return [c for c in self._every if c.device.timed and not (c.measured or c.disturbed)]

    @property
    def measured(self) -> lock.Lock:
        """Every measurement that the plan rests on, but for a busy machine's."""
        entries = {c.key.model_dump_json(): c.entry for c in self._every if c.measured}
        machine = self.target.machine
        machines = [lock.Probed.of(machine)] if machine and not machine.busy else []
        return lock.Lock(machines=machines, entries=[*entries.values()])

    def used_by(self, planned: Planned) -> list[str]:
        """The `auto` devices that run a stage of its plan."""
        return [name for name in self.candidates if name in planned.decision.plan.devices]

    def target_with(self, choices: Mapping[str, EngineChoice], unrotated: Shares) -> Target:
        """The target with these engines, and with the trials' times for the planner to predict from."""
        devices = {name: self.candidates[name].device_for(choice) for name, choice in choices.items()}
        trials = {
            (name, backend): seconds
            for name, each in self.candidates.items()
            for backend in each.measured
            if (seconds := self._usual_s(name, backend, unrotated))
        }
        return replace(self.target, devices={**self.target.devices, **devices}, trials=trials)

    def measure(
        self, provisional: Planned, prepared: Prepared | None, progress: Callable[[str], None]
    ) -> None:
        """Runs the trials that the lock file lacks, unless the plan passes without those devices."""
        doubted = provisional.target.limits != self.target.limits
        if doubted or any(self.candidates[name].device.timed for name in self.used_by(provisional)):
            for each in self.untimed:
                if not (each.measured or each.disturbed):  # as it may be with an earlier, like device
                    self._time(each, provisional, prepared, progress)

    def fail(self, device: str, choice: str, reason: str) -> None:
        """Gives up an engine or a pair, on this device and on those like it."""
        failed = self.candidates[device]
        for each in filter(failed.is_like, self.candidates.values()):
            each.fail(choice, reason.removeprefix(f"{failed.device.place}: "))

    @property
    def _every(self) -> list[EngineCandidates]:
        return [*self.candidates.values(), *self._unrotated.values()]

    def _usual_s(self, name: str, backend: str, unrotated: Shares) -> Mapping[str, float] | None:
        """By phase, between its times on rotated and on plain weights. None if the second is missing."""
        seconds = self.candidates[name].measured[backend].usual_s
        shares = {phase: unrotated.get((name, phase), 0.0) for phase in seconds}
        if backend not in self.candidates[name].rotating or not any(shares.values()):
            return seconds
        if not (plain := self._unrotated[name].measured.get(backend)):
            return None
        return {phase: own + shares[phase] * (plain.usual_s[phase] - own) for phase, own in seconds.items()}

    def _time(
        self,
        own: EngineCandidates,
        planned: Planned,
        prepared: Prepared | None,
        progress: Callable[[str], None],
    ) -> None:
        layers, name, workload = planned.layers, own.device.name, self.target.workload
        edge, cache_bytes = sum(layer.encodes for layer in layers), system.last_level_cache_bytes()
        signatures = sample.signatures(planned.program, layers)
        pieces = sample.pieces(signatures, planned.costs.layers, cache_bytes, edge)
        scores = planned.decision.scores
        seconds = {phase: [each.seconds.get(name, 0.0) for each in scores[phase]] for phase in scores}
        own.layers_tried = sum(piece.stop - piece.start for piece in pieces)
        progress(f"timing {', '.join(own.key.engines)} on {own.layers_tried} layers for {name}")
        program = planned.program
        if prepared and workload.integer_activations:
            with calibrating(planned.model, prepared.samples):
                program = placeholders.with_activation_ranges(program, prepared.samples.calibration[0])
        devices = [own.device.through(backend) for backend in own.key.engines]
        pieces = sample.repeated(sample.weighed(pieces, seconds, edge), edge, planned.model.encoder_passes)
        try:
            own.measured, failed = run_trial(program, layers, pieces, devices, workload)
        except BusyError:
            for each in filter(own.is_like, self._every):
                each.disturbed = True
            return
        # If none runs its sample, the whole model shows which can, or gives the error.
        if own.measured:
            for backend, reason in failed.items():
                self.fail(name, backend, reason)
            self._recall([own.entry])

    def _recall(self, entries: list[lock.LockEntry]) -> None:
        for each in self._every:
            for entry in entries:
                if entry.key == each.key and each.device.timed:
                    each.recall(entry)
