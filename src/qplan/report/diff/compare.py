"""Sets two summaries side by side."""

import dataclasses
import difflib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping

from qplan.data.summary import Phase, Summary, as_json
from qplan.data.units import format_watts
from qplan.errors import QplanError
from qplan.report.diff.changes import Change, Difference, Move
from qplan.report.diff.result import DiffResult
from qplan.report.diff.thresholds import Threshold

_PREDICTED = {  # by a threshold's name: the prediction's field, and its unit
    "latency": ("latency_s", "s"),
    "first_token": ("first_token_s", "s"),
    "per_token": ("per_token_s", "s"),
    "throughput": ("requests_per_s", "1/s"),
    "energy": ("energy_j", "J"),
    "power": ("power_w", "W"),
}
# Likewise for quality, with the figure of a bundle that loses nothing.
_MEASURED = {"kl": ("kl", "nats", 0.0), "top1": ("top1", "", 1.0), "error": ("relative_error", "", 0.0)}
_HIGHER_IS_BETTER = ("throughput", "top1")
_HASH_DIGITS = 12
_REQUEST = ("inputs", "prompt_tokens", "new_tokens", "concurrency")
_INCOMPARABLE = {
    "workload": "the two sides are for different requests or samples, so their figures do not compare",
    "basis": "one side rests on better evidence, such as a trial or a calibration, so they do not compare",
}


def compare(before: Summary, after: Summary, thresholds: Mapping[str, Threshold]) -> DiffResult:
    changes = [_judged(each, thresholds) for each in (*_costs(before, after), *_quality(before, after))]
    judged = {each.name for each in changes if each.threshold}
    for name in (*_PREDICTED, *_MEASURED):
        if name in thresholds and thresholds[name].stated and name not in judged:
            cure = "compare two compiled bundles, one of them quantised" if name in _MEASURED else "drop it"
            raise QplanError(f"--threshold {name}: the two sides do not both have this figure; {cure}")

    moves = tuple(
        move for phase in after.plan if phase in before.plan for move in _moves(before, after, phase)
    )
    unlike = {"workload": _differing(_request, before, after), "basis": _differing(_basis, before, after)}
    if before.quality and after.quality:
        unlike["workload"] += _differing(_samples, before, after)
    counts = {"placement": _moved(before, after), **{name: len(found) for name, found in unlike.items()}}
    failures = [each.name for each in changes if each.failed]
    failures += [name for name, n in counts.items() if name in thresholds and n > thresholds[name].amount]
    notes = [note for name, note in _INCOMPARABLE.items() if unlike[name]]
    idle_w = before.prediction.idle_power_w, after.prediction.idle_power_w
    if not math.isclose(*idle_w, rel_tol=0.01, abs_tol=1e-6):
        notes.append(
            "energy and power include the idle power of every device in the target, used or not,"
            f" which went from {format_watts(idle_w[0])} to {format_watts(idle_w[1])}"
        )
    if any(_is_quantised(side) and not side.quality for side in (before, after)):
        notes.append("quality is not judged: only `compile` measures it, and a quantised side is only a plan")
    elif bool(before.quality) != bool(after.quality):
        notes.append("the fp32 side is lossless: its quality is that by definition, and was not measured")
    built = _differing(_provenance, before, after) if before.build and after.build else []
    return DiffResult(
        changes=tuple(changes),
        moves=moves,
        differences=(*unlike["workload"], *unlike["basis"], *_differing(_settings, before, after), *built),
        failures=tuple(failures),
        notes=tuple(notes),
    )


def _costs(before: Summary, after: Summary) -> Iterator[Change]:
    for name, (field, unit) in _PREDICTED.items():
        old, new = getattr(before.prediction, field), getattr(after.prediction, field)
        if (old, new) != (None, None):
            yield Change(name=name, unit=unit, basis="predicted", old=old, new=new)
    old, new = _memory(before), _memory(after)
    total = Change(name="memory", unit="B", basis="predicted", old=sum(old.values()), new=sum(new.values()))
    yield total
    if len(devices := old | new) > 1:
        yield from (dataclasses.replace(total, device=d, old=old.get(d), new=new.get(d)) for d in devices)


def _memory(summary: Summary) -> dict[str, int]:
    own, draft = (
        summary.prediction.memory_bytes,
        summary.draft.prediction.memory_bytes if summary.draft else {},
    )
    return {device: own.get(device, 0) + draft.get(device, 0) for device in {**own, **draft}}


def _is_quantised(summary: Summary) -> bool:
    return summary.workload.weights != "fp32" or bool(summary.workload.quantised_parts)


