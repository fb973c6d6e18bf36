"""One graph for every size of a dynamic axis, or a refusal with the model's line and the sizes that work."""

import math
import re

import any_size
import numpy as np
import pytest
import sympy
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._sympy.functions import FloorDiv, Max, PythonMod, ToFloat, TruncToInt

from qplan.backends.common.sizes import at
from qplan.data.inputs import Axis, axes_of, parse_inputs
from qplan.errors import QplanError
from qplan.passes import sizes
from qplan.passes.dynamic import advice, numbers
from qplan.passes.dynamic.export import Exporter
from qplan.passes.interpret import interpret
from qplan.passes.load.guards import check_guards
from qplan.passes.program import shape, size_at
from qplan.passes.spelling import Spelling, in_whole_numbers
from qplan.passes.tasks import Forward
from qplan.passes.trace import trace

BOTH = "x=float32[batch:1..3,n:1..40]"
N, M = sympy.symbols("n m", positive=True, integer=True)


def traced(function, *inputs):
    module = function if isinstance(function, torch.nn.Module) else any_size.Function(function)
    return trace(Forward("net", module, module, parse_inputs(inputs, "")))


def refused(function, *inputs):
    with pytest.raises(QplanError) as raised:
        traced(function, *inputs)
    assert not re.search(r"\bs\d+\b|L\[|guard|Eq\(", str(raised.value))
    return str(raised.value)


def pads_one_odd_row(x):
    if x.shape[0] == 1 and x.shape[1] % 2:
        x = F.pad(x, (0, 1))
    return x.mean(1)


def asks_for_an_int(x):
    if isinstance(x.shape[1], int) and x.shape[1] == 37:
        x = x * 2
    return x + 1


def asks_for_the_type(x):
    if type(x.shape[1]) is int and x.shape[1] == 37:
        x = x * 2
    return x + 1


def matches_an_int(x):
    match x.shape[1]:
        case int(n) if n == 37:
            x = x * 2
    return x + 1


def reads_the_text(x):
    if f"{x.shape[1]}".endswith("37"):
        x = x * 2
    return x + 1


def looks_the_shape_up(x):
    if tuple(x.shape) in {(2, 37), (3, 5)}:
        x = x * 2
    return x + 1


def words_its_errors(x):
    print(f"{x.shape[1]:4d} in {x.shape}")
    if x.shape[1] > 30:
        raise ValueError(f"{x.shape[1]} is too long")
    return x + 1


def clamps_long_rows(x):
    if x.shape[1] > 16:  # no random input would show it
        x = x.clamp(-1e6, 1e6)
    return x + 1


def pads_only_if_needed(x):
    if spare := -x.shape[1] % 8:
        x = F.pad(x, (0, spare))
    return x.reshape(x.shape[0], -1, 8).sum(2)


def has_a_way_for_one_row(x):
    return x[0].softmax(0)[None] if x.shape[0] == 1 else x.softmax(1)


def needs_whole_groups(x):
    return x.view(x.shape[0], -1, 4).amax(2)


def asserts(x):
    assert x.shape[1] <= 30, "too long"
    return x + 1


def loops(x):
    return sum(x[:, index] for index in range(x.shape[1]))


def squeezes(x):
    return x.squeeze(0) + 1


@pytest.mark.parametrize(
    ("function", "line", "cause", "cure"),
    [
        (pads_one_odd_row, 1, r"computes something else for batch=1, n=\d*[13579],", r"batch:2..3,n:1..40"),
        (asks_for_an_int, 1, "computes something else for n=37", "batch:1..3,n:1..36"),
        (asks_for_the_type, 1, "computes something else for n=37", "batch:1..3,n:1..36"),
        (matches_an_int, 2, "computes something else for n=37", "batch:1..3,n:1..36"),
        (reads_the_text, 1, "makes text of n", "batch:1..3,40"),
        (looks_the_shape_up, 1, "looks n up in a set or a dict", "batch:1..3,40"),
        (words_its_errors, 3, "fails for n=40: 40 is too long", "batch:1..3,n:1..30"),
        (clamps_long_rows, 1, "computes something else", "batch:1..3,n:17..40"),
        (needs_whole_groups, 1, r"fails for .*n=\d+: shape .* is invalid", "batch:1..3,n:4..40/4"),
        (asserts, 1, "fails for n=40: too long", "batch:1..3,n:1..30"),
        (loops, 1, "loops over n", "batch:1..3,40"),
        (squeezes, 1, "computes something else for batch=1", "batch:2..3,n:1..40"),
    ],
)
def test_a_refusal_names_the_line_and_sizes_that_work(function, line, cause, cure):
    message = refused(function, BOTH)
    assert f"at test_sizes.py:{function.__code__.co_firstlineno + line} (`" in message
    assert re.search(cause, message)
    assert message.endswith(f"--input 'x=float32[{cure}]'")
    assert_right_everywhere(function, f"x=float32[{cure}]")


