"""Settles the engines of a target's `auto` devices, for one model."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from torch.fx import Node

from qplan.auto import lock, sample
from qplan.auto.contest import Contest
from qplan.auto.rule import Choice
from qplan.auto.trial import run_trial
from qplan.data.plan import Search
from qplan.data.target import Limits, Target
from qplan.data.weights import CODES
from qplan.errors import EngineError, MismatchError, NoPlanError, QplanError, TraceError
from qplan.planning import Planned, Traced, decide
from qplan.target import system

T = TypeVar("T")


class Selection:
    """Plans with whatever is known of the engines. It reads the `lock_file`, and writes nothing."""

    def __init__(
        self, traced: Traced, target: Target, lock_file: Path | None, remeasure: bool = False
    ) -> None:
        self._target = target
        devices = [device for device in target.devices.values() if device.engines]
        known = lock.read(lock_file if devices else None)
        models = filter(None, (traced, traced.draft)) if devices else ()
        graph = "+".join(sample.graph_digest(each.program, each.layers) for each in models)
        self._contests = {
            device.name: Contest.open(device, graph, target.workload, traced.program) for device in devices
        }
        if not remeasure:
            self._recall(known.entries)
            for contest in self._contests.values():
                contest.failed_earlier = frozenset(contest.failed)

    def settle(self, traced: Traced) -> Planned:
        """The plan on the fastest engines with which it fits in memory and meets the limits."""
        ranking = {name: self._ranked(traced, contest) for name, contest in self._contests.items()}
        if traced.program.source:  # it hands no cache over, so one engine serves both phases
            ranking = {
                name: [each for each in choices if not each.prefill] for name, choices in ranking.items()
            }
        choices, planned = self._one_engine_each(traced, ranking)
        used = self._used(planned)
        for name in used:
            for pair in (choice for choice in ranking[name] if choice.prefill):
                try:
                    paired = decide(traced, self._with({**choices, name: pair}))
                except NoPlanError:
                    continue
                # The second copy must not push layers to another device.
                if paired.decision.plan.phases["decode"] == planned.decision.plan.phases["decode"]:
                    choices[name], planned = pair, paired
                    break
        notes = [note for name in used for note in self._notes(traced, name, choices[name], ranking[name])]
        trials = {name: self._contests[name].report() for name in used if self._contests[name].measured}
        # Not among the notes, since the bundle must not tell the build that failed from a later one.
        earlier = [
            f"devices.{name}: {engine} failed in an earlier build; compile with --remeasure to try it again"
            for name in used
            for engine in sorted(self._contests[name].failed_earlier)
        ]
        old = planned.summary
        texts = {"notes": [*old["notes"], *notes], "assumptions": [*old["assumptions"], *earlier]}
        return replace(planned, summary={**old, "trials": trials, **texts})

    def rotating(self, planned: Planned) -> frozenset[Node]:
        """Weights are rounded before any trial, and a later build that reads the lock file must round alike.

        So this plans on favourites. TVM wins with a narrow decoder; other models go either way.
        """
        if not self._contests or self._target.workload.weights not in CODES:
            return planned.rotating()
        decoder, favourites = planned.program.decoder and not planned.program.source, {}
        for name, contest in self._contests.items():
            engines = sorted(contest.key.engines, key=lambda engine: (engine == "tvm") != decoder)
            favourites[name] = Choice(engines[0] if engines else contest.device.backend)
        try:
            return decide(planned, replace(self._with(favourites), limits=Limits())).rotating()
        except NoPlanError:  # only other engines fit
            return frozenset()

    def measure(self, planned: Planned, progress: Callable[[str], None]) -> Planned:
        """Runs the trials that the lock file lacks, and plans again. A plan with no `auto` device stays."""
        waiting = [contest for contest in self._contests.values() if not contest.measured]
        if not waiting or not self._used(planned):
            return planned
        program, layers = planned.program, planned.layers
        signatures = sample.signatures(program, layers)
        edge = sum(layer.encodes for layer in layers)
        pieces = sample.pieces(signatures, planned.costs.layers, system.last_level_cache_bytes(), edge)
        for contest in waiting:
            if contest.measured:  # with an earlier device, which has the same key
                continue
            contest.layers_tried = sum(piece.stop - piece.start for piece in pieces)
            engines, name = contest.key.engines, contest.device.name
            progress(f"timing {', '.join(engines)} on {contest.layers_tried} layers for {name}")
            candidates = [contest.device.through(backend) for backend in engines]
            contest.measured, failed = run_trial(program, layers, pieces, candidates, self._target.workload)
            # If none runs its sample, the whole model shows which can, or gives the error.
            if contest.measured:
                for backend, reason in failed.items():
                    self._fail(contest, backend, reason)
                self._recall([contest.entry])
        return self.settle(planned)

    def build(self, planned: Planned, attempt: Callable[[Planned], T]) -> T:
        """Passes over an engine that fails on the whole model. If all do, raises what the first one did."""
        errors: list[QplanError] = []
        while True:
            try:
                return attempt(planned)
            except TraceError:
                raise
            except (EngineError, MismatchError) as error:
                if not (suspects := self._suspects(planned, error)):
                    raise
                errors.append(error)
                reason = str(error)
                traceback.clear_frames(error.__traceback__)  # they hold the failed engine's weights
            for each in filter(None, (planned, planned.draft)):
                reason = reason.removeprefix(f"{each.model.place}: ")
            for name, suspect in suspects.items():
                self._fail(self._contests[name], suspect, reason)
            if not all(contest.choices() for contest in self._contests.values()):
                raise errors[0]
            try:
                planned = self.settle(planned)
            except NoPlanError:  # the engines that are left do not fit
                raise errors[0] from None

    @property
    def measured(self) -> lock.Lock:
        """Every measurement that the plan rests on."""
        entries = {c.key.model_dump_json(): c.entry for c in self._contests.values() if c.measured}
        machine = self._target.machine
        return lock.Lock(machines=[lock.Probed.of(machine)] if machine else [], entries=[*entries.values()])

    def _ranked(self, traced: Traced, contest: Contest) -> list[Choice]:
        """Until the model itself has been timed, a calibration of every engine ranks them."""
        choices, seconds = contest.choices(), self._calibrated_s(traced, contest)
        return sorted(choices, key=seconds.__getitem__) if seconds else choices

    def _calibrated_s(self, traced: Traced, contest: Contest) -> dict[Choice, float]:
        """Each engine's latency. Empty unless all are calibrated for this kind of model."""
        workload, found = self._target.workload, {}
        for choice in () if contest.measured else contest.choices():
            device = replace(contest.device_for(choice), memory_bytes=2**60, pool=None)
            if traced.program.source or not device.calibration(workload.weights, workload.activations):
                return {}
            alone = Target({device.name: device}, workload=workload)
            prediction = decide(replace(traced, search=Search(), draft=None), alone).decision.prediction
            if prediction.basis != "calibrated":
                return {}
            found[choice] = prediction.latency_s
        return found

    def _fail(self, contest: Contest, name: str, reason: str) -> None:
        """For every device with that key: they share one entry in the lock file."""
        for other in self._contests.values():
            if other.key == contest.key:
                other.fail(name, reason.removeprefix(f"{contest.device.place}: "))

    def _recall(self, entries: list[lock.Entry]) -> None:
        for contest in self._contests.values():
            for entry in entries:
                if entry.key == contest.key:
                    contest.recall(entry)

    def _used(self, planned: Planned) -> list[str]:
        devices = {stage.device for stage in planned.decision.plan.stages}
        return [name for name in self._contests if name in devices]

    def _suspects(self, planned: Planned, error: QplanError) -> dict[str, str]:
        """By device, the choice to give up. A wrong result does not say whose it is."""
        used = {name: planned.target.devices[name] for name in self._used(planned)}
        if isinstance(error, EngineError) and error.device:
            return {error.device: error.backend} if error.device in used else {}
        return {
            name: Choice(d.backend, d.prefill.backend if d.prefill else None).name for name, d in used.items()
        }

    def _one_engine_each(
        self, traced: Traced, ranking: Mapping[str, list[Choice]]
    ) -> tuple[dict[str, Choice], Planned]:
        singles = {name: [c for c in choices if not c.prefill] for name, choices in ranking.items()}
        refusals = []
        for rank in range(max(map(len, singles.values()), default=1)):
            choices = {name: own[min(rank, len(own) - 1)] for name, own in singles.items()}
            try:
                return choices, decide(traced, self._with(choices))
            except QplanError as error:
                refusals.append(error)
        raise refusals[0]

    def _with(self, choices: Mapping[str, Choice]) -> Target:
        devices = {name: self._contests[name].device_for(choice) for name, choice in choices.items()}
        return replace(self._target, devices={**self._target.devices, **devices})

    def _notes(self, traced: Traced, name: str, choice: Choice, ranking: list[Choice]) -> Iterator[str]:
        contest, start = self._contests[name], f"devices.{name}: backend auto"
        if contest.layers_tried and not contest.measured:
            yield f"{start} is {choice.name}, unmeasured: no engine ran the trial"
        elif choice == ranking[0] and self._calibrated_s(traced, contest):
            yield f"{start} is {choice.name}, which its calibration predicts to be fastest"
        elif not contest.measured:
            yield f"{start} is {choice.name}, unmeasured; `qplan compile` times each engine on the model"
        elif choice == ranking[0] and (faster := contest.faster_but_failed()):
            yield f"{start} is {choice.name}; {faster.name} measured faster, but failed to build"
        elif choice == ranking[0]:
            yield f"{start} is {choice.name}, which measured fastest"
        else:
            yield (
                f"{start} is {choice.name}; {ranking[0].name} measured faster,"
                " but is predicted not to fit in memory or meet the limits"
            )
        for engine, reason in contest.unusable.items():
            yield f"{start} skipped {engine}: {reason}"
        for engine, reason in contest.failed.items():
            yield f"{start} passed over {engine}: {reason}"
