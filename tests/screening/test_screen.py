import json
import random
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import qplan, refusal
from hypothesis import given
from hypothesis import strategies as st

from qplan.errors import QplanError
from qplan.evaluation.screening.candidates import ScreenedModel, short_list
from qplan.evaluation.screening.scores import read_scores
from qplan.evaluation.screening.table import read_table

TARGET = "devices: {a: {backend: tvm, peak_flops: 100 GFLOP/s, bandwidth: 10 GB/s, memory: %s}}"


def evaluation(model, value, task="wikitext"):
    score = {"name": "perplexity", "value": value, "interval": None, "higher_is_better": False}
    head = {"format": "qplan-eval", "version": 1, "model": model, "weights": "int8", "task": task}
    return json.dumps({**head, "score": score})


@pytest.fixture
def config(tmp_path):
    def write(name, width):
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 8}
        (tmp_path / name).mkdir()
        shape = {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 1000, **sizes}
        (tmp_path / name / "config.json").write_text(json.dumps(shape))
        return tmp_path / name

    return write


def test_it_keeps_the_front_of_what_fits_and_says_why_the_rest_go(config, tmp_path):
    (target := tmp_path / "t.yaml").write_text(TARGET % "300 MiB")
    (scores := tmp_path / "s.csv").write_text("model,weights,score\nsmall,int8,.4\nsmall,fp32,.39\nlarge,,.6")
    options = ["--target", target, "--scores", scores, "--weights", "fp32", "--weights", "int8"]
    small, large = config("small", 256), config("large", 2048)
    found = json.loads(qplan("screen", large, small, *options, "--json").stdout)["candidates"]
    assert [(c["model"], c["weights"], c["score"], not c["dropped"]) for c in found] == [
        (str(small), "int8", 0.4, True),
        (str(small), "fp32", 0.39, False),
        (str(large), "int8", 0.6, True),
        (str(large), "fp32", 0.6, False),
    ]
    assert "small at int8 scores no worse" in found[1]["dropped"] and "bytes too many" in found[3]["dropped"]
    alone = qplan("plan", small, "--target", target, "--weights", "int8", "--json")
    assert found[0]["prediction"] == json.loads(alone.stdout)["prediction"]

    text = qplan("screen", small, "--target", target, "--objective", "throughput").stdout
    assert "1 of 1 are worth trying" in text and "requests/s" in text and "no score is kept" in text
    scores.write_text("model;score\nsmall;0,4\nsmal;0,3\nTotal;0,7")
    text = qplan("screen", small, "--target", target, "--scores", scores).stdout
    assert "s.csv:3: 'smal' is none of the models" in text and "s.csv:4: 'Total' sums up" in text
    target.write_text(TARGET % "10 MiB")
    assert "no candidate has a plan" in refusal(qplan("screen", small, "--target", target), 3)
    assert "no such file" in refusal(qplan("screen", tmp_path / "typo.pt", "--target", target))


@pytest.mark.parametrize(("cost", "higher"), list(product(("latency_s", "requests_per_s"), (True, False))))
def test_the_short_list_is_the_pareto_set(cost, higher):
    rng = random.Random(0)
    points = [(rng.randint(1, 6), rng.choice([None, *range(6)])) for _ in range(40)]
    given = [
        ScreenedModel("m", "fp32", score, SimpleNamespace(basis="datasheet", **{cost: c}))
        for c, score in points
    ]
    losses = [(c if cost == "latency_s" else -c, s and (-s if higher else s)) for c, s in points]
    scored = [each for each in losses if each[1] is not None]
    expected = [
        each
        for each, own in zip(given, losses, strict=True)
        if own not in scored or not any(o != own and o[0] <= own[0] and o[1] <= own[1] for o in scored)
    ]
    kept = [each for each in short_list(given, cost, higher) if not each.dropped]
    assert sorted(map(id, kept)) == sorted(map(id, expected)) and len(kept) < 30


