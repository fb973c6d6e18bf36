"""The data sets' layouts, and the intervals."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from qplan.errors import QplanError
from qplan.evaluation import intervals
from qplan.evaluation.questions import READERS
from qplan.evaluation.rows import Data
from qplan.runtime.generation.best_of.candidates import SampledAnswer

CHOICES = ["ice", "steam"]
ARC = [
    {"query": "Question: Which is hot?", "choices": CHOICES, "gold": 1},
    {"question": "Which is hot?", "choices": {"text": CHOICES, "label": ["1", "2"]}, "answerKey": "2"},
    {
        "question": {
            "stem": "Which is hot?",
            "choices": [{"text": "ice", "label": "A"}, {"text": "steam", "label": "B"}],
        },
        "answerKey": "B",
    },
    {"prompt": "Which is hot?", "choices": CHOICES, "answer": "steam"},
]


def read(tmp_path, task, content):
    path = tmp_path / "data.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else "\n".join(map(json.dumps, content)).encode())
    return READERS[task](Data.read(path))


@pytest.mark.parametrize("row", ARC)
def test_every_layout_gives_the_same_question(tmp_path, row):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "table")
    windows = f"\ufeff{json.dumps(row)}\r\n\r\n".encode()
    for content in ([row], windows, json.dumps([row], indent=1).encode(), (tmp_path / "table").read_bytes()):
        (question,) = read(tmp_path, "arc-challenge", content)
        assert question.prompt(chat=False)[0] == "Question: Which is hot?\nA. ice\nB. steam\nAnswer:"
        assert question.answers == ["B"]


@pytest.mark.parametrize(
    ("task", "answer", "right", "wrong"),
    [
        ("gsm8k", "2 * 600 = <<2*600=1200>>1200\n#### 1,200", "So she has $1200.00.", "1200 less 2 is 1198"),
        ("jsonl", 1e-05, "about 0.00001", "about 5"),
        ("jsonl", ["New York", "NYC"], "It is in new york.", "It is in New Yorkshire."),
    ],
)
def test_what_counts_as_right(tmp_path, task, answer, right, wrong):
    (question,) = read(tmp_path, task, [{"question": "Well?", "answer": answer}])
    assert [question.is_right(SampledAnswer(text, 1, "eos", 0, 0, 0)) for text in (right, wrong)] == [
        True,
        False,
    ]


def test_a_continuation_asks_for_a_plain_word(tmp_path):
    start = " so on" * 20
    rows = [{"text": text} for text in ("", " = Title = \n", f"{start} , in 1850 Paris was large \n")]
    (question,) = read(tmp_path, "wikitext-continuation", rows)
    assert (question.prompt(chat=True)[0], question.answers) == (f"{start} , in 1850", ["Paris"])


@pytest.mark.parametrize(
    ("task", "content", "message"),
    [
        ("gsm8k", b'\n{"question": ', ":2: it is not JSON"),
        ("gsm8k", b"\x1f\x8b\x08", "not UTF-8"),
        ("gsm8k", b"version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        ("gsm8k", b"PAR1 and no more", "damaged"),
        ("gsm8k", [3], ":1: it is no JSON object"),
        ("gsm8k", ARC, ":1: it lacks `question`"),
        ("gsm8k", [{"question": "q", "answer": "many"}], "#### NUMBER"),
        ("arc-challenge", [ARC[0], {**ARC[0], "gold": 2}], ":2: its answer 2 is none of its choices"),
        ("arc-challenge", [{**ARC[0], "choices": ["a", None]}], "`choices` must be"),
        ("jsonl", [{"messages": ["hi"], "answer": "a"}], "`role`"),
        ("jsonl", [{"prompt": "q", "answer": ["?"]}], "a letter or a digit"),
    ],
)
def test_bad_data_is_refused_with_its_place(tmp_path, task, content, message):
    with pytest.raises(QplanError, match=f"data.jsonl.*{message}"):
        read(tmp_path, task, content)


def test_intervals_match_the_tables():
    assert intervals.share([1] * 5 + [0] * 15).interval == pytest.approx((0.1119, 0.4687), abs=1e-4)
    assert intervals.share([0] * 10).interval == pytest.approx((0, 0.2775), abs=1e-4)
    assert intervals.mean(range(10)).interval == pytest.approx((2.334, 6.666), abs=0.01)
    assert intervals.mean([2, 4, 6, 8, 2], [1, 2, 3, 4, 1]) == (2, (2, 2))
    assert intervals.mean([1, 2]).interval is None