def assert_right_everywhere(function, spec):
    program = traced(function, spec)
    grid = program.sizes.grid(list(program.axis_names), merged=False)
    for index in range(math.prod(grid.shape)):
        point = grid.point(index)
        x = torch.randn(program.inputs[0].shape_at({program.axis_names[s]: n for s, n in point.items()}))
        expected = function(x)
        torch.testing.assert_close(interpret(program, {"x": x})[0], expected)
        assert tuple(size_at(dim, point) for dim in shape(program.outputs[0])) == expected.shape


ACCEPTED = {
    "a pad that is skipped when empty": pads_only_if_needed,
    "another way for one row": has_a_way_for_one_row,
    "a condition that always holds": lambda x: x + 1 if (x.shape[1] * (x.shape[1] + 1)) % 2 == 0 else x,
    "the last five": lambda x: x[:, -5:] * 2,
    "all but five": lambda x: x[:, 5:] * 2,
    "the first two": lambda x: x[:, :2] * 2,
    "a pad to eight": lambda x: F.pad(x, (0, -x.shape[1] % 8)),
    "a dropped window": lambda x: F.max_pool1d(x[None], 2, 2, 1, ceil_mode=True),
    "len and int": lambda x: x.reshape(len(x), -1)[:, : int(x.shape[1] / 3) + 1] * 2,
    "a type": lambda x: x * 2 if isinstance(x.shape[1], int) else x * 3,
    "a type beside int": lambda x: x[:, : int(x.shape[1] / 3) + 1] * (type(x.shape[1]) is int),
    "a key with few values": lambda x: x * {1: 2, 2: 2}[x.shape[0]],
    "a squeeze that is undone": lambda x: (x.sum(1, keepdim=True).squeeze() + 1).reshape(-1, 1),
}


@pytest.mark.parametrize("function", ACCEPTED.values(), ids=ACCEPTED)
def test_one_graph_serves_every_size(function):
    assert_right_everywhere(function, "x=float32[batch:1..2,n:1..18]")
    assert not globals().keys() & {*numbers.QUESTIONS, *numbers.CONVERSIONS}


def test_a_plain_network_is_traced_once(monkeypatch):
    points, export = [], Exporter.export
    monkeypatch.setattr(Exporter, "export", lambda self, point: points.append(point) or export(self, point))
    model = any_size.convnext()
    trace(Forward("net", model, model, parse_inputs(any_size.convnext.inputs, "")))
    assert len(points) == 1


def test_a_detector_is_told_its_step():
    message = refused(any_size.Yolo(), "x=float32[1,3,height:16..64,width:16..80]")
    assert re.search(r"at any_size.py:\d+ \(`maps, anchors = .*\) fails for height=\d+, width=\d+", message)
    assert message.endswith("--input 'x=float32[1,3,height:16..64/8,width:16..80/8]'")


def test_an_image_that_is_too_small_names_the_module():
    net = torch.nn.Sequential(torch.nn.Conv2d(1, 1, 3, 2), torch.nn.MaxPool2d(3))
    message = refused(net, "x=float32[1,1,side:4..20,side]")
    assert re.match(r"net: 1 fails for side=[456]: .*side:7\.\.20,side:7\.\.20\]'$", message)


def test_axes_that_must_be_equal_are_refused():
    class Sum(torch.nn.Module):
        def forward(self, x, y):
            return x + y

    assert "(`return x + y`) fails for a=" in refused(Sum(), "x=float32[a:2..9]", "y=float32[b:2..9]")


