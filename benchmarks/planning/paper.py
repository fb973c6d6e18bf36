"""QEIL v2's comparisons and ablations, repeated on qplan's predictor. Every figure is modelled.

A plan may be chosen with an altered model, but is always costed with the whole one.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import islice
from pathlib import Path

from benchmarks.planning import models, rivals
from benchmarks.planning.tables import show

from qplan.data.profile import Profile
from qplan.data.rates import Rates
from qplan.data.target import Device, Objective, Target, Workload
from qplan.planner.choose import pose
from qplan.planner.constants import CONSTANTS, GPU, Constants
from qplan.planner.placement import describe, routes_of
from qplan.planner.search.archive import Archive
from qplan.planner.search.front import Candidate
from qplan.planner.search.greedy import greedy
from qplan.planner.search.pgsam import Schedule, pgsam
from qplan.planner.search.space import Space
from qplan.target import load_target

_SEEDS = range(5)
_ANNEALING = Schedule(batches=0)
_REMOVED = {
    "DASI": {"power_floor": 1.0, "gpu_power_floor": 1.0},
    "CPQ": {"cpq_gain": 0.0},
    "Φ": {"phi_gain": 0.0},
}
_SCALED = ("compute_efficiency", "bandwidth_efficiency", "operator_s", "stage_s")

Method = Callable[[Space, Archive, int], object]  # one that returns no plan leaves the choice to the archive


@dataclass
class Case:
    name: str
    profile: Profile
    target: Target

    def __post_init__(self) -> None:
        space, self.truth = pose(self.profile, self.target)
        pgsam(space, self.truth, 0)
        self.chosen = self.truth.leader(self.target.objective)

    def solve(self, method: Method, seed: int = 0, constants: Constants = CONSTANTS) -> Candidate:
        space, archive = pose(self.profile, self.target, constants=constants)
        plan = method(space, archive, seed)
        layout = (plan if isinstance(plan, Candidate) else archive.leader(self.target.objective)).layout
        return Candidate(*self.truth.predictor.estimate(routes_of(layout)), layout)


def _gpu_only(space: Space, archive: Archive, _: int) -> Candidate:
    name = next(name for name, device in archive.predictor.target.devices.items() if device.kind == "gpu")
    return archive.visit((((name, space.layer_count),),))


METHODS: dict[str, Method] = {
    "GPU only": _gpu_only,
    "greedy": lambda space, archive, _: greedy(space, archive),
    "random search": lambda *given: rivals.random_search(*given, tries=500),
    "weighted-sum annealing": rivals.weighted_annealing,
    "NSGA-II": lambda *given: list(islice(rivals.nsga2(*given, population=50), 10)),
    "PGSAM, unpolished": lambda *given: pgsam(*given, _ANNEALING),
}


def _changes(pairs: Sequence[tuple[Case, Candidate]]) -> list[str]:
    """Energy, latency and Chebyshev distance against PGSAM's plan, as means; and the worst distance."""
    energy = statistics.geometric_mean(plan.energy_j / case.chosen.energy_j for case, plan in pairs) - 1
    latency = statistics.geometric_mean(plan.time_s / case.chosen.time_s for case, plan in pairs) - 1
    gaps = [
        case.truth.distance(plan, case.target.objective)
        - case.truth.distance(case.chosen, case.target.objective)
        for case, plan in pairs
    ]
    return [f"{energy:+.1%}", f"{latency:+.1%}", f"{statistics.mean(gaps):+.3f}", f"{max(gaps):+.3f}"]


def _altered(cases: Sequence[Case], *variants: Constants) -> list[str]:
    pairs = [(case, case.solve(pgsam, constants=each)) for each in variants for case in cases]
    moved = sum(abs(plan.energy_j / case.chosen.energy_j - 1) > 1e-3 for case, plan in pairs)
    return [f"{moved} of {len(pairs)}", *_changes(pairs)]


def _times(owner: Constants | Rates, name: str, factor: float) -> dict[str, float]:
    """A share stays at most 1."""
    most = 1.0 if name.endswith(("floor", "efficiency")) else float("inf")
    return {name: min(most, getattr(owner, name) * factor)}


