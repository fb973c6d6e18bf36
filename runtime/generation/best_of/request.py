"""One request for the best of N, from its first wave to the choice."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from ...telemetry.energy import Energy
from ..scheduler import Scheduler
from ..sequence import Completion, TokenSequence
from .candidates import CUT, SampledAnswer
from .cascade import Verdict, rank
from .rules import Rules
from .stopping import is_convincing, next_wave


@dataclasses.dataclass(frozen=True)
class Selection:
    completion: Completion  # the chosen one
    report: dict[str, Any]


class BestOfN:
    """Adds its candidates to a scheduler that the caller steps, and which may hold other answers too."""

    def __init__(self, answers: Sequence[TokenSequence], rules: Rules) -> None:
        self.answers, self.rules = answers, rules
        self.spent_j = self.spent_s = 0.0  # the caller charges them
        self.stopped: str | None = None  # why it drew no more: "all drawn", "confident" or "energy"
        self.candidates: list[SampledAnswer] = []  # with the verdicts, once it has ended
        self.verdicts: list[Verdict] = []
        self._started = 0

    @property
    def drawn(self) -> list[TokenSequence]:
        """In the order of `candidates`."""
        return [answer for answer in self.answers[: self._started] if answer.ids]

    def advance(self, scheduler: Scheduler) -> bool:
        """To call before the first step, and after each. Whether it has ended."""
        self._keep_within_budget(scheduler)
        if not all(answer.finish for answer in self.answers[: self._started]):
            return False
        candidates = [SampledAnswer.of(answer) for answer in self.drawn]
        if size := self._next_size(candidates):
            scheduler.add(self.answers[self._started : self._started + size])
            self._started += size
            return False
        constrained = self.answers[0].request.grammar is not None
        self.candidates, self.verdicts = candidates, rank(candidates, self.rules, constrained)
        return True

    def run(self, scheduler: Scheduler, energy: Energy, devices: list[str]) -> Selection:
        """To its end, in a scheduler that holds nothing else."""
        start_j, budgeted = energy.joules(), self.rules.energy_budget_j < float("inf")
        start_s = time.perf_counter()
        while not self.advance(scheduler):
            scheduler.step()
            if budgeted:  # some meters take milliseconds to read
                self.spent_j = energy.joules() - start_j
        self.spent_j, self.spent_s = energy.joules() - start_j, time.perf_counter() - start_s
        chosen = self.drawn[self.verdicts[0].index]
        return Selection(chosen.completion(devices), self.report(energy, explain=True))

    def report(self, energy: Energy, explain: bool) -> dict[str, Any]:
        spent = energy.spent(self.spent_j, self.spent_s)
        report: dict[str, Any] = {
            "chosen": self.verdicts[0].index,
            "final_answer": self.verdicts[0].final_answer,
            "best_of": len(self.answers),
            "drawn": len(self.candidates),
            "stopped": self.stopped,
            "tokens": sum(each.tokens for each in self.candidates),
            "energy_j": spent.joules,
            "energy_basis": spent.basis,
            "energy_source": spent.source,
        }
        if explain:
            verdicts = sorted(self.verdicts, key=lambda verdict: verdict.index)
            report["candidates"] = [
                dataclasses.asdict(verdict) | dataclasses.asdict(candidate)
                for verdict, candidate in zip(verdicts, self.candidates, strict=True)
            ]
        return report

    def _next_size(self, candidates: Sequence[SampledAnswer]) -> int:
        total, budget_j = len(self.answers), self.rules.energy_budget_j
        size = next_wave(self._started, total, self.rules)
        if self.stopped or not self._started:
            return 0 if self.stopped else size
        if not size:
            self.stopped = "all drawn"
        elif self.rules.early_stop and is_convincing(
            candidates, max(self._started / total, self.spent_j / budget_j), self.rules
        ):
            self.stopped = "confident"
        elif self.spent_j:  # only as many as the rest of the budget should pay for
            size = int(min(size, self._started * (budget_j - self.spent_j) / self.spent_j))
            self.stopped = None if size > 0 else CUT
        return 0 if self.stopped else size

    def _keep_within_budget(self, scheduler: Scheduler) -> None:
        spent = self.spent_j / self.rules.energy_budget_j
        if not spent or not (drawn := self.drawn):
            return
        running = [answer for answer in self.answers[: self._started] if not answer.finish]
        if spent < 1:
            if spent < self.rules.narrow_at or any(answer.finish for answer in drawn):
                return
            # One whole answer is worth more than several halves.
            running.remove(max(drawn, key=lambda answer: SampledAnswer.of(answer).confidence))
        for answer in running:
            scheduler.remove(answer)
            answer.finish = self.stopped = CUT
