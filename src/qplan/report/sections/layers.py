"""What each layer costs. Blocks repeat, so layers that are alike share a row."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from qplan.data.plan import LayerScore
from qplan.data.summary import Phase, Summary
from qplan.data.units import format_bytes, format_seconds
from qplan.report.document import Block, Paragraph, Section, Table, Text, predicted
from qplan.report.sections import words

_LISTED = 3


@dataclass(frozen=True)
class Group:
    name: str
    indices: Sequence[int]
    device: str
    score: LayerScore


def groups(summary: Summary, phase: Phase) -> list[Group]:
    """Layers on one device with the same costs, whose names differ only in their numbers."""
    alike: defaultdict[tuple[str, str, float, float], list[int]] = defaultdict(list)
    for index, layer in list(enumerate(summary.layers))[summary.first_layer(phase) :]:
        score, device = layer.score(phase), summary.stage_of(phase, index).device
        alike[re.sub(r"(?<![^\W_])\d+", "*", layer.name), device, score.flops, score.bytes].append(index)
    return [
        Group(pattern if indices[1:] else first.name, indices, device, first.score(phase))
        for (pattern, device, _, _), indices in alike.items()
        for first in [summary.layers[indices[0]]]
    ]


def layers(summary: Summary) -> Section:
    blocks: list[Block] = [
        Paragraph(
            [
                "Each row is for one layer, on its device. DASI is the share of that device's arithmetic"
                " that its memory can keep busy. Bytes are at the precision asked for, and times leave out"
                " transfers and throttling."
            ],
            "aside",
        )
    ]
    for phase in summary.plan:
        rows = [_row(summary, group) for group in groups(summary, phase)]
        title = "Decode, for each token" if phase == "decode" else phase.capitalize()
        blocks.append(Table(["layer", "index", "device", "FLOPs", "moves", "DASI", "time"], rows, title))
    every: list[list[Text]] = [
        [
            [layer.name],
            [str(index)],
            *(
                [
                    words.device(summary, summary.stage_of(p, index).device)
                    if index >= summary.first_layer(p)
                    else "none"
                ]
                for p in summary.plan
            ),
        ]
        for index, layer in enumerate(summary.layers)
    ]
    blocks.append(Table(["layer", "index", *summary.plan], every, "Every layer, in order", folded=True))
    return Section("Layers", blocks, "predicted")


def _row(summary: Summary, group: Group) -> list[Text]:
    indices, score = [str(index) for index in group.indices], group.score
    dasi, seconds = score.dasi.get(group.device), score.seconds.get(group.device)
    return [
        [group.name + (f" ×{len(indices)}" if indices[1:] else "")],
        [", ".join(indices) if len(indices) <= _LISTED else f"{indices[0]}, {indices[1]} … {indices[-1]}"],
        [words.device(summary, group.device)],
        [words.decimal(score.flops)],
        [predicted(format_bytes(score.bytes))],
        [] if dasi is None else [predicted(f"{dasi:.3f}")],
        [] if seconds is None else [predicted(format_seconds(seconds))],
    ]
