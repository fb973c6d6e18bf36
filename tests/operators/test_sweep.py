"""A seeded share of the sweep, and that the sweep can tell a wrong result from a right one."""

import collections
import os
import random
import re
import subprocess
import sys

import pytest
from harness import DEVICES, ROOT

from operators import sweep, table
from operators.batch import Verdict, verdicts_on
from operators.database import calls_of, is_ordinary, pairs
from operators.results import Results
from qplan.passes import lower
from qplan.passes.canonical import expansions
from qplan.passes.ops import aten

SHARE = 40  # of the float32 operators; they run at the other types too


def test_a_share_of_the_database_is_right_or_refused_by_name(tmp_path):
    names = random.Random(0).sample([name for name, _ in pairs(["float32"]) if is_ordinary(name)], SHARE)
    options = ["--only", "|".join(map(re.escape, names)), "--samples", "2", "--results", tmp_path]
    path = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "operators", *options]  # it forks, which engines' threads do not survive
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for record in Results(tmp_path).records([(name, "float32") for name in names], DEVICES):
        assert record.standing == "right" or table.lists(record.name), record.name


def test_a_sweep_resumes_with_what_is_missing_or_at_fault_and_says_what_ran(tmp_path):
    results, (first, second, third, *_) = Results(tmp_path), calls_of("add", "float32")
    results.add({(first, "onnx"): Verdict("failed"), (second, "onnx"): Verdict("wrong")})
    results.add({(first, "onnx"): Verdict()})
    records = results.records([("add", "float32")], ["onnx"])
    assert sweep.due(records, 3, "changed") == [[second, third]]
    assert f"| float32 | ONNX Runtime | 2 of {records[0].total} | 1 | 0 | 0 | 0 | 1 | 0 |" in table.text(
        records
    )


def outcomes(*names):
    """Of each operator's first sample, all in one model."""
    calls = [calls_of(name, "float32")[0] for name in names]
    verdicts = collections.ChainMap(*verdicts_on(calls, ["onnx"]))
    return [verdicts[call, "onnx"].outcome for call in calls]


def test_a_formula_that_loses_small_values_is_wrong(monkeypatch):
    assert outcomes("sin", "log1p", "svd") == ["right", "right", "refused"]
    monkeypatch.setitem(expansions._REAL, aten.log1p.default, lambda x: (x + 1).log())
    assert outcomes("sin", "log1p") == ["right", "wrong"]


def test_an_index_that_is_not_checked_is_wrong(monkeypatch):
    assert outcomes("gather") == ["right"]
    wrapping = lambda x, dim, index, _: x.gather(dim, index % x.shape[dim])  # noqa: E731
    monkeypatch.setitem(expansions._REAL, aten.gather.default, wrapping)
    assert outcomes("gather", "index_select") == ["wrong", "right"]  # the other's error does not hide it


@pytest.mark.parametrize("rule", [lambda b, node: 1 / 0, lambda b, node: b.op("NoSuch", b.get(node.args[0]))])
def test_a_traceback_or_a_stage_that_does_not_load_is_no_refusal(rule, monkeypatch):
    monkeypatch.setitem(lower.RULES, aten.sin.default, rule)
    assert outcomes("sin", "cos") == ["failed", "right"]
