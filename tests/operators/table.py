"""Writes a sweep's counts, and the operators that it found refused, into the manual."""

import functools
import re
from collections import Counter, defaultdict

from harness import ROOT

from operators.database import DTYPES, is_ordinary

PAGE = ROOT / "docs/operators.md"
_SPAN = re.compile(r"(?<=<!-- sweep -->\n).*(?=<!-- end of sweep -->)", re.DOTALL)
_TITLES = {"onnx": "ONNX Runtime", "openvino": "OpenVINO", "tvm": "TVM"}
_STANDINGS = ("right", "partly refused", "refused", "wrong", "failed")


def write(records):
    PAGE.write_text(_SPAN.sub(lambda _: text(records), PAGE.read_text()))


@functools.cache
def lists(name):
    """Whether the manual says that it is refused anywhere."""
    return f"`{name.removeprefix('nn.functional.')}`" in _SPAN.search(PAGE.read_text())[0]


def text(records):
    records = [record for record in records if record.total]
    ordinary = [x for x in records if x.verdicts and x.dtype == "float32" and is_ordinary(x.name)]
    parts = _shares(ordinary), _exceptions(ordinary), _counts(records), _coverage(records)
    return "\n\n".join("\n".join(lines) for lines in parts) + "\n"


def _table(heads, rows):
    return [
        f"| {' | '.join(heads)} |",
        "|---" * len(heads) + "|",
        *(f"| {' | '.join(map(str, row))} |" for row in rows),
    ]


def _shares(ordinary):
    rows = []
    for backend, title in _TITLES.items():
        own = [each.standing == "right" for each in ordinary if each.backend == backend]
        rows.append((title, len(own), f"{sum(own)} ({sum(own) / max(len(own), 1):.1%})"))
    return _table(("back end", "ordinary float32 operators", "right on every sample run"), rows)


def _exceptions(ordinary):
    where, groups = defaultdict(list), defaultdict(list)
    for each in ordinary:
        where[each.standing, each.name].append(_TITLES[each.backend])
    for (how, name), titles in sorted(where.items()):
        if how != "right":
            short = name.removeprefix("nn.functional.")
            groups[how, "all" if len(titles) == len(_TITLES) else ", ".join(titles)].append(f"`{short}`")
    rows = [(*key, ", ".join(names)) for key, names in sorted(groups.items())]
    return _table(("ordinary float32 operators that are", "on", "names"), rows)


def _counts(records):
    rows = []
    for dtype in DTYPES:
        for backend, title in _TITLES.items():
            own = [each for each in records if (each.dtype, each.backend) == (dtype, backend)]
            counts = Counter(each.standing for each in own if each.verdicts)
            samples = f"{sum(len(each.verdicts) for each in own)} of {sum(each.total for each in own)}"
            rows.append((dtype, title, samples, counts.total(), *(counts[key] for key in _STANDINGS)))
    return _table(("type", "back end", "samples run", "operators", *_STANDINGS), rows)


def _coverage(records):
    short = [len(record.verdicts) for record in records if len(record.verdicts) < record.total]
    lines = ["Every sample ran on every back end."]
    if short:
        lines = [
            f"Of {len(records)} combinations of an operator, a type and a back end,"
            f" {len(records) - len(short)} ran on all their samples, and the rest on at least {min(short)}.",
            "More samples can only move an operator out of *right*.",
        ]
    if (versions := len({x["source"] for record in records for x in record.verdicts.values()})) > 1:
        lines.append(f"The results come from {versions} successive versions of the source.")
    return lines
