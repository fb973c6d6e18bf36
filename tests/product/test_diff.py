import copy
import json
import re

import encoder_decoders
import pytest
from harness import THREE_ENGINES, qplan, refusal
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from report.summaries import HOSTILE, SHAPES, saved, summary

import qplan as api
from qplan.data.saved import PLAN_FORMAT, PLAN_VERSION
from qplan.data.text import visible


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def edited(record, **changes):
    """`a__b=value` sets record["a"]["b"]; a function is applied to what is there, and None removes it."""
    record = copy.deepcopy(record)
    for path, value in changes.items():
        *outer, last = path.split("__")
        holder = record
        for key in outer:
            holder = holder[key]
        if value is None:
            del holder[last]
        else:
            holder[last] = value(holder[last]) if callable(value) else value
    return record


def diff(old, new, *options):
    for name, record in (("old.json", old), ("new.json", new)):
        with open(name, "w") as file:  # noqa: PTH123
            json.dump({"format": PLAN_FORMAT, "version": PLAN_VERSION, **record}, file)
    return qplan("diff", "old.json", "new.json", *options)


def failures(old, new, *thresholds):
    result = diff(old, new, "--json", *(f"--threshold={each}" for each in thresholds))
    found = json.loads(result.stdout)
    assert result.exit_code == (5 if found["failures"] else 0)
    assert found["passed"] == (not found["failures"])
    return found["failures"]


BASE = edited(saved(devices=3, layers=6, front=1), draft=None)  # 1 s, 40 J, 512 MiB, KL 0.00123


@pytest.mark.parametrize("shape", SHAPES)
def test_nothing_changes_between_equals(shape):
    record = saved(**SHAPES[shape])
    assert failures(record, record, "0", "placement=0") == []
    assert "no layer has moved" in diff(record, record).stdout


@pytest.mark.parametrize(
    ("change", "thresholds", "failed"),
    [
        ({"prediction__latency_s": 1.05}, [], []),
        ({"prediction__latency_s": 1.051}, [], ["latency"]),
        ({"prediction__latency_s": 0.1}, ["0"], []),
        ({"prediction__latency_s": 1.2}, ["25 %"], []),
        ({"prediction__latency_s": 1.2}, ["25%", "Latency = 150ms"], ["latency"]),
        ({"prediction__latency_s": 1.2}, ["latency=0.25 s"], []),
        ({"prediction__latency_s": 9}, ["latency=OFF"], []),
        ({"prediction__latency_s": 9, "prediction__energy_j": 99}, ["off", "energy=1J"], ["energy"]),
        ({"prediction__first_token_s": 0.2}, [], ["first_token"]),
        ({"prediction__first_token_s": 0.2}, ["first-token=0.2s"], []),
        ({"prediction__per_token_s": 1}, ["latency=10%"], ["per_token"]),
        ({"prediction__requests_per_s": 1}, [], ["throughput"]),
        ({"prediction__requests_per_s": 9}, [], []),
        ({"prediction__energy_j": 43}, [], ["energy"]),
        ({"prediction__power_w": 50}, [], []),
        ({"prediction__power_w": 50}, ["power=5W"], ["power"]),
        ({"prediction__memory_bytes__cpu": 2**29}, [], ["memory"]),
        ({"prediction__memory_bytes__cpu": 2**29}, ["memory=256MiB"], []),
        ({"prediction__memory_bytes": {"npu": 2**29}}, [], []),
        ({"draft": saved(devices=3, layers=6, front=1)["draft"]}, [], ["memory"]),
        ({"quality__kl": 0.02}, [], ["kl"]),
        ({"quality__kl": 0.002}, ["kl=50%"], ["kl"]),
        ({"quality__top1": 0.97}, [], ["top1"]),
        ({"quality__top1": 0.97}, ["top1=1.5%"], []),
        ({"workload__new_tokens": 8}, [], ["workload"]),
        ({"workload__new_tokens": 8}, ["workload=off"], []),
        ({"workload__max_context": 512}, [], []),
        ({"quality__data": "easier.txt"}, [], ["workload"]),
        ({"prediction__basis": "calibrated"}, [], ["basis"]),
    ],
)
def test_only_a_change_for_the_worse_past_its_threshold_fails(change, thresholds, failed):
    assert failures(BASE, edited(BASE, **change), *thresholds) == failed


