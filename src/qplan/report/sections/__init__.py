"""What an explanation says, in order."""

from qplan.data.summary import Summary
from qplan.report.document import Document
from qplan.report.sections import choice, evidence, layers, overview, placement, resources, roofline

_SECTIONS = (
    placement.placement,
    choice.front,
    choice.unused,
    choice.rejected,
    roofline.rooflines,
    resources.memory,
    resources.temperature,
    placement.draft,
    evidence.verification,
    evidence.trials,
    evidence.quality,
    overview.notes,
    layers.layers,
)


def compose(summary: Summary) -> Document:
    sections = [section for make in _SECTIONS if (section := make(summary))]
    return Document(summary.model, overview.subtitle(summary), overview.lead(summary), sections)