def _quality(before: Summary, after: Summary) -> Iterator[Change]:
    measured = [side.quality for side in (before, after) if side.quality]
    # Logits are free to shift, so where there are some their error says less than their divergence.
    has_logits = all(each.kl is not None for each in measured)
    for name in () if not measured else ("kl", "top1") if has_logits else ("error",):
        field, unit, lossless = _MEASURED[name]
        old, new = (
            getattr(side.quality, field) if side.quality else None if _is_quantised(side) else lossless
            for side in (before, after)
        )
        yield Change(name=name, unit=unit, basis="measured", old=old, new=new)


def _judged(change: Change, thresholds: Mapping[str, Threshold]) -> Change:
    threshold = thresholds.get(change.name)
    if threshold is None or change.device is not None or change.old is None or change.new is None:
        return change
    worse_by = (change.new - change.old) * (-1 if change.name in _HIGHER_IS_BETTER else 1)
    return dataclasses.replace(
        change, threshold=threshold.text, failed=threshold.is_exceeded(change.old, worse_by)
    )


def _homes(summary: Summary, phase: Phase) -> dict[int, str]:
    """By index, where each layer runs. An encoder's layers are in no decode stage."""
    return {
        index: f"{stage.site} ({stage.backend})" for stage in summary.plan[phase] for index in stage.layers
    }


def _forebears(before: Summary, after: Summary) -> dict[int, int]:
    """For each new layer, the old one that it was: by name, or by place among those whose names changed."""
    old, new = ([layer.name for layer in side.layers] for side in (before, after))
    return {
        index: start + (index - first) * (stop - start) // (last - first)
        for _, start, stop, first, last in difflib.SequenceMatcher(None, old, new, False).get_opcodes()
        for index in range(first, last)
        if stop > start
    }


def _paths(before: Summary, after: Summary, phase: Phase) -> Iterator[tuple[int, str, str]]:
    """Each new layer, from where and to where. One that was added moves only to a device that was idle."""
    old, forebears = _homes(before, phase), _forebears(before, after)
    for index, home in _homes(after, phase).items():
        yield index, old.get(forebears.get(index, -1), home if home in old.values() else "none"), home


def _moves(before: Summary, after: Summary, phase: Phase) -> Iterator[Move]:
    for (old, new), run in itertools.groupby(_paths(before, after, phase), lambda layer: layer[1:]):
        if old != new:
            yield Move(phase=phase, layers=tuple(after.layers[i].name for i, *_ in run), old=old, new=new)


def _moved(before: Summary, after: Summary) -> int:
    """The number of layers that moved. One that moves in both phases counts once."""
    phases = before.plan.keys() & after.plan.keys()
    return len({index for phase in phases for index, old, new in _paths(before, after, phase) if old != new})


def _differing(
    read: Callable[[Summary], Mapping[str, object]], before: Summary, after: Summary
) -> list[Difference]:
    old, new = read(before), read(after)
    return [
        Difference(name=name, old=_text(old.get(name)), new=_text(new.get(name)))
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ]


def _text(value: object) -> str | None:
    if isinstance(value, list):
        return " ".join(map(str, value)) or None
    return None if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def _request(summary: Summary) -> dict[str, object]:
    stated = {key: value for key, value in as_json(summary.workload).items() if key in _REQUEST}
    return {"phases": [*summary.plan], **{f"workload.{key}": value for key, value in stated.items()}}


def _basis(summary: Summary) -> dict[str, object]:
    return {"basis": summary.prediction.basis}


def _samples(summary: Summary) -> dict[str, object]:
    assert summary.quality
    hashes = summary.build.inputs.get("samples", {}).values() if summary.build else ()  # a name may stay
    parts = f"{summary.quality.cases} of {summary.quality.data}", *(f"({x[:_HASH_DIGITS]})" for x in hashes)
    return {"samples": " ".join(parts)}


def _settings(summary: Summary) -> dict[str, object]:
    formats = {key: value for key, value in as_json(summary.workload).items() if key not in _REQUEST}
    target = {key: as_json(getattr(summary, key)) for key in ("objective", "limits", "devices", "pools")}
    return {
        "model": summary.model,
        "layers": len(summary.layers),
        **{
            f"shares of {stage.site}": [f"{share:.0%}" for share in stage.shares]
            for stages in summary.plan.values()
            for stage in stages
            if stage.shares
        },
        "draft": summary.draft and summary.draft.model,
        **dict(_flat("workload", formats)),
        **dict(_flat("", target)),
        "qplan": summary.qplan,
    }


def _provenance(summary: Summary) -> dict[str, object]:
    assert summary.build
    hashes = {name: str(digest)[:_HASH_DIGITS] for name, digest in _flat("inputs", summary.build.inputs)}
    tools = {name: release for name, release in summary.build.tools.items() if name != "qplan"}
    return {**hashes, **dict(_flat("search", summary.build.search)), **dict(_flat("tools", tools))}


def _flat(prefix: str, value: object) -> Iterator[tuple[str, object]]:
    if not isinstance(value, Mapping):
        yield prefix, value
        return
    for key, item in value.items():
        yield from _flat(f"{prefix}.{key}" if prefix else key, item)
