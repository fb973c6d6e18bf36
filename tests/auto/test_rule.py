import pytest
from hypothesis import given
from hypothesis import strategies as st

from qplan.build.autotune.rule import EngineChoice, EngineTiming, ranked
from qplan.build.autotune.timing import summarise
from qplan.data.summary import PhaseTime


def timing(prefill, token, noise=0.0, handover=0.001):
    return EngineTiming(
        {"prefill": PhaseTime(prefill, noise), "decode": PhaseTime(token)}, handover, 2 * handover
    )


def best(decoded=100, **timings):
    return ranked(timings, decoded)[0]


def test_one_engine_is_judged_on_the_whole_request():
    timings = {"onnx": timing(1.0, 0.02, handover=9), "tvm": timing(2.0, 0.01, handover=9)}
    assert ranked(timings, 99) == [EngineChoice("onnx"), EngineChoice("tvm")]
    assert ranked(timings, 101) == [EngineChoice("tvm"), EngineChoice("onnx")]


def test_a_pair_pays_one_export_and_the_other_import():
    choice = best(onnx=timing(1.0, 0.02, handover=0.01), tvm=timing(2.0, 0.01, handover=0.1))
    assert choice == EngineChoice("tvm", "onnx", pytest.approx(0.01 + 0.2))


@pytest.mark.parametrize(
    ("quick_prompts", "decoded"),
    [
        (timing(1.0, 0.03, handover=0.6), 100),  # the hand-over takes most of the gain
        (timing(1.0, 0.03, noise=1.0), 100),  # the gain is within the noise
        (timing(1.9, 0.03), 100),  # the gain is a thirtieth of the request
    ],
)
def test_an_unclear_gain_keeps_one_engine(quick_prompts, decoded):
    assert best(decoded, onnx=quick_prompts, tvm=timing(2.0, 0.01)) == EngineChoice("tvm")


def test_a_request_that_decodes_nothing_has_no_pair():
    assert best(0, onnx=timing(1.0, 0.03), tvm=timing(2.0, 0.01)) == EngineChoice("onnx")


def test_the_best_pair_may_leave_out_the_best_single_engine():
    assert best(onnx=timing(1, 0.05), openvino=timing(2, 0.02), tvm=timing(5, 0.01)).name == "onnx then tvm"


def test_a_forward_pass_takes_the_fastest():
    assert best(
        0, onnx=EngineTiming({"forward": PhaseTime(2.0)}), tvm=EngineTiming({"forward": PhaseTime(1.0)})
    ) == EngineChoice("tvm")


seconds = st.floats(1e-6, 10)


@given(
    st.dictionaries(
        st.sampled_from(["onnx", "openvino", "tvm"]),
        st.builds(timing, seconds, seconds, seconds, seconds),
        min_size=1,
    ),
    st.integers(0, 2000),
)
def test_choices_come_fastest_first_and_no_engine_is_lost(timings, decoded):
    choices = ranked(timings, decoded)
    totals = [
        timings[c.prefill or c.backend].phases["prefill"].seconds
        + c.handover_s
        + decoded * timings[c.backend].phases["decode"].seconds
        for c in choices
    ]
    assert totals == pytest.approx(sorted(totals))
    assert {choice.backend for choice in choices if not choice.prefill} == timings.keys()
    assert ranked(dict(reversed(timings.items())), decoded) == choices


def test_a_disturbed_round_shows_as_noise_and_not_in_the_figure():
    figures = summarise([{"forward": seconds} for seconds in (9.0, 1.23456, 1.5)])
    assert figures.timing == EngineTiming({"forward": PhaseTime(1.23, 0.265)})