@dataclass(frozen=True)
class _ScaledEngines(Constants):
    """With one of the rates that every back end assumes multiplied by `factor`."""

    name: str = ""
    factor: float = 1.0

    def rates_of(self, device: Device, workload: Workload, decoder: bool, convolves: bool) -> Rates:
        costs = device.backend_spec.costs
        given = {key: rates for key in ("rates", "cpu_decoder") if (rates := getattr(costs, key))}
        scaled = {
            key: replace(rates, **_times(rates, self.name, self.factor)) for key, rates in given.items()
        }
        spec = replace(device.backend_spec, costs=replace(costs, **scaled))
        return super().rates_of(replace(device, backend_spec=spec), workload, decoder, convolves)


def _scaled() -> Iterator[tuple[str, list[Constants]]]:
    """Each constant at half and at one and a half times its value."""

    def both(owner: Constants | Rates, name: str) -> list[dict[str, float]]:
        return [_times(owner, name, factor) for factor in (0.5, 1.5)]

    unused = "turn_s", "token_s", "warm_token_s", "infer_s"  # no device here shares cores or has a trial
    for name in (each.name for each in fields(Constants) if each.name not in ("gpu", *unused)):
        yield name, [replace(CONSTANTS, **change) for change in both(CONSTANTS, name)]
    for name in _SCALED:
        yield name, [_ScaledEngines(name=name, factor=factor) for factor in (0.5, 1.5)]
    for name in (*_SCALED, "attention_cost", "cache_cost"):  # the others are 0, or apply past 1 TB/s
        yield f"gpu.{name}", [replace(CONSTANTS, gpu=replace(GPU, **change)) for change in both(GPU, name)]


def _momentum(cases: Sequence[Case], momentum: float) -> list[object]:
    """Annealing alone, with all three objectives in the archive, as in the paper."""
    sizes, gaps = [], []
    for seed in _SEEDS:
        for case in cases:
            space, archive = pose(case.profile, replace(case.target, objective=Objective(name=None)))
            pgsam(space, archive, seed, replace(_ANNEALING, momentum=momentum))
            weights = case.truth.goal.guide
            sizes.append(len(archive.front))
            gaps.append(min(case.truth.distance(plan, weights) for plan in archive.front))
    by_seed = [statistics.mean(sizes[i : i + len(cases)]) for i in range(0, len(sizes), len(cases))]
    size = f"{statistics.mean(sizes):.0f} ± {statistics.stdev(by_seed):.0f}"
    return [momentum, size, f"{statistics.mean(gaps):.4f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path, help="with a device of kind gpu")
    parser.add_argument("--work", type=Path, default=Path("build/planning"))
    given = parser.parse_args()
    cases = [
        Case(f"{name}, {weights}", *problem)
        for name in models.PAPER
        for weights, problem in models.problems(name, load_target(given.target), given.work).items()
    ]

    def summary(case: Case) -> list[str]:
        plans = case.chosen, case.solve(_gpu_only), case.truth.efficient.plans[0]
        return [
            case.name,
            describe(case.chosen.layout),
            *(f"{p.energy_j:.1f} J, {p.time_s:.2f} s" for p in plans),
        ]

    show(
        "Plans (modelled)",
        ["model", "PGSAM's plan", "its cost", "GPU only", "least energy"],
        map(summary, cases),
    )
    header = ["energy", "latency", "distance", "worst distance"]
    rows = (
        [name, *_changes([(case, case.solve(method, seed)) for case in cases for seed in _SEEDS])]
        for name, method in METHODS.items()
    )
    show("Other searches, against PGSAM (modelled)", ["search", *header], rows)
    rows = ([name, *_altered(cases, replace(CONSTANTS, **change))] for name, change in _REMOVED.items())
    show("A factor removed (modelled)", ["without", "plans that change", *header], rows)
    sizes = (_momentum(cases, momentum) for momentum in (0.0, 0.1, 0.3, 0.5, 0.7))
    show("Momentum (modelled)", ["μ", "plans in the archive", "best distance"], sizes)
    rows = ([f"`{name}`", *_altered(cases, *variants)] for name, variants in _scaled())
    show("A constant wrong by ±50% (modelled)", ["constant", "plans that change", *header], rows)


if __name__ == "__main__":
    main()
