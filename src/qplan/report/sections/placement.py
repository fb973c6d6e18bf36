"""Which layers run where in each phase, and what passes between the phases."""

from itertools import groupby

from qplan.data.saved import DRAFT_FOLDER
from qplan.data.summary import Stage, Summary
from qplan.data.text import counted
from qplan.data.units import format_bytes, format_seconds
from qplan.report.document import (
    Block,
    Hyperlink,
    Lane,
    Lanes,
    LaneSegment,
    Paragraph,
    Piece,
    Section,
    Text,
    joined,
    measured,
    predicted,
)
from qplan.report.sections import words

_RULED = 100  # more layers than this are too narrow to rule
_MOVES = 4  # named in the hand-over


def placement(summary: Summary) -> Section:
    prediction = summary.prediction

    def lanes(phase: str, request: str, seconds: float | None) -> Lanes:
        count = len(summary.layers)
        return Lanes(
            [
                _lane(summary, stage, *member)
                for stage in summary.shown_plan[phase]
                for member in zip(stage.members, stage.shares or (1.0,), strict=True)
            ],
            phase.capitalize(),
            [request, predicted(format_seconds(seconds or 0))],
            cells=count if count <= _RULED else 1,
        )

    blocks: list[Block]
    if tiles := summary.workload.image_tiles:
        blocks = [
            lanes("vision", f"an image of {counted(tiles, 'tile')} in ", _tower_s(summary)),
            Paragraph(["The tower runs once for each tile, and not at all for a prompt of text."], "aside"),
            lanes("prefill", f"{words.prompt(summary)}; with the image, ", prediction.first_token_s),
            lanes("decode", "each new token in ", prediction.per_token_s),
        ]
    elif summary.generates:
        blocks = [
            lanes("prefill", f"{words.prompt(summary)} in ", prediction.first_token_s),
            _handover(summary),
            lanes("decode", "each new token in ", prediction.per_token_s),
        ]
    else:
        blocks = [lanes("forward", "one pass in ", prediction.latency_s)]
    return Section("Where the layers run", blocks)


def draft(summary: Summary) -> Section | None:
    if not (small := summary.draft):
        return None
    stages = [stage for stages in small.plan.values() for stage in stages]
    size = predicted(format_bytes(sum(small.prediction.memory_bytes.values())))
    text: list[Piece] = [
        f"{small.model} proposes tokens",
        *[" on ", *words.devices(summary, stages)] * bool(stages),
    ]
    text += [", in ", predicted(format_seconds(small.prediction.per_token_s or 0)), " each. It takes ", size]
    text += [" of memory. The times and energy above are for the main model alone."]
    if small.quality and small.quality.kl is not None:
        text += [" Its KL divergence from fp32 is ", measured(f"{small.quality.kl:.3g} nats"), "."]
    if summary.verification:  # only a bundle has one
        text += [" It has ", Hyperlink("its own report", f"./{DRAFT_FOLDER}/report.html"), "."]
    return Section("Draft model", [Paragraph(text)])


def _tower_s(summary: Summary) -> float:
    """Of its layers alone, without transfers."""
    return sum(
        summary.layers[index].score("prefill").seconds.get(stage.device, 0)
        for stage in summary.shown_plan["vision"]
        for index in stage.layers
    )


def _lane(summary: Summary, stage: Stage, device: str, share: float) -> Lane:
    """Each member of a group has one, along the same layers."""
    start, stop, count = stage.layers.start, stage.layers.stop, len(summary.layers)
    static = ", static shapes" if summary.devices[stage.device].static_shapes else ""
    span = "the whole model" if stop - start == count else words.span(start, stop)
    group = f", in the group {stage.site}" if stage.devices else ""
    ends = " → ".join(summary.layers[index].name for index in sorted({start, stop - 1}))
    return Lane(
        [words.device(summary, device)],
        [LaneSegment(start / count, (stop - start) / count, words.paint(summary, device))],
        [f"{words.percent(share)} of {span}" if stage.devices else span],
        [f"{stage.backend}{static}{group} · {ends}"],
    )


def _handover(summary: Summary) -> Paragraph:
    seconds = summary.prediction.handover_s
    if edge := summary.first_layer("decode"):
        once = (
            f"The encoder ({words.span(0, edge)}) runs once. The decoder's stages keep its keys and values."
        )
        return Paragraph([once], "aside")
    if summary.plan["prefill"] == summary.plan["decode"] and not seconds:
        return Paragraph(["No hand-over: decode finds the prompt's cache where prefill left it."], "aside")

    def ends(layer: int) -> tuple[Stage, Stage]:
        return summary.stage_of("prefill", layer), summary.stage_of("decode", layer)

    moves: list[Text] = []
    for (source, sink), run in groupby(range(len(summary.layers)), ends):
        first, *rest = run
        layers = words.span(first, first + 1 + len(rest))
        if source.device != sink.device:
            way: Text = [words.device(summary, source.device), " → ", words.device(summary, sink.device)]
            moves.append([*way, f" ({layers})"])
        elif source.backend != sink.backend:
            moves.append(
                [f"{source.backend} → {sink.backend} on ", words.device(summary, sink.device), f" ({layers})"]
            )
    if len(moves) > _MOVES + 1:
        moves[_MOVES:] = [[f"and {len(moves) - _MOVES} more"]]
    text: list[Piece] = ["Hand-over: the prompt's cache passes to the decode stages in "]
    text += [predicted(format_seconds(seconds)), ", which counts towards the time per token."]
    text += [" What changes place: ", *joined(moves), "."] if moves else []
    if twice := sum(parts.get("second_copy", 0) for parts in summary.memory.values()):
        text += [" Stages that share layers on one device hold ", predicted(format_bytes(twice)), " twice."]
    return Paragraph(text, "callout")
