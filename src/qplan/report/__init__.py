"""Explains a plan: one document, made from a summary, and drawn as a page or as text."""

from qplan import __version__, templates
from qplan.data.summary import Summary
from qplan.data.text import visible
from qplan.report import terminal
from qplan.report.chart import lay_out
from qplan.report.reading import read_summary
from qplan.report.sections import compose

__all__ = ["as_page", "as_text", "read_summary"]


def as_page(summary: Summary) -> str:
    document = compose(summary)
    return templates.render(
        "page.html", document=document, lay_out=lay_out, visible=visible, qplan=__version__
    )


def as_text(summary: Summary, width: int = 100, styled: bool = False) -> str:
    return terminal.draw(compose(summary), width, styled)
