"""A roofline for each device, with each phase's layers under it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from qplan.data.groups import devices_of
from qplan.data.summary import Phase, Summary
from qplan.report.document import (
    Block,
    Keyed,
    Paragraph,
    Plot,
    Point,
    Row,
    Scale,
    Section,
    Shape,
    Text,
    joined,
    predicted,
)
from qplan.report.sections import words
from qplan.report.sections.layers import AlikeLayers, alike_layers

_SHAPES: Mapping[Phase, Shape] = {"prefill": "dot", "forward": "dot", "decode": "diamond"}
_PAST_RIDGE = 4  # the roof shows at least this many times either side of its ridge

_Rows = Mapping[Phase, Sequence[AlikeLayers]]


def rooflines(summary: Summary) -> Section | None:
    roofs = {
        name: (device.peak_flops, device.bandwidth_bytes_s)
        for name, device in summary.devices.items()
        if device.peak_flops
    }
    if not roofs:
        return None
    rows = {phase: alike_layers(summary, phase) for phase in summary.plan}
    points = {name: list(_points(summary, rows, name, *roof)) for name, roof in roofs.items()}

    # One pair of axes serves every device, so that they compare at a glance.
    every = [point for each in points.values() for point in each]
    xs = [point.x for point in every]
    xs += [peak / rate * side for peak, rate in roofs.values() for side in (1 / _PAST_RIDGE, _PAST_RIDGE)]
    across = Scale("FLOPs per byte", min(xs), max(xs), words.decimal)
    lines = {
        name: [(across.low, across.low * rate), (peak / rate, peak), (across.high, peak)]
        for name, (peak, rate) in roofs.items()
    }
    ys = [*(point.y for point in every), *(y for line in lines.values() for _, y in line)]
    up = Scale("FLOP/s", min(ys), max(ys), words.decimal)

    plots = []
    for name in sorted(roofs, key=summary.unused.__contains__):
        (peak, rate), device = roofs[name], summary.devices[name]
        roof = f"{words.decimal(peak, 'FLOP/s')} · {words.decimal(rate, 'B/s')}"
        plots.append(
            Plot(
                [words.device(summary, name), " (unused)" * (name in summary.unused)],
                replace(across, title=f"{across.title}; ridge at {words.decimal(peak / rate)}"),
                up,
                lines[name],
                sorted(points[name], key=lambda point: not point.key.hollow),
                f"The roofline of {name}: {roof}.",
                [[device.preset or device.kind], [roof], *_bounds(rows, name)],
                words.paint(summary, name),
            )
        )
    keys: list[Text] = [[Keyed(phase, "ink", _SHAPES[phase])] for phase in summary.plan]
    keys += [[Keyed("runs elsewhere", "ink", "dot", hollow=True)]] * any(point.key.hollow for point in every)
    advice = "Under the slope a layer waits for memory; under the flat, for arithmetic. Shares are of time."
    if any(not row.score.flops for each in rows.values() for row in each):
        advice += " Layers with no arithmetic are not drawn."
    blocks: list[Block] = [Paragraph(joined(keys, "  "), "aside"), Row(plots), Paragraph([advice], "aside")]
    if roofless := [[words.device(summary, name)] for name in summary.devices if name not in roofs]:
        blocks.append(
            Paragraph([f"No peak rate at {summary.workload.weights}: ", *joined(roofless)], "aside")
        )
    return Section("Rooflines", blocks, "predicted")


def _points(summary: Summary, rows: _Rows, name: str, peak: float, rate: float) -> Iterator[Point]:
    drawn = set()
    for phase, each in rows.items():
        for row in sorted(each, key=lambda row: name not in devices_of(row.site)):
            flops, dasi, seconds = (
                row.score.flops,
                row.score.dasi.get(name),
                row.score.seconds.get(name),
            )
            if not (flops and dasi and seconds) or (phase, flops, dasi, seconds) in drawn:
                continue
            drawn.add((phase, flops, dasi, seconds))
            # DASI counts the bytes that this device holds, but says nothing past the ridge.
            intensity = dasi * peak / rate if dasi < 1 else max(peak / rate, flops / max(1, row.score.bytes))
            tip = f"{row.name}, {phase}: ~{words.decimal(flops / seconds, 'FLOP/s')}"
            key = Keyed(
                tip, words.paint(summary, name), _SHAPES[phase], hollow=name not in devices_of(row.site)
            )
            yield Point(intensity, flops / seconds, key)


def _bounds(rows: _Rows, name: str) -> Iterator[Text]:
    """For each phase that runs here, the share of its time in layers under the slope."""
    for phase, each in rows.items():
        here = [row for row in each if name in devices_of(row.site)]
        times = [
            (row.score.dasi.get(name, 0), row.score.seconds.get(name, 0) * len(row.indices)) for row in here
        ]
        if total := sum(seconds for _, seconds in times):
            waiting = sum(seconds for dasi, seconds in times if dasi < 1) / total
            bound = "memory" if waiting >= 0.5 else "compute"
            share = predicted(words.percent(max(waiting, 1 - waiting)))
            yield [f"{phase}: ", share, f" {bound}-bound"]
