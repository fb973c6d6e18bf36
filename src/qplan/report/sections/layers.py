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
class AlikeLayers:
    name: str
    indices: Sequence[int]
    site: str
    score: LayerScore


def alike_layers(summary: Summary, phase: Phase) -> list[AlikeLayers]:
    """Layers on one site with the same costs, whose names differ only in their numbers."""
    alike: defaultdict[tuple[str, str, float, float], list[int]] = defaultdict(list)
    for index, layer in list(enumerate(summary.layers))[summary.first_layer(phase) :]:
        score, site = layer.score(phase), summary.stage_of(phase, index).site
        alike[re.sub(r"(?<![^\W_])\d+", "*", layer.name), site, score.flops, score.bytes].append(index)
    return [
        AlikeLayers(pattern if indices[1:] else first.name, indices, site, first.score(phase))
        for (pattern, site, _, _), indices in alike.items()
        for first in [summary.layers[indices[0]]]
    ]


def layers(summary: Summary) -> Section:
    blocks: list[Block] = [
        Paragraph(
            [
                "Each row is for one layer, on its device. DASI is the share of that device's arithmetic"
                " that its memory can keep busy. Bytes are at the precision asked for, and times leave out"
                " throttling and the transfers between stages."
            ],
            "aside",
        )
    ]
    for phase in summary.plan:
        rows = [_row(summary, each) for each in alike_layers(summary, phase)]
        title = "Decode, for each token" if phase == "decode" else phase.capitalize()
        blocks.append(Table(["layer", "index", "device", "FLOPs", "moves", "DASI", "time"], rows, title))
    every: list[list[Text]] = [
        [
            [layer.name],
            [str(index)],
            *(
                words.site(summary, summary.stage_of(p, index).site)
                if index >= summary.first_layer(p)
                else ["none"]
                for p in summary.plan
            ),
        ]
        for index, layer in enumerate(summary.layers)
    ]
    blocks.append(Table(["layer", "index", *summary.plan], every, "Every layer, in order", folded=True))
    return Section("Layers", blocks, "predicted")


def _row(summary: Summary, alike: AlikeLayers) -> list[Text]:
    indices, score = [str(index) for index in alike.indices], alike.score
    dasi, seconds = score.dasi.get(alike.site), score.seconds.get(alike.site)
    return [
        [alike.name + (f" ×{len(indices)}" if indices[1:] else "")],
        [", ".join(indices) if len(indices) <= _LISTED else f"{indices[0]}, {indices[1]} … {indices[-1]}"],
        words.site(summary, alike.site),
        [words.decimal(score.flops)],
        [predicted(format_bytes(score.bytes))],
        [] if dasi is None else [predicted(f"{dasi:.3f}")],
        [] if seconds is None else [predicted(format_seconds(seconds))],
    ]
