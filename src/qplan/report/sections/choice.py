"""Why this plan: the others that were weighed, the devices left idle, and the plans over a limit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from qplan.data.units import format_joules, format_seconds
from qplan.report.document import (
    Block,
    Items,
    Keyed,
    Paragraph,
    Plot,
    Point,
    Row,
    Scale,
    Section,
    Table,
    Text,
    counted,
    joined,
    predicted,
)
from qplan.report.record import Alternative, Prediction, Record
from qplan.report.sections import words

_CHOSEN = Keyed("chosen", "ink", "ring", hollow=True)
_EFFICIENT = Keyed("on the front", "quiet", "dot")
_ALONE = Keyed("one device alone", "quiet", "square")
_REJECTED = Keyed("over a limit", "alarm", "cross")


def front(record: Record) -> Section:
    head = ["plan", _time_name(record), "energy"]
    blocks: list[Block] = [Row([_plot(record), Table(head, list(_rivals(record)))])]
    if len(record.devices) > 1:
        blocks.append(Paragraph([f"Each energy includes {words.ENERGY_INCLUDES}."], "aside"))
    if len(record.front) > 1:
        rows = [
            _row(
                record, [*words.options(each.plan), " (chosen)" * (each.plan == record.plan)], each.prediction
            )
            for each in record.front
        ]
        title = f"The {len(rows)} plans on the front, and the options that pin them"
        blocks.append(Table(head, rows, title, folded=True))
    return Section("Energy against time", blocks, "predicted")


def unused(record: Record) -> Section | None:
    items: list[Text] = [
        [words.device(record, name), f" is unused: {why}"] for name, why in record.unused.items()
    ]
    return Section("Why a device is unused", [Items(items)], "predicted") if items else None


def rejected(record: Record) -> Section | None:
    if not record.rejected:
        none = Paragraph(["None: the best plan found meets the limits."])
        return Section("Rejected plans", [none], "predicted") if record.limits.keys() - {"kl"} else None
    rows = [
        [words.options(each.plan), *_cells(record, each.prediction), ["; ".join(each.missed)]]
        for each in record.rejected
    ]
    blocks: list[Block] = [
        Paragraph(["The search ranked these above the chosen plan, but each misses a limit."], "aside"),
        Table(["plan", _time_name(record), "energy", "why"], rows),
    ]
    return Section("Rejected plans", blocks, "predicted")


def _time_name(record: Record) -> str:
    return "time between requests" if record.objective == "throughput" else "latency"


def _time_s(record: Record, prediction: Prediction) -> float:
    """What the search weighed against energy."""
    rate = prediction.requests_per_s
    return 1 / rate if rate and record.objective == "throughput" else prediction.latency_s


def _cells(record: Record, prediction: Prediction) -> list[Text]:
    return [
        [predicted(format_seconds(_time_s(record, prediction)))],
        [predicted(format_joules(prediction.energy_j))],
    ]


def _alone(record: Record, name: str) -> Keyed:
    return replace(_ALONE, text=f"{name} alone", paint=words.paint(record, name))


def _row(record: Record, label: Text, prediction: Prediction) -> list[Text]:
    over: Text = [" ", _REJECTED] if record.over_a_limit(prediction) else []
    return [[*label, *over], *_cells(record, prediction)]


def _rivals(record: Record) -> Iterator[Sequence[Text]]:
    """The chosen plan, the ends of the front where they are new, and each device alone."""
    yield _row(record, [_CHOSEN, " ", *words.options(record.plan)], record.prediction)
    if record.front:
        fastest = min(record.front, key=lambda each: _time_s(record, each.prediction))
        leanest = min(record.front, key=lambda each: each.prediction.energy_j)
        ends = {"fastest": fastest, "least energy": leanest}
        for name, each in ({"fastest, least energy": fastest} if fastest is leanest else ends).items():
            if each.plan != record.plan and each.prediction not in record.single_device.values():
                label: Text = [replace(_EFFICIENT, text=name), " ", *words.options(each.plan)]
                yield _row(record, label, each.prediction)
    for name, alone in record.single_device.items():
        if alone:
            yield _row(record, [_alone(record, name)], alone)
        else:
            yield [[replace(_alone(record, name), hollow=True), " cannot run it"], [], []]


def _plot(record: Record) -> Plot:
    def point(prediction: Prediction, key: Keyed, name: str, label: str = "") -> Point:
        seconds, joules = _time_s(record, prediction), prediction.energy_j
        tip = f"{name}: ~{format_seconds(seconds)}, ~{format_joules(joules)}"
        return Point(seconds, joules, replace(key, text=tip), label)

    def points(plans: Sequence[Alternative], key: Keyed) -> list[Point]:
        return [point(each.prediction, key, " ".join(words.pins(each.plan))) for each in plans]

    passing = points([each for each in record.front if not each.missed], _EFFICIENT)
    over = points([each for each in record.front if each.missed], _REJECTED)
    corners = sorted((each.x, each.y) for each in (*passing, *over))
    # The chosen plan may lie just behind the front.
    corners = [(x, y) for x, y in corners if not any(a < x and b < y for a, b in corners)]
    over += points([each for each in record.rejected if each not in record.front], _REJECTED)
    singles = [
        point(alone, _alone(record, name), f"{name} alone", name)
        for name, alone in record.single_device.items()
        if alone
    ]
    chosen = point(record.prediction, _CHOSEN, "chosen", "chosen")
    every = [*passing, *over, *singles, chosen]
    xs, ys = [each.x for each in every], [each.y for each in every]
    keys = [(_CHOSEN, every), (_EFFICIENT, passing), (_ALONE, singles), (_REJECTED, over)]
    return Plot(
        (),
        Scale(_time_name(record), min(xs), max(xs), format_seconds),
        Scale("energy of a request", min(ys), max(ys), format_joules),
        corners,
        every,
        f"Predicted energy against {_time_name(record)}, for {counted(len(corners), 'plan')} on the front"
        f" and {counted(len(singles), 'single device')}; {chosen.key.text}.",
        [joined(([key] for key, shown in keys if shown), "  ")],
        paint="quiet",
        height_px=250,
    )
