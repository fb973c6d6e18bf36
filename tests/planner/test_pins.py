import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qplan.data.pins import parse_pin
from qplan.errors import QplanError
from qplan.planner.search.pins import checked

DEVICES = ["a", "b", "gpu"]


def parse_split(text, devices, layer_count):
    return checked(parse_pin(text), devices, layer_count)


def test_forms():
    assert parse_split("a:4, b : 9,gpu", DEVICES, 20) == (("a", 4), ("b", 9), ("gpu", None))
    assert parse_split("a:1,b:18,a:1", DEVICES, 20) == (("a", 1), ("b", 18), ("a", 1))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not DEVICE"),
        ("a:-1,b", "not DEVICE"),
        ("gpu0", "did you mean gpu"),
        ("a:0,b", "a has no layers"),
        ("a,a", "appears twice"),
        ("a,b,a,gpu", "appears twice"),
        ("a:20,b", "needs 21 layers and the model has 20"),
        ("a:4,b:9", "places 13 of the model's 20"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(QplanError, match=message):
        parse_split(text, DEVICES, 20)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(["a", "b,", "a:", "gpu", ",", ":", "3", "0", " ", "²"]), max_size=6).map("".join)
)
def test_any_text_is_a_possible_pin_or_a_refusal(text):
    try:
        pin = parse_split(text, DEVICES, 8)
    except QplanError as error:
        assert str(error).startswith("--split")
    else:
        assert {name for name, _ in pin} <= set(DEVICES) and sum(n or 1 for _, n in pin) <= 8
