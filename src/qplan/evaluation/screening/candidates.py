"""Which of many models and precisions are worth trying on a target: the front of quality against cost."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from qplan.build.autotune.selection import select_plan
from qplan.build.autotune.tuner import Autotuner
from qplan.build.frontend import trace_model
from qplan.data.formats import FormatName
from qplan.data.plan import Prediction, Search
from qplan.data.request import Options, Source, short_name
from qplan.data.target import Target
from qplan.errors import QplanError
from qplan.evaluation.screening.scores import Scores
from qplan.planner.cost.intervals import remarks

FORMAT, VERSION = "qplan-screen", 1


@dataclass(frozen=True)
class ScreenedModel:
    model: str
    weights: FormatName
    score: float | None
    prediction: Prediction | None  # None: no plan passes
    devices: tuple[str, ...] = ()
    dropped: str | None = None  # why


def screen(
    sources: Sequence[Source],
    precisions: Sequence[FormatName],
    target: Target,
    scores: Scores,
    progress: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    """Cheapest first, by the cost that the target's objective seeks."""
    cost = {"energy": "energy_j", "throughput": "requests_per_s"}.get(
        target.objective.name or "", "latency_s"
    )
    notes, names = [*target.notes, *scores.notes], set[str]()
    found: list[ScreenedModel] = []
    for source in sources:
        found += _planned(source, precisions, target, scores, progress, notes, names)
    notes += scores.unused(names)
    if target.workload.bits:
        notes.append(f"{target.place('workload.bits')}: not used, as each candidate has one precision")
    candidates = short_list(found, cost, scores.higher_is_better)
    if len(target.devices) > 1:
        notes.append(
            "energy includes the idle power of every device in the target, used or not, and the links"
        )
    if any(each.score is None and each.prediction for each in candidates):
        notes.append("a candidate with no score is kept, as nothing is known of its quality; give --scores")
    if len({each.prediction.basis for each in candidates if each.prediction}) > 1:
        notes.append("calibrated candidates are not weighed against the others; calibrate for them all")
    return {
        "format": FORMAT,
        "version": VERSION,
        "cost": cost,
        "score": {"name": scores.name, "higher_is_better": scores.higher_is_better},
        "candidates": [asdict(each) for each in candidates],
        "notes": list(dict.fromkeys(notes)),
    }


def short_list(candidates: Sequence[ScreenedModel], cost: str, higher_is_better: bool) -> list[ScreenedModel]:
    """Drops each that another equals or beats on both cost and score. Those with no plan come last.

    A cost from the data sheet and a calibrated one do not compare, so neither drops the other.
    """

    def spent(each: ScreenedModel) -> float:
        return getattr(each.prediction, cost) * (-1 if cost == "requests_per_s" else 1)

    def loss(each: ScreenedModel) -> float:
        return (each.score or 0.0) * (-1 if higher_is_better else 1)

    ranked = []
    leaders: dict[str, ScreenedModel] = {}
    planned = ((each, each.prediction.basis) for each in candidates if each.prediction)
    for each, basis in sorted(planned, key=lambda pair: (spent(pair[0]), loss(pair[0]))):
        best = leaders.get(basis)
        if each.score is None:
            ranked.append(each)
        elif best and loss(best) <= loss(each) and (spent(best), loss(best)) != (spent(each), loss(each)):
            reason = f"{best.model} at {best.weights} scores no worse, and is predicted to cost no more"
            ranked.append(replace(each, dropped=reason))
        else:
            ranked.append(each)
            leaders[basis] = each
    return [*ranked, *(each for each in candidates if not each.prediction)]


def _planned(
    source: Source,
    precisions: Sequence[FormatName],
    target: Target,
    scores: Scores,
    progress: Callable[[str], None],
    notes: list[str],
    names: set[str],
) -> Iterator[ScreenedModel]:
    """Traces once for all the precisions. Adds its figures' grounds to `notes`, and its names to `names`."""
    traced, fitted = trace_model(source, target, Search(), Options(progress=progress))
    name = short_name(traced.model.place)
    names |= {source.name, name}
    notes += [f"{name}: {note}" for note in fitted.notes if note not in target.notes]
    for weights in [fitted.workload.weights] if fitted.workload.follows_file else precisions:
        score = scores.of((source.name, name), weights)
        # Integer activations go only with the weights that the target states.
        activations = fitted.workload.activations if weights == fitted.workload.weights else "fp32"
        variant = replace(
            fitted, workload=replace(fitted.workload, weights=weights, bits=None, activations=activations)
        )
        try:
            planned = select_plan(Autotuner(traced, variant, None))
        except QplanError as error:
            yield ScreenedModel(source.name, weights, score, None, dropped=str(error).partition("\n")[0])
        else:
            prediction, stages = planned.decision.prediction, planned.decision.plan.stages
            notes += remarks(prediction, planned.costs, planned.target, len(stages) > 1)
            devices = tuple(dict.fromkeys(name for stage in stages for name in stage.devices))
            yield ScreenedModel(source.name, weights, score, prediction, devices)