def test_quality_is_judged_against_a_lossless_side_but_never_guessed():
    exact = edited(BASE, quality=None, workload__weights="fp32")
    assert (failures(exact, BASE), failures(BASE, exact)) == (["top1"], [])
    scores = {**BASE, "quality": {**BASE["quality"], "kl": None, "top1": None}}
    assert failures(exact, scores) == ["error"]
    planned = edited(BASE, quality=None)
    assert "quality is not judged" in diff(BASE, planned).stdout
    assert "do not both have" in refusal(diff(BASE, planned, "--threshold", "kl=0.1"))


def test_a_forward_model_has_no_figures_for_tokens():
    vision = saved(**SHAPES["vision"])
    assert "token" not in diff(vision, vision).stdout
    assert "do not both have" in refusal(diff(vision, vision, "--threshold", "per_token=5%"))
    assert "workload" in failures(BASE, vision)


def test_other_inputs_and_tools_are_listed_and_fail_nothing():
    def built(digit, torch):
        inputs = {"model": {"model.pt": digit * 64}, "target": {"file": "0" * 64}}
        return {**BASE, "build": {"inputs": inputs, "search": {"seed": 0}, "tools": {"torch": torch}}}

    result = diff(built("a", "2.13"), built("b", "2.14"), "--json")
    assert result.exit_code == 0
    assert json.loads(result.stdout)["differences"] == [
        {"name": "inputs.model.model.pt", "old": "a" * 12, "new": "b" * 12},
        {"name": "tools.torch", "old": "2.13", "new": "2.14"},
    ]
    assert json.loads(diff(BASE, built("a", "2.13"), "--json").stdout)["differences"] == []


def test_layers_are_followed_by_name():
    def cut_at(record, edge):
        spans = {"cpu": [0, edge], "igpu": [edge, len(record["layers"])]}
        stages = [{"device": name, "backend": "onnx", "layers": span} for name, span in spans.items()]
        return {**record, "plan": dict.fromkeys(record["plan"], stages)}

    longer = edited(BASE, layers=lambda layers: [{**layers[0], "name": "stem"}, *layers])
    assert failures(cut_at(BASE, 2), cut_at(longer, 3), "placement=0") == []
    pair = cut_at(BASE, 2), cut_at(BASE, 4)
    assert [failures(*pair, *more) for more in ([], ["placement=2"], ["placement=1"])] == [
        [],
        [],
        ["placement"],
    ]
    assert json.loads(diff(*pair, "--json").stdout)["moves"] == [
        {
            "phase": phase,
            "layers": ["layers.1.attn", "layers.1.mlp"],
            "old": "igpu (onnx)",
            "new": "cpu (onnx)",
        }
        for phase in ("prefill", "decode")
    ]


def test_a_move_is_seen_though_the_layers_are_renamed_or_new():
    def on(record, **spans):
        stages = [{"device": name, "backend": "onnx", "layers": span} for name, span in spans.items()]
        return {**record, "plan": dict.fromkeys(record["plan"], stages)}

    old = on(BASE, cpu=[0, 2], igpu=[2, 6])
    wrapped = edited(BASE, layers=lambda layers: [{**x, "name": f"body.{x['name']}"} for x in layers])
    longer = edited(BASE, layers=lambda layers: [*layers, {**layers[0], "name": "head"}])
    for new, moved in [
        (on(wrapped, cpu=[0, 2], igpu=[2, 6]), 0),
        (on(wrapped, cpu=[0, 6]), 4),
        (on(longer, cpu=[0, 2], igpu=[2, 6], npu=[6, 7]), 1),
    ]:
        assert failures(old, new, f"placement={moved}") == []
        assert failures(old, new, "placement=0") == (["placement"] if moved else [])


