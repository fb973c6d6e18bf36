"""Explains a plan: one document, made from a summary, and drawn as a page or as text.

Each way of drawing has a library of its own, which is imported only when it is used.
"""

from qplan import __version__
from qplan.data.summary import Summary
from qplan.data.text import visible


def as_page(summary: Summary) -> str:
    from qplan import templates
    from qplan.report.chart import lay_out
    from qplan.report.sections import compose

    document = compose(summary)
    return templates.render(
        "page.html", document=document, lay_out=lay_out, visible=visible, qplan=__version__
    )


def as_text(summary: Summary, width: int = 100, styled: bool = False) -> str:
    from qplan.report import terminal
    from qplan.report.sections import compose

    return terminal.draw(compose(summary), width, styled)
