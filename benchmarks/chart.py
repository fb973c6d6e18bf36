"""A chart of KL divergence against bytes, as SVG."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

Points = Mapping[str, tuple[float, float]]  # by label: MiB and nats


def draw(path: Path, title: str, series: Mapping[str, Points]) -> None:
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel="weights, MiB", ylabel="KL from fp32, nats", yscale="log")
    for (name, points), style in zip(series.items(), ("o", "s"), strict=True):
        axes.plot(*zip(*points.values(), strict=True), style, label=name)
        for label, point in points.items():
            axes.annotate(label, point, xytext=(5, 4), textcoords="offset points", fontsize=8)
    axes.yaxis.set_major_locator(mpl.ticker.LogLocator(subs=(1, 2, 3, 5, 7)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    axes.margins(0.1)
    axes.grid(alpha=0.3)
    axes.legend()
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "qplan"}):
        figure.savefig(path, metadata={"Date": None})
