"""--input, and the expressions of dynamic sizes."""

import contextlib
import math
import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qplan.backends.common.sizes import evaluate
from qplan.data.inputs import DTYPES, Axis, Input, parse_inputs
from qplan.errors import QplanError

ranges = st.lists(st.integers(1, 30), min_size=3, max_size=3).map(sorted).filter(lambda r: r[0] < r[2])
shapes = st.lists(st.integers(1, 30) | ranges, max_size=5).map(
    lambda dims: tuple(
        d if isinstance(d, int) else Axis(f"a{i}", d[0], d[2], d[1], math.gcd(d[2] - d[0], d[1] - d[0]))
        for i, d in enumerate(dims)
    )
)


@given(st.builds(Input, st.just("x"), st.sampled_from(DTYPES), shapes))
def test_an_input_reads_back_from_its_text(spec):
    assert parse_inputs([str(spec)], "--input") == (spec,)
    assert parse_inputs([" " + str(spec).replace(",", " , ").replace("=", " = ")], "--input") == (spec,)


@given(st.text() | st.text("0123456789,.:@/ab-٣", max_size=20).map("x=int64[{}]".format))
def test_any_text_is_read_or_refused(text):
    with contextlib.suppress(QplanError):
        (spec,) = parse_inputs([text], "--input")
        assert all((dim.low if isinstance(dim, Axis) else dim) > 0 for dim in spec.shape)


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (["1,3,224,224"], "NAME=TYPE"),
        (["x=float[1]"], "not an input type"),
        (["x=float32[-1,3]"], "not a size"),
        (["x=float32[n:8..1]"], "smallest <= typical <= largest"),
        (["x=float32[n:1..8]", "y=float32[n:1..4]"], "contradicts"),
        (["x=float32[1]", "x=float32[2]"], "twice"),
        (["x=float32[99999,99999]"], "limit"),
        ([f"x=float32[{'1,' * 70}1]"], "71 dimensions"),
        (["x=float32[in:1..2]"], "reserved"),
        (["x=float32[n:32..100/32]"], "whole steps"),
        (["x=float32[n:32..96/32@50]"], "whole steps"),
        (["x=float32[n:32..96/0]"], "whole steps"),
    ],
)
def test_a_wrong_input_gets_its_cause(texts, cause):
    with pytest.raises(QplanError, match=f"^--input: .*{cause}"):
        parse_inputs(texts, "--input")


ARITHMETIC = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "Min": min,
    "Max": max,
}
forms = st.sampled_from(
    [
        "({}) + ({})",
        "({}) - ({})",
        "({})*({})",
        "min({}, {})",
        "max({}, 1, {})",
        "({}) // 3",
        "({}) % 4",
        "-({})",
        "({})**2",
    ]
)
expressions = st.recursive(
    st.sampled_from(["n", "m", "2", "-7"]),
    lambda inner: st.builds(str.format, forms, inner, inner),
    max_leaves=6,
)


@given(expressions, st.integers(1, 99), st.integers(1, 99))
def test_a_size_evaluates_as_python_would(text, n, m):
    axes = {"n": n, "m": m}
    assert evaluate(text, axes, int, lambda name, a, b: ARITHMETIC[name](a, b)) == eval(text, {}, axes)


def test_a_size_that_needs_floats_is_refused():
    with pytest.raises(QplanError, match=r"from n in floating point.* fix that size"):
        evaluate("math.floor(n * 0.5)", {"n": 3}, int, max)
