"""The choice among given candidates: final answers, each stage, and the early stop."""

import dataclasses
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qplan.runtime import BundleError
from qplan.runtime.generation.best_of.candidates import SampledAnswer
from qplan.runtime.generation.best_of.cascade import rank
from qplan.runtime.generation.best_of.finals import KINDS
from qplan.runtime.generation.best_of.rules import Rules, parse
from qplan.runtime.generation.best_of.stopping import is_convincing, next_wave

PUBLISHED = Rules(entropy_keep=0.7, verify_keep=0.6, margin_nats=1.2)
OPEN = Rules(entropy_keep=1, verify_keep=1)
RIVER = "the river runs north to the sea"


def candidate(text=RIVER, **figures):
    return dataclasses.replace(SampledAnswer(text, 10, "eos", 1.0, 0.5, -1.0), **figures)


def stages(candidates, rules):
    return [verdict.stage for verdict in sorted(rank(candidates, rules), key=lambda verdict: verdict.index)]


@pytest.mark.parametrize(
    ("kind", "text", "final"),
    [
        ("number", "3 + 4 = 7, so she pays $1,250.50.", "1250.5"),
        ("number", "The answer is 18.00, after 2 days.", "18"),
        ("number", "so 5 in all\n#### 070", "70"),
        ("number", r"\boxed{12} apples in 3 boxes", "12"),
        ("number", "He loses 10-3", "3"),
        ("number", "It comes to -$5", "-5"),
        ("number", "about .5", "0.5"),
        ("number", "no figure", None),
        ("choice", "B. Plants need light", "B"),
        ("choice", " (C)", "C"),
        ("choice", "A", "A"),
        ("choice", "A magnet attracts iron, so the answer is **D**.", "D"),
        ("choice", "The correct answer is B because it melts", "B"),
        ("choice", "Answer: A\nA plant", "A"),
        ("choice", "I think that A.D. is a date", None),
        ("word", ' "Élan, vital', "élan"),
        ("line", "Let me see.\nThe answer is: New  York.\n", "new york"),
    ],
)
def test_final_answers_have_one_spelling(kind, text, final):
    assert KINDS[kind](text, True) == final


def test_a_text_that_was_cut_off_has_only_a_marked_number():
    texts = ("so 3 + 4", "The answer is 1", "The answer is 12. Next")
    assert [KINDS["number"](text, False) for text in texts] == [None, None, "12"]


def test_each_stage_drops_what_it_should():
    pool = [
        candidate("too short"),
        candidate("one_long_word_with_no_spaces_at_all"),
        candidate("### $$$ %%% ^^^ &&& *** a"),
        *[candidate(entropy=2 + n) for n in range(3)],  # of ten, seven stay
        *[candidate(probability=0.1)] * 2,  # of seven, five stay
        candidate(confidence=-2.3),
        candidate("a mountain stands far away in the west", confidence=-0.9),
        candidate(confidence=-1.1),
        candidate(tokens=11),
        candidate(),
    ]
    expected = [
        *["structure"] * 3,
        *["entropy"] * 3,
        *["verification"] * 2,
        "margin",
        *["rank"] * 3,
        "chosen",
    ]
    assert stages(pool, PUBLISHED) == expected
    reasons = {verdict.index: verdict.reason for verdict in rank(pool, PUBLISHED)}
    for index, words in {0: "9 char", 1: "0 spaces", 2: "4%", 9: "quality", 10: "less", 11: "energy"}.items():
        assert words in reasons[index]


def test_a_short_answer_can_win():
    assert stages([candidate("41"), candidate("42"), candidate("42")], OPEN) == ["rank", "chosen", "rank"]
    pool = [candidate("I could not say what it might be"), candidate("It must surely be about 7, I think")]
    pool += [candidate("42", confidence=-1.5), candidate("So 42.0", confidence=-1.6)]
    rules = dataclasses.replace(OPEN, final_answer="number")
    assert stages(pool, rules) == ["structure", "rank", "chosen", "rank"]


_SHARE = st.floats(0, 1)
_CANDIDATES = st.builds(
    SampledAnswer,
    st.text("AB12 .\n", max_size=30),
    st.integers(1, 3),
    st.sampled_from(["eos", "length", "energy"]),
    _SHARE,
    _SHARE,
    st.floats(-5, 0),
)


@settings(max_examples=60)
@given(st.lists(_CANDIDATES, min_size=1, max_size=6), st.sampled_from(list(KINDS)), _SHARE)
def test_one_is_chosen_and_every_other_has_a_reason(pool, kind, share):
    verdicts = rank(pool, Rules(kind, entropy_keep=share, verify_keep=share, margin_nats=share))
    assert sorted(verdict.index for verdict in verdicts) == list(range(len(pool)))
    assert [verdict.stage == "chosen" for verdict in verdicts] == [True] + [False] * (len(pool) - 1)
    assert pool[verdicts[0].index].finish != "energy" or {each.finish for each in pool} == {"energy"}


def test_waves_begin_with_the_minimum():
    def waves(total, rules):
        sizes = []
        while size := next_wave(sum(sizes), total, rules):
            sizes.append(size)
        return sizes

    assert [waves(total, Rules()) for total in (3, 8, 16, 25)] == [[3], [8], [6, 4, 6], [9, 4, 4, 4, 4]]
    assert waves(25, Rules(early_stop=False)) == [25]


def test_the_threshold_relaxes_as_the_budget_goes():
    rules = Rules(stop_confidence=0.8, stop_agreement=0.6, relax=0.25)
    pool = [candidate("1", confidence=math.log(0.7)), candidate("1"), candidate("2"), candidate("none")]
    assert [is_convincing(pool, spent, rules) for spent in (0.4, 0.6)] == [False, True]
    voting = dataclasses.replace(rules, final_answer="number")
    assert [is_convincing(pool, spent, voting) for spent in (0.6, 0.7)] == [False, True]


@pytest.mark.parametrize(
    "text",
    [
        "entropy_keep=1.5",
        "relax=nan",
        "wave=0",
        "wave=2.5",
        "early_stop=1",
        "margin_nats",
        "energy_budget_j=0",
    ],
)
def test_a_bad_setting_is_named(text):
    with pytest.raises(BundleError, match=f"{text.partition('=')[0]} is .*; it must be"):
        Rules.of(parse([text]))