def test_a_data_sheets_cost_drops_no_calibrated_candidate():
    given = [
        ScreenedModel("m", weights, score, SimpleNamespace(basis=basis, latency_s=seconds))
        for weights, score, basis, seconds in (
            ("int4", 0.5, "datasheet", 1),
            ("int8", 0.5, "calibrated", 2),
            ("fp32", 0.5, "calibrated", 3),
        )
    ]
    assert [each.weights for each in short_list(given, "latency_s", True) if each.dropped] == ["fp32"]


@pytest.mark.parametrize(
    "content",
    [
        b"model,weights,perplexity\norg/A,int8,12.5\n",
        "\ufeff\r\nModel; Weights; Perplexity; note\r\n\r\nORG/a ; INT8; 12.5;\r\n".encode(),
        b"model;weights;perplexity\norg/A;int8;12,5\n",
        b"sep=;\nScores, May;;\nmodel;weights;perplexity\nc;int8;1.234,5\norg/A;int8;12,500\n",
        b'model,weights,perplexity\nc,int8,"0,5"\norg/A,int8,"1 250,0 %"\n',
        'perplexity\tmodel\r1250%\t"org/A"'.encode("utf-16"),
        f"{evaluation('other', 3)}\n{evaluation('org/A', 12.5)}\n".encode(),
    ],
)
def test_scores_as_people_save_them(content, tmp_path):
    (tmp_path / "s").write_bytes(content)
    scores = read_scores([tmp_path / "s"])
    assert (scores.of(["org/a"], "int8"), scores.of(["b"], "int8")) == (12.5, None)
    assert not scores.higher_is_better


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "its columns are"),
        ("model,score", "holds no score"),
        ("model,score,loss\na,1,2", ":1: its columns"),
        ("model,precision,score\na,int8,2", "give columns model, weights"),
        ("model,score\na,0,5", ":2: it has 3 cells"),
        ('model,score\na,"1,234"', ":2: '1,234' could be thousands"),
        ("model;score\na;0,5\nb;1.234", ":3: '1.234' could be thousands"),
        ("model;score\na;0.5\nb;1,234", ":3: '1,234' could be thousands"),
        ("model,score\na,1_0", "'1_0' is not a score"),
        ("model,score\na,nan", ":2: 'nan' is not a score"),
        ("model,weights,score\na,q4,1", "'q4' is no precision"),
        ("model,score\na,1\nA,2", ":3: .*:2 gives 'A' another score"),
        (evaluation("a", 1) + evaluation("b", 1, "other"), "on one task"),
        (evaluation("a", 1)[:-9], "not version 1"),
    ],
)
def test_scores_that_could_mislead_are_refused(content, message, tmp_path):
    (tmp_path / "s").write_text(content)
    with pytest.raises(QplanError, match=message):
        read_scores([tmp_path / "s"])


@pytest.mark.parametrize(
    "row", ["Total;;0,9", "Grand total:;2;0,9", "AVERAGE;#DIV/0!", "Summe;;0,9", ";;0,9"]
)
def test_a_row_of_totals_is_named_and_is_no_model(row, tmp_path):
    (tmp_path / "s").write_text(f"model;weights;score\na;int8;0,4\ntotal-7b;;0,5\n{row}\n")
    scores = read_scores([tmp_path / "s"])
    assert scores.values == {("a", "int8"): 0.4, ("total-7b", ""): 0.5}
    assert [note.partition(": ")[0] for note in scores.notes] == [f"{tmp_path}/s:4"]


@given(st.lists(st.decimals(0, 10**6, places=2), min_size=1, max_size=4), st.booleans(), st.booleans())
def test_a_number_is_the_same_in_either_notation(numbers, comma, grouped):
    texts = [f"{x:{',' * grouped}f}".translate(str.maketrans(",.", ".,") if comma else {}) for x in numbers]
    lines = ["model;score", *(f"m;{text}" for text in texts)]
    assert [row.value for row in read_table(lines, Path("s"), [])] == [*map(float, numbers)]
