"""The top of an explanation: the request, the decision in a sentence, and its figures."""

from collections.abc import Callable, Iterator, Mapping

from qplan.data.plan import GROUNDS, Prediction, describe_grounds
from qplan.data.summary import Summary
from qplan.data.units import format_joules, format_seconds, format_watts
from qplan.report.document import (
    Block,
    Code,
    Items,
    Paragraph,
    Piece,
    Section,
    Text,
    Tile,
    Tiles,
    joined,
    predicted,
)
from qplan.report.sections import words
from qplan.report.size import describe_size


def subtitle(summary: Summary) -> str:
    job = summary.workload
    parts = [describe_size(summary), f"{job.stored_as} weights", *job.quantised_parts]
    if summary.generates:
        parts += [f"{job.prompt_tokens:,} prompt and " * job.reads_text + f"{job.new_tokens:,} new tokens"]
        parts += [f"context {job.max_context:,}"]
    parts += job.inputs or ()
    parts += [f"{job.concurrency:,} requests at a time"] if (job.concurrency or 1) > 1 else []
    if isinstance(objective := summary.objective, Mapping):
        objective = ", ".join(f"{weight:g} {name}" for name, weight in objective.items())
    return " · ".join([*parts, f"objective: {objective}"])


def lead(summary: Summary) -> list[Block]:
    source = describe_grounds(summary.prediction.rests_on) or GROUNDS.get(
        summary.prediction.basis, "the target"
    )
    status: Text = [" The plan was not built or run."]
    if summary.verification:
        status = [" To measure them, run ", Code("python run.py bench"), " on the device."]
    return [
        Paragraph([*_decision(summary), *_against_one_device(summary)]),
        Tiles(list(_tiles(summary))),
        Paragraph([f"These are predicted, not measured. The times rest on {source}.", *status], "aside"),
    ]


def notes(summary: Summary) -> Section | None:
    return Section("Notes", [Items([[remark] for remark in summary.remarks])]) if summary.remarks else None


def _decision(summary: Summary) -> list[Piece]:
    first, *others = (words.devices(summary, stages) for stages in summary.shown_plan.values())
    if summary.workload.image_tiles and others[0] != first:
        return ["The vision tower runs on ", *first, "; the decoder on ", *others[0], "."]
    if not others or others[0] == first:
        grouped = any(stage.devices for stages in summary.plan.values() for stage in stages)
        return ["The model runs on ", *first, ".", *[" Devices joined by + share each layer."] * grouped]
    return ["Prefill runs on ", *first, "; decode on ", *others[0], "."]


def _against_one_device(summary: Summary) -> list[Piece]:
    alone = {name: each for name, each in summary.single_device.items() if each}
    if not alone:
        return [" No device can run it alone."]
    name, ours = min(alone, key=lambda each: alone[each].latency_s), summary.prediction
    if {stage.site for stages in summary.plan.values() for stage in stages} == {name}:
        return [" No other device is predicted to be faster alone."] if len(alone) > 1 else []
    changes = [
        words.change(ours.energy_j, alone[name].energy_j, "energy"),
        words.change(ours.latency_s, alone[name].latency_s, "time"),
    ]
    over = " but over a limit" * summary.over_a_limit(alone[name])
    text: list[Piece] = [
        " Against ",
        words.device(summary, name),
        f" alone, the fastest single device{over}, ",
    ]
    text += [f"a request{' under load' * bool(ours.requests_per_s)} takes ", *joined(changes, " and ")]
    if ours.requests_per_s and (theirs := alone[name].requests_per_s):
        text += [", with ", *words.change(ours.requests_per_s, theirs, "throughput")]
    return [*text, ".", *_what_energy_includes(summary, name, alone[name])]


def _what_energy_includes(summary: Summary, name: str, alone: Prediction) -> list[Piece]:
    """Idle devices count against one device alone, which flatters a plan that puts them to work."""
    text: list[Piece] = [f" Both energies include {words.ENERGY_INCLUDES}."]
    if (own_w := summary.idle_power_w.get(name)) is None or own_w > 0.99 * alone.idle_power_w:
        return text
    if (bare_j := alone.energy_above_idle_j + own_w * alone.period_s) <= 0:
        return text
    return [
        *text,
        " Without the others' idle power, as if they were switched off, ",
        words.device(summary, name),
        " takes ",
        predicted(format_joules(bare_j)),
        "; against that, this plan takes ",
        *words.change(summary.prediction.energy_j, bare_j, "energy"),
        ".",
    ]


def _tiles(summary: Summary) -> Iterator[Tile]:
    prediction = summary.prediction

    def tile(label: str, key: str, format: Callable[[float], str], *remarks: Text) -> Iterator[Tile]:
        if (value := getattr(prediction, key)) is not None:
            limit = [[f"limit {format(summary.limits[key])}"]] if key in summary.limits else []
            ends = [predicted(format(end)) for end in prediction.interval.get(key, ())]
            within: list[Text] = [["90%: ", ends[0], " to ", ends[1]]] if ends else []
            yield Tile(label, predicted(format(value)), [*remarks, *within, *limit])

    step = prediction.per_token_s
    rate: list[Text] = [[predicted(words.decimal(1 / step)), " tokens/s"]] if step else []
    above_idle = predicted(format_joules(prediction.energy_above_idle_j))
    yield from tile("first token", "first_token_s", format_seconds)
    yield from tile("per token", "per_token_s", format_seconds, *rate)
    yield from tile(
        "latency",
        "latency_s",
        format_seconds,
        ["under load" if prediction.requests_per_s else "of one request"],
    )
    yield from tile("throughput", "requests_per_s", words.decimal, ["requests a second"])
    yield from tile("energy", "energy_j", format_joules, [above_idle, " above idle"])
    yield from tile("power", "power_w", format_watts, ["on average"])