def test_other_samples_under_the_same_name_do_not_compare():
    def measured_on(digit):
        return {**BASE, "build": {"inputs": {"samples": {"s.txt": digit * 64}}, "search": {}, "tools": {}}}

    assert [failures(measured_on("a"), measured_on(digit)) for digit in "ab"] == [[], ["workload"]]


def test_an_encoders_layers_do_not_move_in_decode(tmp_path):
    model = encoder_decoders.save("bart", tmp_path)
    old, new = (api.plan(model, target=THREE_ENGINES, split=name) for name in ("ort", "ov"))
    first = new.plan["decode"][0].layers.start
    assert first > 0
    moved = {move.phase: move.layers for move in api.diff(old, new).moves}
    assert moved == {"prefill": new.layers, "decode": new.layers[first:]}


def test_predictions_are_labelled_and_measurements_are_not():
    worse = edited(BASE, prediction__latency_s=1.5, quality__kl=0.5)
    text, page = diff(BASE, worse), diff(BASE, worse, "--markdown")
    assert re.search(r"predicted, not measured:\n.*\n  latency +~1 s +~1.5 s +\+50.0% +5% +FAIL", text.stdout)
    assert "| latency | ≈1 s | ≈1.5 s | +50.0% | 5% | FAIL |" in page.stdout
    assert "| KL divergence | 0.00123 | 0.5 | +0.499 | 0.01 | FAIL |" in page.stdout
    assert "latency, kl" in refusal(page, status=5)


@settings(max_examples=30)
@given(st.just(HOSTILE) | st.text("`|\\*_[]()<>!&#@~$:\n a", min_size=1, max_size=12))
def test_a_users_text_stays_text(text):
    old, new = (api.PlanResult(summary(devices=3, layers=4, front=1, text=text, seed=n)) for n in (0, 1))
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    page = parser.render(api.diff(old, new).as_markdown())
    plain = parser.render(
        api.diff(
            *(api.PlanResult(summary(devices=3, layers=4, front=1, seed=n)) for n in (0, 1))
        ).as_markdown()
    )
    outside = [re.sub("<code>[^<]*</code>", "", each) for each in (page, plain)]
    assert outside[0] == outside[1]
    assert "<code>" in page and visible(page.replace("\n", "")) == page.replace("\n", "")


def test_a_terminal_gets_no_control_characters_and_a_comment_fits():
    old, new = (saved(devices=16, layers=200, text=HOSTILE, seed=seed) for seed in (0, 1))
    assert "\x1b" not in diff(old, new).stdout and "\\x1b" in diff(old, new).stdout
    assert len(diff(old, new, "--markdown").stdout) < 65536


@pytest.mark.parametrize(
    ("threshold", "cure"),
    [
        ("5", "give a share such as 10%"),
        ("latency=5", "write 5% or 5 ms"),
        ("energy=5", "write 5% or 5 J"),
        ("latency=-5%", "no number from 0 up"),
        ("latency=nan%", "no number from 0 up"),
        ("latency=2,5%", "no number from 0 up"),
        ("latncy=5%", "did you mean latency"),
        ("memory=5 ms", "not a unit"),
        ("top1=0.01", "percentage points"),
        ("placement=5%", "number of layers"),
        ("latency=", "write it like"),
    ],
)
def test_a_bad_threshold_gets_its_cure(threshold, cure):
    assert cure in refusal(diff(BASE, BASE, "--threshold", threshold))


def test_a_missing_baseline_is_bad_input_and_no_regression():
    assert "absent" in refusal(qplan("diff", "absent", "absent"))
    assert "given twice" in refusal(diff(BASE, BASE, "--threshold", "1%", "--threshold", "2%"))
    with pytest.raises(api.QplanError, match="give a dict"):
        api.diff("old.json", "new.json", "10%")
