import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qplan.data import units
from qplan.target import quantities as q

quick = settings(derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    ("dimension", "value", "spellings"),
    [
        (q.SIZE, 4 * 2**30, ["4GiB", "4 gib", "4096 MiB", "4_294_967_296"]),
        (q.SIZE, 24e9, ["24 GB", "24gb", "2.4e10", "2.4e10 bytes"]),
        (q.MEMORY_RATE, 17e9, ["17 GB/s", "17 gb / s", "17GBps", "1.7e10"]),
        (q.LINK_RATE, 125e6, ["1 Gbit/s", "1 Gb/s", "1 Gbps", "1000 mbps", "1 GBIT/S", "125 MB/s"]),
        (q.COMPUTE_RATE, 6.5e12, ["6.5 TFLOP/s", "6500 GFLOPS", "6.5 TOPS", "6.5e12"]),
        (q.TIME, 3e-4, ["0.3 ms", "300 us", "300 µs", ".0003s"]),
        (q.POWER, 0.5, ["0.5 W", "500 mW", "0.5"]),
        (q.ENERGY, 3600, ["1 Wh", "3.6 kJ"]),
        (q.TEMPERATURE, -20, ["-20 °C", "-20C", "-20 ℃", "-20 ºC"]),
    ],
)
def test_spellings(dimension, value, spellings):
    assert [dimension.parse(text) for text in spellings] == pytest.approx([value] * len(spellings))


@pytest.mark.parametrize(
    ("dimension", "text", "message"),
    [
        (q.SIZE, "8", "8 GiB or 8 MiB"),
        (q.SIZE, "8 Gb", "8 GB for bytes"),
        (q.SIZE, "1,5 GB", "decimal point"),
        (q.SIZE, "8 GB/s", "not a unit of memory size"),
        (q.MEMORY_RATE, "17 Gb/s", "17 GB/s for bytes or 17 Gbit/s for bits"),
        (q.LINK_RATE, "1 gb/s", "bits or bytes"),
        (q.LINK_RATE, "1e9", "needs a unit"),
        (q.TIME, "5", "5 ms or 5 s"),
        (q.POWER, "-3 W", "negative"),
        (q.POWER, ".inf", "not a finite"),
        (q.POWER, "1e999 W", "out of range"),
        (q.TEMPERATURE, "180 °F", "use °C"),
    ],
)
def test_refusals(dimension, text, message):
    with pytest.raises(ValueError, match=message):
        dimension.parse(text)


@quick
@given(st.sampled_from([q.SIZE, q.LINK_RATE, q.TIME]), st.text("0123456789.,e-_ GgiBbms/", max_size=10))
def test_any_text_is_a_sane_figure_or_a_refusal(dimension, text):
    try:
        value = dimension.parse(text)
    except ValueError as error:
        assert "; " in str(error)
    else:
        assert math.isfinite(value) and value >= 0


@quick
@given(st.floats(1e-7, 1e13))
def test_a_figure_rounded_up_still_does_when_typed_back(value):
    for dimension, show in [
        (q.SIZE, units.format_bytes),
        (q.TIME, units.format_seconds),
        (q.ENERGY, units.format_joules),
        (q.POWER, units.format_watts),
    ]:
        assert value * (1 - 1e-15) <= dimension.parse(show(value, up=True)) <= value * 1.011
