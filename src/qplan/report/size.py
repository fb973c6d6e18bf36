"""A model's size as its user knows it: in blocks, of which each is usually two of qplan's layers."""

import re
from collections import defaultdict
from collections.abc import Iterable

from qplan.data.summary import Summary, Trial
from qplan.data.text import counted

_NUMBERED = re.compile(r"(.+?\.\d+)(?=\.|$)(.*)")  # a module of a list, and the path within it


def describe_size(summary: Summary) -> str:
    """As in "32 blocks, cut at 65 places"."""
    layers = len(summary.layers)
    blocks = count_blocks(layer.name.partition("#")[0] for layer in summary.layers)
    if not blocks or layers == 1:
        return counted(layers, "layer")
    return f"{counted(blocks, 'block')}, cut at {counted(layers - 1, 'place')}"


def describe_sample(summary: Summary, trial: Trial) -> str:
    """What a trial ran, to follow "over"."""
    if trial.layers_tried == len(summary.layers):
        return "the whole model"
    return f"{counted(trial.layers_tried, 'layer')} and scaled to the whole model"


def count_blocks(paths: Iterable[str]) -> int:
    """The outermost numbered modules, as `layers.3`. Where those repeat a module inside, it is the block."""
    found: defaultdict[str, set[str]] = defaultdict(set)
    for match in filter(None, map(_NUMBERED.match, paths)):
        found[match[1]].add(match[2])
    # `classifier.1` without a `classifier.0` is one module among others, and no stack.
    inside = {name: own for name, own in found.items() if f"{name.rpartition('.')[0]}.0" in found}
    nested = {_pattern(name) for name, own in inside.items() if len({*map(_pattern, own)}) < len(own)}
    return sum(max(1, count_blocks(own)) if _pattern(name) in nested else 1 for name, own in inside.items())


def _pattern(path: str) -> str:
    return re.sub(r"\d+", "*", path)
