"""Settles the engines of a target's `auto` devices, for one model."""

import contextlib
import math
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from torch.fx import Node

from qplan.build.autotune import lock, sample
from qplan.build.autotune.candidates import EngineCandidates
from qplan.build.autotune.rule import EngineChoice
from qplan.build.autotune.timing import BusyError, run_trial
from qplan.build.planning import Planned, Traced, decide
from qplan.build.summary import EngineReasons
from qplan.data.plan import Search
from qplan.data.target import Limits, Target
from qplan.data.weights import QUANT_RANGE
from qplan.errors import EngineError, MismatchError, NoPlanError, QplanError, TraceError
from qplan.target import system

T = TypeVar("T")
_WHEN_QUIET = "compile with --remeasure when it is quiet"
# Quantising is slow, and comes before the trial. A plan that takes this many times a limit is refused first.
_HOPELESS = 3.0
_MOST_SECOND_COPY_BYTES = 2**30  # nobody would ship a large model twice to gain a few percent
_TRIED = ("latency_s", "first_token_s", "per_token_s", "energy_j")  # the limits that a trial bears on


class Autotuner:
    """Plans with whatever is known of the engines. It reads the `lock_file`, and writes nothing.

    A compile says whether to `remeasure`, and calls `measure` before it builds. A plan does neither.
    """

    def __init__(
        self, traced: Traced, target: Target, lock_file: Path | None, remeasure: bool | None = None
    ) -> None:
        self._target, self._will_measure = target, remeasure is not None
        devices = [device for device in target.devices.values() if device.engines]
        timed = any(device.timed for device in devices)
        known = lock.read(lock_file if timed else None)
        models = filter(None, (traced, traced.draft)) if timed else ()
        graph = "+".join(sample.graph_digest(each.program, each.layers) for each in models)
        self._contests = {
            device.name: EngineCandidates.open(device, graph, target.workload, traced.program)
            for device in devices
        }
        if not remeasure:
            self._recall(known.entries)
            for contest in self._contests.values():
                contest.failed_earlier = frozenset(contest.failed)

    def settle(self, traced: Traced) -> Planned:
        """The plan on the fastest engines with which it fits in memory and meets the limits.

        While a trial is still to come, a plan that misses a limit may stand, for `measure` to judge.
        """
        try:
            return self._settle(traced, self._target.limits)
        except NoPlanError as refusal:
            if self._will_measure and self._waiting and self._lenient != self._target.limits:
                with contextlib.suppress(NoPlanError):
                    return self._settle(traced, self._lenient)
            if any(contest.disturbed for contest in self._contests.values()):
                refusal.args = (f"{refusal}\nthis machine was too busy to time its engines; {_WHEN_QUIET}",)
            raise

    def _settle(self, traced: Traced, limits: Limits) -> Planned:
        ranking = {name: self._ranked(traced, contest) for name, contest in self._contests.items()}
        if traced.program.encoder_input:  # it hands no cache over, so one engine serves both phases
            ranking = {
                name: [each for each in choices if not each.prefill] for name, choices in ranking.items()
            }
        choices, planned = self._first_to_pass(traced, ranking, limits)
        used = self._used(planned)
        for name in used:
            for pair in (choice for choice in ranking[name] if choice.prefill):
                try:
                    paired = decide(traced, self._with({**choices, name: pair}, limits))
                except NoPlanError:
                    continue
                copied_bytes = sum(each.second_copy for each in paired.decision.memory.values())
                if copied_bytes > _MOST_SECOND_COPY_BYTES:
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
        busy = any(contest.disturbed for contest in self._contests.values())
        return replace(planned, engines=EngineReasons(trials, tuple(notes), tuple(earlier), busy))

    def rotating(self, planned: Planned) -> frozenset[Node]:
        """Weights are rounded before any trial, and a later build that reads the lock file must round alike.

        So this plans on favourites. TVM wins with a narrow decoder; other models go either way.
        """
        if not self._contests or self._target.workload.weights not in QUANT_RANGE:
            return planned.rotating()
        favourites = {
            name: EngineChoice(
                contest.by_rule[0] if contest.device.timed else planned.target.devices[name].backend
            )
            for name, contest in self._contests.items()
        }
        try:
            return decide(planned, replace(self._with(favourites, Limits()), trials={})).rotating()
        except NoPlanError:  # only other engines fit
            return frozenset()

    def measure(self, planned: Planned, progress: Callable[[str], None]) -> Planned:
        """Runs the trials that the lock file lacks, and plans again. A plan with no `auto` device stays."""
        doubted = planned.target.limits != self._target.limits
        used = any(self._contests[name].device.timed for name in self._used(planned))
        self._will_measure = False
        if not (waiting := self._waiting) or not (used or doubted):
            return planned
        for contest in waiting:
            if not (contest.measured or contest.disturbed):  # as it may be with an earlier, like device
                self._try(contest, planned, progress)
        return self.settle(planned)

    def _try(self, contest: EngineCandidates, planned: Planned, progress: Callable[[str], None]) -> None:
        program, layers, name = planned.program, planned.layers, contest.device.name
        edge, cache_bytes = sum(layer.encodes for layer in layers), system.last_level_cache_bytes()
        pieces = sample.pieces(sample.signatures(program, layers), planned.costs.layers, cache_bytes, edge)
        scores = planned.decision.scores
        seconds = {phase: [each.seconds.get(name, 0.0) for each in own] for phase, own in scores.items()}
        contest.layers_tried = sum(piece.stop - piece.start for piece in pieces)
        progress(f"timing {', '.join(contest.key.engines)} on {contest.layers_tried} layers for {name}")
        candidates = [contest.device.through(backend) for backend in contest.key.engines]
        try:
            contest.measured, failed = run_trial(
                program, layers, sample.weighed(pieces, seconds, edge), candidates, self._target.workload
            )
        except BusyError:
            for other in filter(contest.is_like, self._contests.values()):
                other.disturbed = True
            return
        # If none runs its sample, the whole model shows which can, or gives the error.
        if contest.measured:
            for backend, reason in failed.items():
                self._fail(contest, backend, reason)
            self._recall([contest.entry])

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
        """Every measurement that the plan rests on, but for a busy machine's."""
        entries = {c.key.model_dump_json(): c.entry for c in self._contests.values() if c.measured}
        machine = self._target.machine
        machines = [lock.Probed.of(machine)] if machine and not machine.busy else []
        return lock.Lock(machines=machines, entries=[*entries.values()])

    @property
    def _lenient(self) -> Limits:
        limits, slow = self._target.limits, self._target.workload.weights in QUANT_RANGE
        stated = {key: limit for key in _TRIED if (limit := getattr(limits, key))}
        return replace(limits, **{key: _HOPELESS * limit if slow else None for key, limit in stated.items()})

    @property
    def _waiting(self) -> list[EngineCandidates]:
        return [c for c in self._contests.values() if c.device.timed and not (c.measured or c.disturbed)]

    def _ranked(self, traced: Traced, contest: EngineCandidates) -> list[EngineChoice]:
        """Until the model itself has been timed, a calibration of every engine ranks them."""
        choices, seconds = contest.choices(), self._calibrated_s(traced, contest)
        return sorted(choices, key=seconds.__getitem__) if seconds else choices

    def _calibrated_s(self, traced: Traced, contest: EngineCandidates) -> dict[EngineChoice, float]:
        """Each engine's latency. Empty unless all are calibrated for this kind of model.

        Where no trial can run, one is enough: the others come last, as their times are only assumed.
        """
        workload, found = self._target.workload, {}
        for choice in () if contest.measured else contest.choices():
            device = replace(contest.device_for(choice), memory_bytes=2**60, pool=None)
            found[choice] = math.inf
            if not traced.program.encoder_input and device.calibration(
                workload.weights, workload.activations
            ):
                alone = Target({device.name: device}, workload=workload)
                prediction = decide(replace(traced, search=Search(), draft=None), alone).decision.prediction
                found[choice] = prediction.latency_s if prediction.basis == "calibrated" else math.inf
        enough = all if contest.device.timed else any
        return found if enough(map(math.isfinite, found.values())) else {}

    def _fail(self, contest: EngineCandidates, name: str, reason: str) -> None:
        for other in filter(contest.is_like, self._contests.values()):
            other.fail(name, reason.removeprefix(f"{contest.device.place}: "))

    def _recall(self, entries: list[lock.LockEntry]) -> None:
        for contest in self._contests.values():
            for entry in entries:
                if entry.key == contest.key and contest.device.timed:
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
            name: EngineChoice(d.backend, d.prefill.backend if d.prefill else None).name
            for name, d in used.items()
        }

    def _first_to_pass(
        self, traced: Traced, ranking: Mapping[str, list[EngineChoice]], limits: Limits
    ) -> tuple[dict[str, EngineChoice], Planned]:
        """One engine for each device, best first; then the pairs, which may meet a limit that none does."""
        singles = {name: [c for c in choices if not c.prefill] for name, choices in ranking.items()}
        tries = [
            {name: own[min(rank, len(own) - 1)] for name, own in singles.items()}
            for rank in range(max(map(len, singles.values()), default=1))
        ]
        fastest, refusals = {name: own[0] for name, own in ranking.items()}, []
        for choices in tries if fastest in tries else [*tries, fastest]:
            try:
                return choices, decide(traced, self._with(choices, limits))
            except QplanError as error:
                refusals.append(error)
        # An engine that fits but misses a limit says more than one that does not fit.
        raise next((error for error in refusals if type(error) is NoPlanError), refusals[0])

    def _with(self, choices: Mapping[str, EngineChoice], limits: Limits) -> Target:
        devices = {name: self._contests[name].device_for(choice) for name, choice in choices.items()}
        trials = {
            (name, backend): figures.usual_s
            for name, contest in self._contests.items()
            for backend, figures in contest.measured.items()
        }
        return replace(
            self._target, devices={**self._target.devices, **devices}, limits=limits, trials=trials
        )

    def _notes(
        self, traced: Traced, name: str, choice: EngineChoice, ranking: list[EngineChoice]
    ) -> Iterator[str]:
        contest, start = self._contests[name], f"devices.{name}: backend auto"
        calibrated_s = self._calibrated_s(traced, contest)
        if choice == ranking[0] and math.inf in calibrated_s.values():
            others = ", ".join(each.name for each, seconds in calibrated_s.items() if seconds == math.inf)
            yield f"{start} is {choice.name}, which is calibrated; run `qplan calibrate` to compare {others}"
        elif choice == ranking[0] and calibrated_s:
            yield f"{start} is {choice.name}, which its calibration predicts to be fastest"
        elif not contest.measured:
            yield f"{start} is {choice.name}, {_unmeasured(contest)}"
            if choice != ranking[0]:
                yield f"{start} passed over {ranking[0].name}: it is predicted not to fit or meet the limits"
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


def _unmeasured(contest: EngineCandidates) -> str:
    if not contest.device.timed:
        return "by a fixed rule; `qplan calibrate` compares the engines on the device"
    if contest.disturbed:
        return f"unmeasured: this machine was too busy to time the engines; {_WHEN_QUIET}"
    if contest.layers_tried:
        return "unmeasured: no engine ran the trial"
    return "unmeasured; `qplan compile` times each engine on the model"
