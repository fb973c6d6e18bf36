"""Why this plan: the others that were weighed, the devices left idle, and the plans over a limit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from qplan.data.plan import Prediction
from qplan.data.summary import AlternativeSummary, Summary
from qplan.data.text import counted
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
    joined,
    predicted,
)
from qplan.report.sections import words

_CHOSEN = Keyed("chosen", "ink", "ring", hollow=True)
_EFFICIENT = Keyed("on the front", "quiet", "dot")
_ALONE = Keyed("one device alone", "quiet", "square")
_REJECTED = Keyed("over a limit", "alarm", "cross")


def front(summary: Summary) -> Section:
    head = ["plan", _time_name(summary), "energy"]
    blocks: list[Block] = [Row([_plot(summary), Table(head, list(_rivals(summary)))])]
    if len(summary.devices) > 1:
        blocks.append(Paragraph([f"Each energy includes {words.ENERGY_INCLUDES}."], "aside"))
    if len(summary.front) > 1:
        rows = [
            _row(
                summary,
                [*words.options(each.plan), " (chosen)" * (each.plan == summary.plan)],
                each.prediction,
            )
            for each in summary.front
        ]
        title = f"The {len(rows)} plans on the front, and the options that pin them"
        blocks.append(Table(head, rows, title, folded=True))
    return Section("Energy against time", blocks, "predicted")


def unused(summary: Summary) -> Section | None:
    items: list[Text] = [
        [words.device(summary, name), f" is unused: {why}"] for name, why in summary.unused.items()
    ]
    return Section("Why a device is unused", [Items(items)], "predicted") if items else None


def rejected(summary: Summary) -> Section | None:
    if not summary.rejected:
        none = Paragraph(["None: the best plan found meets the limits."])
        return Section("Rejected plans", [none], "predicted") if summary.limits.keys() - {"kl"} else None
    rows = [
        [words.options(each.plan), *_cells(summary, each.prediction), ["; ".join(each.missed)]]
        for each in summary.rejected
    ]
    blocks: list[Block] = [
        Paragraph(["The search ranked these above the chosen plan, but each misses a limit."], "aside"),
        Table(["plan", _time_name(summary), "energy", "why"], rows),
    ]
    return Section("Rejected plans", blocks, "predicted")


def _time_name(summary: Summary) -> str:
    return "time between requests" if summary.objective == "throughput" else "latency"


def _time_s(summary: Summary, prediction: Prediction) -> float:
    """What the search weighed against energy."""
    rate = prediction.requests_per_s
    return 1 / rate if rate and summary.objective == "throughput" else prediction.latency_s


def _cells(summary: Summary, prediction: Prediction) -> list[Text]:
    return [
        [predicted(format_seconds(_time_s(summary, prediction)))],
        [predicted(format_joules(prediction.energy_j))],
    ]


def _alone(summary: Summary, name: str) -> Keyed:
    return replace(_ALONE, text=f"{name} alone", paint=words.paint(summary, name))


def _row(summary: Summary, label: Text, prediction: Prediction) -> list[Text]:
    over: Text = [" ", _REJECTED] if summary.over_a_limit(prediction) else []
    return [[*label, *over], *_cells(summary, prediction)]


def _rivals(summary: Summary) -> Iterator[Sequence[Text]]:
    """The chosen plan, the ends of the front where they are new, and each device alone."""
    yield _row(summary, [_CHOSEN, " ", *words.options(summary.plan)], summary.prediction)
    if summary.front:
        fastest = min(summary.front, key=lambda each: _time_s(summary, each.prediction))
        leanest = min(summary.front, key=lambda each: each.prediction.energy_j)
        ends = {"fastest": fastest, "least energy": leanest}
        for name, each in ({"fastest, least energy": fastest} if fastest is leanest else ends).items():
            if each.plan != summary.plan and each.prediction not in summary.single_device.values():
                label: Text = [replace(_EFFICIENT, text=name), " ", *words.options(each.plan)]
                yield _row(summary, label, each.prediction)
    for name, alone in summary.single_device.items():
        if alone:
            yield _row(summary, [_alone(summary, name)], alone)
        else:
            yield [[replace(_alone(summary, name), hollow=True), " cannot run it"], [], []]


def _plot(summary: Summary) -> Plot:
    def point(prediction: Prediction, key: Keyed, name: str, label: str = "") -> Point:
        seconds, joules = _time_s(summary, prediction), prediction.energy_j
        tip = f"{name}: ~{format_seconds(seconds)}, ~{format_joules(joules)}"
        return Point(seconds, joules, replace(key, text=tip), label)

    def points(plans: Sequence[AlternativeSummary], key: Keyed) -> list[Point]:
        return [point(each.prediction, key, " ".join(words.pins(each.plan))) for each in plans]

    passing = points([each for each in summary.front if not each.missed], _EFFICIENT)
    over = points([each for each in summary.front if each.missed], _REJECTED)
    corners = sorted((each.x, each.y) for each in (*passing, *over))
    # The chosen plan may lie just behind the front.
    corners = [(x, y) for x, y in corners if not any(a < x and b < y for a, b in corners)]
    over += points([each for each in summary.rejected if each not in summary.front], _REJECTED)
    singles = [
        point(alone, _alone(summary, name), f"{name} alone", name)
        for name, alone in summary.single_device.items()
        if alone
    ]
    chosen = point(summary.prediction, _CHOSEN, "chosen", "chosen")
    every = [*passing, *over, *singles, chosen]
    xs, ys = [each.x for each in every], [each.y for each in every]
    keys = [(_CHOSEN, every), (_EFFICIENT, passing), (_ALONE, singles), (_REJECTED, over)]
    return Plot(
        (),
        Scale(_time_name(summary), min(xs), max(xs), format_seconds),
        Scale("energy of a request", min(ys), max(ys), format_joules),
        corners,
        every,
        f"Predicted energy against {_time_name(summary)}, for {counted(len(corners), 'plan')} on the front"
        f" and {counted(len(singles), 'single device')}; {chosen.key.text}.",
        [joined(([key] for key, shown in keys if shown), "  ")],
        paint="quiet",
        height_px=250,
    )