def test_an_exported_programs_guards_give_the_sizes_that_work():
    inputs, size = parse_inputs(["x=float32[n:2..99]"], ""), "L['x'].size()[0]"
    check_guards([f"math.trunc(1.5*torch.sym_float({size})) > 2", f"{size}**2 % 4 != 3"], inputs, "net")
    with pytest.raises(QplanError, match=r"fails for n=2; .*\[n:8\.\.80/8\]'$"):
        check_guards([f"({size} % 8) == 0 and not {size} - 1 > 80"], inputs, "net")


terms = st.recursive(
    st.sampled_from([N, M]),
    lambda inner: st.one_of(
        st.builds(lambda a, b: a + b, inner, inner | st.integers(-9, 9)),
        st.builds(lambda a, b: a * b, inner, inner),
        st.builds(FloorDiv, inner, st.integers(2, 9)),
        st.builds(PythonMod, inner, st.integers(2, 9)),
        st.builds(Max, inner, st.integers(0, 9)),
    ),
    max_leaves=4,
)


@settings(max_examples=40)
@given(terms, terms)
def test_a_condition_is_proved_only_if_it_always_holds(left, right):
    axes = {N: Axis("n", 1, 13, 13), M: Axis("m", 2, 14, 14, 4)}
    points = [{N: sympy.Integer(n), M: sympy.Integer(m)} for n in axes[N].sizes for m in axes[M].sizes]
    truth = all(left.xreplace(point) >= right.xreplace(point) for point in points)
    assert sizes.Sizes(axes).always(sympy.Ge(left, right, evaluate=False)) == truth


def test_too_many_sizes_prove_nothing_but_still_show_a_named_one(monkeypatch):
    monkeypatch.setattr(sizes, "MOST_POINTS", 1000)
    many = sizes.Sizes({N: Axis("n", 1, 10**6, 1)})
    assert not many.always(sympy.Ne(PythonMod(N * N, 4), 3))
    assert 48_000 in many.grid([sympy.Ne(N, 48_000)]).sizes[N]


@pytest.mark.parametrize("factor", [1.5, 0.7, 1 / 3, 2.2])
def test_a_scaled_size_is_written_in_whole_numbers(factor):
    axis = Axis("n", 1, 400, 400)
    whole = in_whole_numbers(TruncToInt(factor * ToFloat(N)), sizes.Sizes({N: axis}))
    text = str(whole).replace("Max", "max")
    assert [at(text, {"n": n}) for n in axis.sizes] == [int(factor * n) for n in axis.sizes]


def test_equal_sizes_are_written_alike():
    program = traced(lambda x: x[:, ::8].repeat(1, 8), "x=float32[1,n:8..64/8]")
    assert Spelling(program).of(shape(program.outputs[0])[1]) == "n"


@settings(max_examples=10)
@given(st.integers(0, 2**32 - 1))
def test_every_size_that_is_offered_works(seed):
    inputs = parse_inputs(["x=float32[a:1..9,b:4..40/2]"], "")
    axes = list(axes_of(inputs).values())
    works = np.random.default_rng(seed).random([len(axis.sizes) for axis in axes]) < 0.8
    ranges = advice.widest(works, axes, [np.array(axis.sizes) for axis in axes])
    assert works[np.ix_(*([axis.sizes.index(n) for n in ranges[axis.name]] for axis in axes))].all()
    parse_inputs([advice.as_options(inputs, ranges).split("'")[1]], "")


@pytest.mark.parametrize(
    ("dtype", "alone", "together"),
    [
        ("int64", lambda x: x.sum(1), lambda x: (x * (x != 57)).sum(1)),
        ("float32", lambda x: x.nan_to_num() + 1, lambda x: x + 1),
        ("float32", lambda x: x.clamp(-6000, 6000), lambda x: x + 0),
        ("float32", lambda x: x.argmax(1), lambda x: 5 - x.flip(1).argmax(1)),
    ],
    ids=["a padding id", "NaN", "a far bound", "ties"],
)
def test_a_way_for_one_row_that_differs_only_on_rare_values_is_refused(dtype, alone, together):
    message = refused(lambda x: alone(x) if x.shape[0] == 1 else together(x), f"x={dtype}[batch:1..3,6]")
    assert "computes something else for batch=1" in message
